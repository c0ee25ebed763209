"""Forecast from 4,000 hours of ETTh1, which a model soon overfits. Error in standard units."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .models import EveryStep

_HOURS, _HELD_OUT, _STRETCH = 4000, 2000, 250
_LENGTH, _AHEAD, _BATCH, _CHANNELS = 24, 12, 32, 7


def _pair(windows: Tensor) -> tuple[Tensor, Tensor]:
    windows = windows - windows[:, :_LENGTH].mean(1, keepdim=True)
    return windows[:, :_LENGTH], windows[:, _LENGTH:].flatten(1)


def task(data: Path) -> Task:
    stretches = corpus.readings(data)[: _HOURS + _HELD_OUT].view(-1, _STRETCH, _CHANNELS)
    windows = stretches.unfold(1, _LENGTH + _AHEAD, 1).mT
    # Every third stretch is held out, so that both parts have the same seasons.
    is_held_out = torch.arange(len(windows)) % 3 == 1
    train, held_out = windows[~is_held_out].flatten(0, 1), windows[is_held_out].flatten(0, 1)

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return (_pair(train[rows]) for rows in corpus.shuffled(len(train), _BATCH, generator))

    return Task(
        "scarce",
        model=lambda: EveryStep(_CHANNELS, 64, _AHEAD * _CHANNELS),
        batches=batches,
        validation=[_pair(held_out)],
        loss=lambda model, pair: F.mse_loss(model(pair[0])[:, -1], pair[1]),
        steps=1500,
        version="2",
    )
