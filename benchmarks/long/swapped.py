"""Tell whether two neighbouring characters of a piece of Tiny Shakespeare have changed places."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, shakespeare
from .models import EveryStep

_BATCH, _LENGTH = 24, 12


def _model(width: int = 24, hidden: int = 64) -> nn.Module:
    return nn.Sequential(nn.Embedding(LETTERS, width), EveryStep(width, hidden, 1))


def _loss(model: nn.Module, letters: Tensor) -> Tensor:
    """The model ranks each piece above a copy in which the middle two are swapped."""
    swapped, middle = letters.clone(), slice(_LENGTH // 2 - 1, _LENGTH // 2 + 1)
    swapped[:, middle] = letters[:, middle].flip(1)
    true, false = model(torch.cat([letters, swapped]))[:, -1].chunk(2)
    return F.softplus(false - true).mean()


def task(data: Path) -> Task:
    train, held_out = shakespeare(data)
    return Task(
        "swapped",
        model=_model,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 1024, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
