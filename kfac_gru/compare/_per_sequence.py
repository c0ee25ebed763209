"""The built-in tasks with one prediction for a whole sequence."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_sequence

from . import _formats
from ._batches import epoch, spread
from ._models import LastState, Shape
from ._task import Task

Pair = tuple[Tensor, Tensor]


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
