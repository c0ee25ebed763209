"""Tell from a word's phonemes how many letters it has. Squared error in letters."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_SYMBOLS, _LONGEST, _BATCH = 70, 10, 48


class Counter(nn.Module):
    """An LSTM gives each phoneme its number of letters."""

    def __init__(self, width: int = 24, hidden: int = 48) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_SYMBOLS, width)
        self.rnn = nn.LSTM(width, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, 1)

    def forward(self, spoken: Tensor) -> Tensor:
        shares: Tensor = self.head(self.rnn(self.embedding(spoken))[0]).squeeze(2)
        return F.softplus(shares).where(spoken > 0, 0).sum(1)


def task(data: Path) -> Task:
    entries = [
        (w, own) for w, own in corpus.dictionary(data) if w.isalpha() and len(own) <= _LONGEST
    ]
    code = corpus.coder([phoneme for _, own in entries for phoneme in own], _SYMBOLS)
    padded = [phoneme for _, own in entries for phoneme in own + [""] * (_LONGEST - len(own))]
    columns = code(padded).view(-1, _LONGEST), torch.tensor([float(len(w)) for w, _ in entries])
    batches, validation = corpus.split(columns, _BATCH, 8192, 1024)
    return Task(
        "lengths",
        model=Counter,
        batches=batches,
        validation=validation,
        loss=lambda model, pair: F.mse_loss(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
