"""Put the spaces back into WikiText-2's letters. Nats a letter."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_SYMBOLS, _BATCH, _LENGTH = 40, 12, 40


class Segmenter(nn.Module):
    def __init__(self, width: int = 16, hidden: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_SYMBOLS, width)
        self.rnn = nn.GRU(width, hidden, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.1)
        self.head = nn.Linear(2 * hidden, 1)

    def forward(self, codes: Tensor) -> Tensor:
        return self.head(self.dropout(self.rnn(self.embedding(codes))[0])).squeeze(-1)


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    return F.binary_cross_entropy_with_logits(model(windows[:, 0]), windows[:, 1].float())


def task(data: Path) -> Task:
    texts = [
        [word for word in corpus.read(data, name).decode().lower().split() if word.isalnum()]
        for name in (corpus.WIKI_TRAIN, corpus.WIKI_HELD_OUT)
    ]
    code = corpus.coder("".join(texts[0]), _SYMBOLS)

    def marked(words: list[str]) -> Tensor:
        """Each letter, and whether it starts a word."""
        starts = torch.tensor([int(not place) for word in words for place in range(len(word))])
        return torch.stack([code("".join(words)), starts], dim=1)

    train, held_out = map(marked, texts)
    return Task(
        "spaces",
        model=Segmenter,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
