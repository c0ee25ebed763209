"""Tell from its spelling which syllable of a word is stressed. Nats a word."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_LONGEST, _PLACES, _BATCH = 12, 4, 32


class Reader(nn.Module):
    """Two bidirectional layers, whose states are pooled by their maximum."""

    def __init__(self, width: int = 24, hidden: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(27, width, padding_idx=0)
        self.rnn = nn.GRU(width, hidden, 2, batch_first=True, dropout=0.1, bidirectional=True)
        self.hidden, self.head = nn.Linear(2 * hidden, hidden), nn.Linear(hidden, _PLACES)

    def forward(self, letters: Tensor) -> Tensor:
        return self.head(self.hidden(self.rnn(self.embedding(letters))[0].amax(1)).relu())


def entries(data: Path) -> tuple[Tensor, Tensor]:
    """Padded words of several syllables, and the place of the main stress, from the end."""
    words, places = [], []
    for word, spoken in corpus.dictionary(data):
        marks = [phoneme[-1] for phoneme in reversed(spoken) if phoneme[-1].isdigit()]
        is_plain = word.isascii() and word.isalpha() and len(word) <= _LONGEST
        if is_plain and len(marks) > 1 and "1" in marks[:_PLACES]:
            words.append([ord(c) - ord("a") + 1 for c in word] + [0] * (_LONGEST - len(word)))
            places.append(marks.index("1"))
    return torch.tensor(words), torch.tensor(places)


def task(data: Path) -> Task:
    columns = entries(data)
    batches, validation = corpus.split(columns, _BATCH, 4096, 512)
    return Task(
        "stress",
        model=Reader,
        batches=batches,
        validation=validation,
        loss=lambda model, pair: F.cross_entropy(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
