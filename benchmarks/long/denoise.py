"""Take the noise out of the spectra of spoken digits. Mean squared error in standard units."""

from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import corpus, digits

_BATCH, _LENGTH, _NOISE = 16, 32, 0.7


class Cleaner(nn.Module):
    """Two causal layers between a normalized projection and a head, as in a hearing aid."""

    def __init__(self, bands: int, hidden: int = 48) -> None:
        super().__init__()
        self.front = nn.Sequential(nn.Linear(bands, hidden), nn.LayerNorm(hidden), nn.ReLU())
        self.rnn = nn.GRU(hidden, hidden, 2, batch_first=True)
        self.head = nn.Linear(hidden, bands)

    def forward(self, spectra: Tensor) -> Tensor:
        return self.head(self.rnn(self.front(spectra.mT))[0]).mT


def _noisy(clean: Tensor, generator: Generator) -> tuple[Tensor, Tensor]:
    return clean + _NOISE * torch.randn(clean.shape, generator=generator), clean


def task(data: Path) -> Task:
    train, held_out = digits.joined_frames(data)
    windows, fixed = corpus.epochs(train, _BATCH, _LENGTH), Generator().manual_seed(2**31)

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        return (_noisy(clean, generator) for clean in windows(generator))

    return Task(
        "denoise",
        model=lambda: Cleaner(train.shape[1]),
        batches=batches,
        validation=[_noisy(clean, fixed) for clean in corpus.sample(held_out, 4, 128, _LENGTH)],
        loss=lambda model, pair: F.mse_loss(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
