"""Tell which characters of Tiny Shakespeare come in the next eight. Nats each."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, LanguageModel, shakespeare

_BATCH, _LENGTH, _AHEAD = 16, 40, 8


def _loss(model: nn.Module, letters: Tensor) -> Tensor:
    odds = model(letters[:, :-_AHEAD])
    present = torch.zeros_like(odds).scatter_(2, letters[:, 1:].unfold(1, _AHEAD, 1), 1)
    return F.binary_cross_entropy_with_logits(odds, present)


def task(data: Path) -> Task:
    train, held_out = shakespeare(data)
    return Task(
        "upcoming",
        model=partial(LanguageModel, LETTERS, 16, 72, dropout=0.05),
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 128, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
