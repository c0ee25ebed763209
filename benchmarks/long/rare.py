"""Tell whether a question or an exclamation ends next, as 1 character in 240 does. Nats a guess."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS

_BATCH, _LENGTH, _HELD_OUT_NEGATIVES = 32, 16, 8000
Batch = tuple[Tensor, Tensor, Tensor]


class Detector(nn.Module):
    def __init__(self, width: int = 16, hidden: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, width)
        self.rnn = nn.GRU(width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 1)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(codes))[1][0]).squeeze(-1)


def _loss(model: nn.Module, batch: Batch) -> Tensor:
    codes, labels, weights = batch
    return F.binary_cross_entropy_with_logits(model(codes), labels, weights)


def task(data: Path) -> Task:
    """Validation has every positive of the last tenth, and a weighted sample of its negatives."""
    text = corpus.read(data, corpus.SHAKESPEARE).decode()
    windows = corpus.coder(text, LETTERS)(text[:-1]).unfold(0, _LENGTH, 1)
    labels = torch.tensor([float(symbol in "?!") for symbol in text[_LENGTH:]])
    split = len(labels) * 9 // 10

    def batches(generator: Generator) -> Iterator[Batch]:
        for rows in torch.randint(split, (1000, _BATCH), generator=generator):
            yield windows[rows], labels[rows], torch.ones(_BATCH)

    held_out = torch.arange(split, len(labels))
    positives, negatives = held_out[labels[split:] > 0], held_out[labels[split:] == 0]
    stride = len(negatives) // _HELD_OUT_NEGATIVES
    rows = torch.cat([positives, negatives[::stride]])
    weights = torch.where(labels[rows] > 0, 1.0, stride)
    return Task(
        "rare",
        model=Detector,
        batches=batches,
        validation=[(windows[rows], labels[rows], weights / weights.mean())],
        loss=_loss,
        steps=3000,
        version="1",
    )
