"""Give three quantiles of each next sample of the spoken digits. The pinball loss."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from kfac_gru.compare import Task

from . import corpus, waveform
from .models import EveryStep

_LEVELS, _BATCH, _LENGTH = (0.1, 0.5, 0.9), 16, 48


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    errors = windows[:, 1:, None] - model(windows[:, :-1, None])
    return (errors * errors.new_tensor(_LEVELS) + torch.relu(-errors)).mean()


def task(data: Path) -> Task:
    train, held_out = waveform.recordings(data)
    return Task(
        "quantiles",
        model=partial(EveryStep, 1, 48, len(_LEVELS)),
        batches=corpus.epochs(train, _BATCH, _LENGTH + 1),
        validation=corpus.sample(held_out, 4, 256, _LENGTH + 1),
        loss=_loss,
        steps=3000,
        version="1",
    )
