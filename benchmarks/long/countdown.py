"""Count the characters that are left of each word in Tiny Shakespeare. Poisson nats a character."""

import re
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, shakespeare
from .models import EveryStep

_BATCH, _LENGTH = 24, 24


def _model(width: int = 24) -> nn.Module:
    return nn.Sequential(nn.Embedding(LETTERS, width), EveryStep(width, 48, 1, nn.LSTM, layers=2))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.poisson_nll_loss(model(windows[:, 0]).squeeze(2), windows[:, 1].float())


def task(data: Path) -> Task:
    words = re.findall(r"\s|\S+", corpus.read(data, corpus.SHAKESPEARE).decode())
    left = torch.tensor([count for word in words for count in reversed(range(len(word)))])
    codes = shakespeare(data)
    pairs = zip(codes, left.split([len(part) for part in codes]), strict=True)
    train, held_out = (torch.stack(pair, 1) for pair in pairs)
    return Task(
        "countdown",
        model=_model,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
