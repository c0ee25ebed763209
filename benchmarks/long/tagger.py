"""Restore WikiText-2's capitals and punctuation, from little data. Nats a word."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_WORDS, _TRAINING_WORDS, _BATCH, _LENGTH = 2000, 80_000, 16, 32
_MARKS = {",": 1, ".": 2}
_TAGS = 2 * (1 + len(_MARKS))


class Tagger(nn.Module):
    def __init__(self, width: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_WORDS, width)
        self.rnn = nn.GRU(width, width, batch_first=True, bidirectional=True)
        self.dropout = nn.Dropout(0.4)
        self.head = nn.Linear(2 * width, _TAGS)

    def forward(self, codes: Tensor) -> Tensor:
        states, _ = self.rnn(self.dropout(self.embedding(codes)))
        return self.head(self.dropout(states))


def tagged(text: str) -> tuple[list[str], list[int]]:
    """The words in lower case, and for each: 1 for a capital, plus twice the mark after it."""
    words: list[str] = []
    tags: list[int] = []
    for token in text.split():
        if token in _MARKS and tags:
            tags[-1] = tags[-1] % 2 + 2 * _MARKS[token]
        elif any(character.isalnum() for character in token):
            words.append(token.lower())
            tags.append(int(token[0].isupper()))
    return words, tags


def task(data: Path) -> Task:
    words, tags = (
        part[:_TRAINING_WORDS] for part in tagged(corpus.read(data, corpus.WIKI_TRAIN).decode())
    )
    new_words, new_tags = tagged(corpus.read(data, corpus.WIKI_HELD_OUT).decode())
    code = corpus.coder(words, _WORDS)
    train = torch.stack([code(words), torch.tensor(tags)], dim=1)
    held_out = torch.stack([code(new_words), torch.tensor(new_tags)], dim=1)
    return Task(
        "tagger",
        model=Tagger,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 128, _LENGTH),
        loss=lambda model, x: F.cross_entropy(model(x[:, 0]).flatten(0, 1), x[:, 1].flatten()),
        steps=3000,
        version="1",
    )
