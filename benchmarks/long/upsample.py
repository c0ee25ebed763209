"""Fill in every second sample of the spoken digits. Absolute error."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus, waveform
from .models import EveryStep

_BATCH, _LENGTH, _DELAY = 24, 64, 4


def _model(hidden: int = 40) -> nn.Module:
    return nn.Sequential(EveryStep(1, hidden, hidden, nn.LSTM), nn.GELU(), nn.Linear(hidden, 1))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The model hears a few samples more before it answers."""
    heard, missing = windows.unflatten(1, (-1, 2)).split(1, 2)
    return F.l1_loss(model(heard)[:, _DELAY:], missing[:, :-_DELAY])


def task(data: Path) -> Task:
    train, held_out = waveform.recordings(data)
    return Task(
        "upsample",
        model=_model,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
