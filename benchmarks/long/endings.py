"""Tell a word's last vowel, with its stress, from its spelling. Nats a word."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_LETTERS, _VOWELS, _LONGEST, _BATCH = 28, 46, 12, 48


class Reader(nn.Module):
    def __init__(self, width: int = 24, hidden: int = 80) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_LETTERS, width)
        self.rnn = nn.GRU(width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, _VOWELS)

    def forward(self, letters: Tensor) -> Tensor:
        return self.head(self.rnn(self.embedding(letters))[1][0])


def task(data: Path) -> Task:
    entries = [
        (word.rjust(_LONGEST), vowels[-1])
        for word, spoken in corpus.dictionary(data)
        if word.isalpha() and len(word) <= _LONGEST
        if (vowels := [phoneme for phoneme in spoken if phoneme[-1].isdigit()])
    ]
    text, last = "".join(word for word, _ in entries), [vowel for _, vowel in entries]
    letters = corpus.coder(text, _LETTERS)(text).view(-1, _LONGEST)
    columns = letters, corpus.coder(last, _VOWELS)(last)
    batches, validation = corpus.split(columns, _BATCH, 4096, 1024)
    return Task(
        "endings",
        model=Reader,
        batches=batches,
        validation=validation,
        loss=lambda model, pair: F.cross_entropy(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
