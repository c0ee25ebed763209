"""Predict each of the next four characters of Tiny Shakespeare with a head of its own. Nats."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, shakespeare

_BATCH, _LENGTH, _AHEAD = 16, 28, 4


class Foreseer(nn.Module):
    def __init__(self, width: int = 24, hidden: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, width)
        self.rnn = nn.GRU(width, hidden, batch_first=True)
        self.heads = nn.ModuleList(nn.Linear(hidden, LETTERS) for _ in range(_AHEAD))

    def forward(self, letters: Tensor) -> Tensor:
        states = self.rnn(self.embedding(letters))[0]
        return torch.stack([head(states) for head in self.heads], 2)


def _loss(model: nn.Module, letters: Tensor) -> Tensor:
    following = letters[:, 1:].unfold(1, _AHEAD, 1)
    return F.cross_entropy(model(letters[:, :-_AHEAD]).flatten(0, 2), following.flatten())


def task(data: Path) -> Task:
    train, held_out = shakespeare(data)
    return Task(
        "foresight",
        model=Foreseer,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 128, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
