"""Put the vowels back into Tiny Shakespeare, with a cell of linear layers. Nats a vowel."""

from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus

_VOWELS, _LETTERS, _BATCH, _LENGTH, _DELAY = "aeiou", 36, 48, 16, 3
_NO_VOWEL = -1


class OneGate(nn.Module):
    def __init__(self, width: int = 16, hidden: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(_LETTERS, width)
        self.cell = nn.Linear(width + hidden, 2 * hidden)
        self.head = nn.Linear(hidden, len(_VOWELS))

    def forward(self, letters: Tensor) -> Tensor:
        inputs = self.embedding(letters)
        h, states = inputs.new_zeros(len(inputs), self.head.in_features), []
        for x in inputs.unbind(1):
            gate, new = self.cell(torch.cat([x, h], 1)).chunk(2, 1)
            states.append(h := torch.lerp(h, new.tanh(), gate.sigmoid()))
        return self.head(torch.stack(states, 1))


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The model reads a few characters more before it answers."""
    scores = model(windows[:, 0])[:, _DELAY:]
    return F.cross_entropy(scores.mT, windows[:, 1, :-_DELAY], ignore_index=_NO_VOWEL)


def task(data: Path) -> Task:
    text = corpus.read(data, corpus.SHAKESPEARE).decode().lower()
    blanked = text.translate(dict.fromkeys(map(ord, _VOWELS), "*"))
    letters, vowels = corpus.coder(blanked, _LETTERS)(blanked), [*map(_VOWELS.find, text)]
    pairs = torch.stack([letters, torch.tensor(vowels)], 1)
    train, held_out = pairs.tensor_split([len(text) * 9 // 10])
    return Task(
        "abjad",
        model=OneGate,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 512, _LENGTH),
        loss=_loss,
        steps=3000,
        version="1",
    )
