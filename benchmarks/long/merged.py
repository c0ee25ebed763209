"""Take two voices apart: give both spoken digits' spectra from their sum, in either order."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn

from kfac_gru.compare import Task

from . import corpus, digits
from .models import EveryStep

_BATCH, _LENGTH = 16, 24


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The squared error of the order that fits a window better."""
    voices = torch.stack(windows.mT.chunk(2), 2)
    guess: Tensor = model(voices.logsumexp(2)).view_as(voices)
    errors = [(guess - order).square().mean((1, 2, 3)) for order in (voices, voices.flip(2))]
    return torch.minimum(*errors).mean()


def task(data: Path) -> Task:
    train, held_out = digits.joined_frames(data)
    bands, fixed = train.shape[1], Generator().manual_seed(0)

    def validation() -> Iterator[Tensor]:
        for _ in range(4):
            yield from corpus.epochs(held_out, 128, _LENGTH)(fixed)

    return Task(
        "merged",
        model=lambda: EveryStep(bands, 64, 2 * bands),
        batches=corpus.epochs(train, 2 * _BATCH, _LENGTH),
        validation=list(validation()),
        loss=_loss,
        steps=3000,
        version="1",
    )
