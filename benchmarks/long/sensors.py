"""Infer the readings of ETTh1 that are missing, from the others so far. Absolute error."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn

from kfac_gru.compare import Task

from . import corpus
from .models import EveryStep

_STRETCH, _LENGTH, _BATCH, _MISSING = 250, 24, 24, 0.4


def _masked(windows: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    return windows.mT, torch.rand(windows.mT.shape, generator=generator) < _MISSING


def _loss(model: nn.Module, pair: tuple[Tensor, Tensor]) -> Tensor:
    readings, is_missing = pair
    guess: Tensor = model(torch.cat([readings.masked_fill(is_missing, 0), is_missing], 2))
    return (guess - readings)[is_missing].abs().mean()


def task(data: Path) -> Task:
    series, fixed = corpus.readings(data), Generator().manual_seed(0)
    stretches = (series - series.mean(0)).unfold(0, _STRETCH, _STRETCH)
    is_held_out = torch.arange(len(stretches)) % 6 == 3
    train, held_out = (stretches[own].mT.flatten(0, 1) for own in (~is_held_out, is_held_out))
    epoch, channels = corpus.epochs(train, _BATCH, _LENGTH), series.shape[1]

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return (_masked(windows, generator) for windows in epoch(generator))

    return Task(
        "sensors",
        model=lambda: EveryStep(2 * channels, 48, channels, layers=2),
        batches=batches,
        validation=[_masked(held_out.unfold(0, _LENGTH, 4), fixed)],
        loss=_loss,
        steps=3000,
        version="1",
    )
