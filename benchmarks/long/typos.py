"""Correct the characters of Tiny Shakespeare that were replaced by others. Nats a character."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, shakespeare

_BATCH, _LENGTH, _WRONG = 16, 32, 0.2


class Corrector(nn.Module):
    def __init__(self, width: int = 24, hidden: int = 56) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, width)
        self.near = nn.Conv1d(width, hidden, 3, padding=1)
        self.rnn = nn.GRU(hidden, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, LETTERS)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.rnn(F.gelu(self.near(self.embedding(codes).mT)).mT)[0])


def _garbled(windows: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    others = windows.flatten()[torch.randperm(windows.numel(), generator=generator)]
    is_right = torch.rand(windows.shape, generator=generator) > _WRONG
    return windows.where(is_right, others.view_as(windows)), windows


def task(data: Path) -> Task:
    train, held_out = shakespeare(data)
    epoch, fixed = corpus.epochs(train, _BATCH, _LENGTH), Generator().manual_seed(0)

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return (_garbled(windows, generator) for windows in epoch(generator))

    return Task(
        "typos",
        model=Corrector,
        batches=batches,
        validation=[_garbled(own, fixed) for own in corpus.sample(held_out, 4, 192, _LENGTH)],
        loss=lambda model, pair: F.cross_entropy(model(pair[0]).mT, pair[1]),
        steps=3000,
        version="1",
    )
