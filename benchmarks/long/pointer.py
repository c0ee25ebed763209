"""Point at the one letter of a word that has been replaced. Nats a word."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_LETTERS, _LONGEST, _BATCH = 28, 10, 48


class Pointer(nn.Module):
    def __init__(self, width: int = 16, hidden: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_LETTERS, width)
        self.rnn = nn.LSTM(width, hidden, batch_first=True, bidirectional=True)
        self.score = nn.Sequential(nn.Linear(2 * hidden, hidden), nn.Tanh(), nn.Linear(hidden, 1))

    def forward(self, letters: Tensor) -> Tensor:
        return self.score(self.rnn(self.embedding(letters))[0]).squeeze(2)


def _spoiled(words: Tensor, lengths: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    """Give each word, at a random place, the letter that another word has at such a place."""
    places = (torch.rand(len(words), 1, generator=generator) * lengths.unsqueeze(1)).long()
    return words.scatter(1, places, words.gather(1, places).roll(1, 0)), places.squeeze(1)


def task(data: Path) -> Task:
    words = [w for w, _ in corpus.dictionary(data) if w.isalpha() and len(w) <= _LONGEST]
    text, fixed = "".join(word.ljust(_LONGEST) for word in words), Generator().manual_seed(0)
    letters = corpus.coder(text, _LETTERS)(text).view(-1, _LONGEST)
    epoch, held_out = corpus.split((letters, torch.tensor([*map(len, words)])), _BATCH, 8192, 1024)

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return (_spoiled(clean, lengths, generator) for clean, lengths in epoch(generator))

    return Task(
        "pointer",
        model=Pointer,
        batches=batches,
        validation=[_spoiled(clean, lengths, fixed) for clean, lengths in held_out],
        loss=lambda model, pair: F.cross_entropy(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
