"""The built-in tasks with a prediction at every step."""

from collections.abc import Iterator

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from . import _formats
from ._batches import epoch, spread
from ._errors import SetupError
from ._models import EveryStep, Shape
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
