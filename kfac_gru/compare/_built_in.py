"""The built-in tasks. Each budget ends while tuned AdamW's validation loss is still falling."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_sequence, pad_sequence

from . import _formats
from ._batches import epoch, spread
from ._errors import SetupError
from ._models import EveryStep, LastState, Shape
from ._task import Task

Pair = tuple[Tensor, Tensor]


def text(shape: Shape, content: str, batch: int = 48, length: int = 48) -> Task:
    """Predict the next character. The last tenth is held out; nats a character."""
    shortest = 10 * (length + 1)
    if len(content) < shortest:
        raise SetupError(f"the text has {len(content)} characters; at least {shortest} are needed")
    codes, symbols = _formats.characters(content)
    split = len(codes) - len(codes) // 10
    train = codes[:split].unfold(0, length + 1, 1)
    held_out = spread(codes[split:].unfold(0, length + 1, length), 256)

    def loss(model: nn.Module, windows: Tensor) -> Tensor:
        return F.cross_entropy(model(windows[:, :-1]).flatten(0, 1), windows[:, 1:].flatten())

    return Task(
        "text",
        model=lambda: EveryStep(shape, 32, symbols, symbols=symbols),
        batches=lambda generator: (train[rows] for rows in epoch(len(train), batch, generator)),
        validation=[held_out],
        loss=loss,
        steps=400,
        version=f"{batch}x{length}",
    )


def chorales(shape: Shape, content: str, batch: int = 24, length: int = 64) -> Task:
    """Predict the next chord, with the published split; nats a frame.

    Training transposes each chorale by up to 3 semitones; without that it overfits in 120 steps.
    """
    train = _formats.piano_rolls(content, "train")

    def collate(rolls: list[Tensor]) -> Pair:
        mask = pad_sequence([torch.ones(len(roll) - 1) for roll in rolls], batch_first=True)
        return pad_sequence(rolls, batch_first=True), mask

    def crop(roll: Tensor, generator: Generator) -> Tensor:
        start = int(torch.randint(max(len(roll) - length, 1), (), generator=generator))
        shift = int(torch.randint(-3, 4, (), generator=generator))
        return roll[start : start + length + 1].roll(shift, dims=1)

    def batches(generator: Generator) -> Iterator[Pair]:
        for rows in epoch(len(train), batch, generator):
            yield collate([crop(train[row], generator) for row in rows])

    def loss(model: nn.Module, pair: Pair) -> Tensor:
        rolls, mask = pair
        logits = model(rolls[:, :-1])
        nats = F.binary_cross_entropy_with_logits(logits, rolls[:, 1:], reduction="none")
        return (nats.sum(-1) * mask).sum() / mask.sum()

    keys = _formats.PIANO_KEYS
    log_odds = torch.cat(train).mean(0).logit(eps=1e-3)

    def model() -> nn.Module:
        # From a zero bias, the first steps saturate the state just to silence the unused keys.
        network = EveryStep(shape, keys, keys, dropout=0.3)
        network.head.bias.data.copy_(log_odds)
        return network

    return Task(
        "chorales",
        model=model,
        batches=batches,
        validation=[collate(_formats.piano_rolls(content, "valid"))],
        loss=loss,
        steps=400,
        version=f"{batch}x{length} transposed",
    )


def etth1(shape: Shape, content: str, batch: int = 64, length: int = 48, ahead: int = 4) -> Task:
    """Forecast the change in every channel over the next hours; MSE in standard units.

    The first 70% of the hours train and the rest are held out.
    """
    series = _formats.readings(content)
    split, channels = len(series) * 7 // 10, series.shape[1]
    series = (series - series[:split].mean(0)) / series[:split].std(0)
    train, held_out = (
        part.unfold(0, length + ahead, 1).mT for part in series.tensor_split([split])
    )

    def pair(windows: Tensor) -> Pair:
        # The levels drift from season to season, so a window is taken relative to its own mean.
        windows = windows - windows[:, :length].mean(1, keepdim=True)
        return windows[:, :length].contiguous(), windows[:, length:].flatten(1)

    return Task(
        "etth1",
        model=lambda: LastState(shape, channels, ahead * channels),
        batches=lambda generator: (pair(train[i]) for i in epoch(len(train), batch, generator)),
        validation=[pair(spread(held_out, 512))],
        loss=_squared_error,
        steps=400,
        version=f"{batch}x{length}+{ahead}",
    )


def vowels(
    shape: Shape, train_file: str, test_file: str, batch: int = 32, noise: float = 0.5
) -> Task:
    """Name the speaker of a packed utterance, with the published split; cross-entropy.

    Input noise and label smoothing keep the 270 utterances from being memorized at once.
    """
    train, labels = _formats.utterances(train_file)
    held_out, held_out_labels = _formats.utterances(test_file)
    std, mean = torch.std_mean(torch.cat(train), dim=0)

    def pack(series: list[Tensor]) -> PackedSequence:
        return pack_sequence([(x - mean) / std for x in series], enforce_sorted=False)

    def batches(generator: Generator) -> Iterator[tuple[PackedSequence, Tensor]]:
        for rows in epoch(len(train), batch, generator):
            packed = pack([train[row] for row in rows])
            packed.data.add_(torch.randn(packed.data.shape, generator=generator), alpha=noise)
            yield packed, labels[rows]

    return Task(
        "vowels",
        model=lambda: LastState(shape, len(mean), int(labels.max()) + 1, bidirectional=True),
        batches=batches,
        validation=[(pack(held_out), held_out_labels)],
        loss=lambda model, pair: F.cross_entropy(model(pair[0]), pair[1], label_smoothing=0.1),
        steps=300,
        version=f"{batch} noise={noise}",
    )


def adding(shape: Shape, batch: int = 64, length: int = 100) -> Task:
    """Add the two marked numbers of a sequence, one in each half; MSE on fresh draws."""

    def draw(count: int, generator: Generator) -> Pair:
        values = torch.rand(count, length, generator=generator)
        half = length // 2
        marked = torch.randint(half, (count, 2), generator=generator) + torch.tensor([0, half])
        marks = torch.zeros_like(values).scatter_(1, marked, 1.0)
        return torch.stack([values, marks], dim=-1), (values * marks).sum(1, keepdim=True)

    return Task(
        "adding",
        model=lambda: LastState(shape, 2, 1),
        batches=lambda generator: [draw(batch, generator)],
        validation=[draw(256, Generator().manual_seed(2**31))],  # A seed that no run has.
        loss=_squared_error,
        steps=300,
        version=f"{batch}x{length}",
    )


def _squared_error(model: nn.Module, pair: Pair) -> Tensor:
    return F.mse_loss(model(pair[0]), pair[1])
