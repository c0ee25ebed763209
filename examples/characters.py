"""The character model and the text that the other examples share."""

from pathlib import Path
from pydoc_data.topics import topics

import torch
from torch import Tensor, nn


def load_text(file: Path | None) -> Tensor:
    """Return the bytes of a text: Python's language reference, unless a file is given."""
    text = file.read_text(encoding="utf-8-sig") if file else "".join(topics.values())
    if len(text) < 5000:
        raise SystemExit(f"{file} has {len(text)} characters; at least 5000 are needed")
    return torch.tensor(list(text.encode()))


def windows(text: Tensor, count: int, length: int, seed: int) -> Tensor:
    """Draw ``count`` stretches of ``length + 1`` bytes."""
    generator = torch.Generator().manual_seed(seed)
    starts = torch.randint(len(text) - length, (count, 1), generator=generator)
    return text[starts + torch.arange(length + 1)]


class CharacterModel(nn.Module):
    def __init__(self, hidden: int = 128, layers: int = 1) -> None:
        super().__init__()
        self.embed = nn.Embedding(256, 32)
        self.gru = nn.GRU(32, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, 256)

    def forward(self, text: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Return the loss of predicting each next byte, and the last state."""
        outputs, state = self.gru(self.embed(text[:, :-1]), state)
        return nn.functional.cross_entropy(self.head(outputs).mT, text[:, 1:]), state
