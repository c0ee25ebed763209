"""Spell a word from its phonemes, through one vector and no attention. Nats a letter."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus, phonemes

_BATCH = 32


class Writer(nn.Module):
    """The encoder reads the phonemes from the last, and its state starts the decoder."""

    def __init__(self, width: int = 24, hidden: int = 96) -> None:
        super().__init__()
        self.phonemes = nn.Embedding(phonemes.PHONEMES, width, padding_idx=0)
        self.letters = nn.Embedding(phonemes.LETTERS, width)
        self.encoder = nn.GRU(width, hidden, batch_first=True)
        self.decoder = nn.GRU(width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, phonemes.LETTERS)

    def forward(self, spoken: Tensor, previous: Tensor) -> Tensor:
        _, state = self.encoder(self.phonemes(spoken.flip(1)))
        return self.head(self.decoder(self.letters(previous), state)[0])


def _loss(model: nn.Module, batch: phonemes.Batch) -> Tensor:
    """The padding counts as letters, so that the model also learns where a word ends."""
    letters, spoken = batch
    logits = model(spoken, F.pad(letters[:, :-1], (1, 0)))
    return F.cross_entropy(logits.flatten(0, 1), letters.flatten())


def task(data: Path) -> Task:
    columns = phonemes.entries(data)
    batches, validation = corpus.split(columns, _BATCH, 4096, 512)
    return Task(
        "spelling",
        model=Writer,
        batches=batches,
        validation=validation,
        loss=_loss,
        steps=3000,
        version="1",
    )
