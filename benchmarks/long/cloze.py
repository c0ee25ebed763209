"""Restore every fifth character of WikiText-2, from both sides. Nats a hidden character."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_SYMBOLS, _EVERY, _BATCH, _LENGTH = 48, 5, 16, 30


class Restorer(nn.Module):
    """A bidirectional GRU under one pre-norm Transformer layer."""

    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_SYMBOLS + 1, width // 2)
        self.rnn = nn.GRU(width // 2, width // 2, batch_first=True, bidirectional=True)
        self.layer = nn.TransformerEncoderLayer(
            width, 4, 2 * width, 0.0, "gelu", batch_first=True, norm_first=True
        )
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, _SYMBOLS)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.norm(self.layer(self.rnn(self.embedding(codes))[0])))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    hidden = torch.arange(_LENGTH, device=windows.device) % _EVERY == _EVERY // 2
    logits = model(windows.masked_fill(hidden, _SYMBOLS))[:, hidden]
    return F.cross_entropy(logits.flatten(0, 1), windows[:, hidden].flatten())


def task(data: Path) -> Task:
    train, held_out = (
        corpus.read(data, name).decode().lower()
        for name in (corpus.WIKI_TRAIN, corpus.WIKI_HELD_OUT)
    )
    code = corpus.coder(train, _SYMBOLS)
    return Task(
        "cloze",
        model=Restorer,
        batches=corpus.epochs(code(train), _BATCH, _LENGTH),
        validation=corpus.sample(code(held_out), 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
