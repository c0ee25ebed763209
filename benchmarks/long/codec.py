"""Pass twelve characters of Tiny Shakespeare through 32 numbers. Nats a character."""

from pathlib import Path

from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus
from .language import LETTERS, shakespeare
from .models import EveryStep

_BATCH, _LENGTH, _CODE = 32, 12, 32


class Codec(nn.Module):
    def __init__(self, width: int = 24, hidden: int = 64) -> None:
        super().__init__()
        self.embedding = nn.Embedding(LETTERS, width)
        self.encoder = EveryStep(width, hidden, _CODE)
        self.decoder = EveryStep(_CODE, hidden, LETTERS, nn.LSTM)

    def forward(self, letters: Tensor) -> Tensor:
        code = self.encoder(self.embedding(letters))[:, -1:]
        return self.decoder(code.expand(-1, _LENGTH, -1))


def task(data: Path) -> Task:
    train, held_out = shakespeare(data)
    return Task(
        "codec",
        model=Codec,
        batches=corpus.epochs(train, _BATCH, _LENGTH),
        validation=corpus.sample(held_out, 4, 256, _LENGTH),
        loss=lambda model, letters: F.cross_entropy(model(letters).mT, letters),
        steps=3000,
        version="1",
    )
