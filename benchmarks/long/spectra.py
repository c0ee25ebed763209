"""Four tasks on the spectra of the spoken digits."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pad_sequence

from kfac_gru.compare import Task

from . import corpus, digits
from .models import EveryStep

_BANDS, _LOW_BANDS, _BATCH, _LENGTH = 20, 8, 16, 32
Pair = tuple[Tensor, Tensor]


class Spotter(nn.Module):
    def __init__(self, width: int = 32, hidden: int = 64) -> None:
        super().__init__()
        self.convolution = nn.Conv1d(_BANDS, width, 3, padding=1)
        self.rnn = nn.LSTM(width, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 10)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.rnn(F.gelu(self.convolution(frames.mT)).mT)[0].mean(1))


class Filler(nn.Module):
    def __init__(self, hidden: int = 48) -> None:
        super().__init__()
        self.rnn = nn.GRU(_BANDS, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Sequential(nn.LayerNorm(2 * hidden), nn.Linear(2 * hidden, _BANDS))

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.rnn(frames)[0])


def _noisy(clean: Tensor, noise: float, generator: Generator) -> Tensor:
    return clean + noise * torch.randn(clean.shape, generator=generator)


def _regression(
    name: str,
    data: Path,
    model: Callable[[], nn.Module],
    pair: Callable[[Tensor, Generator], Pair],
    error: Callable[[Tensor, Tensor], Tensor],
) -> Task:
    """`pair` makes the input and the target from ``(batch, frames, bands)``."""
    train, held_out = digits.joined_frames(data)
    windows, fixed = corpus.epochs(train, _BATCH, _LENGTH), Generator().manual_seed(2**31)
    return Task(
        name,
        model=model,
        batches=lambda generator: (pair(clean.mT, generator) for clean in windows(generator)),
        validation=[pair(clean.mT, fixed) for clean in corpus.sample(held_out, 4, 128, _LENGTH)],
        loss=lambda model, batch: error(model(batch[0]), batch[1]),
        steps=3000,
        version="1",
    )


def units(data: Path) -> Task:
    """Predict the next frame from noisy ones, whose bands come in units from 1/100 to 100."""
    scales = torch.logspace(-2, 2, _BANDS)[torch.arange(_BANDS) * 7 % _BANDS]

    def pair(clean: Tensor, generator: Generator) -> Pair:
        return (_noisy(clean[:, :-1], 0.3, generator) + 1) * scales, clean[:, 1:]

    return _regression("units", data, partial(EveryStep, _BANDS, 64, _BANDS), pair, F.mse_loss)


def bandwidth(data: Path) -> Task:
    """An LSTM infers the high bands from the noisy low ones, by the absolute error."""

    def pair(clean: Tensor, generator: Generator) -> Pair:
        return _noisy(clean[..., :_LOW_BANDS], 0.2, generator), clean[..., _LOW_BANDS:]

    model = partial(EveryStep, _LOW_BANDS, 48, _BANDS - _LOW_BANDS, nn.LSTM)
    return _regression("bandwidth", data, model, pair, F.l1_loss)


def gaps(data: Path) -> Task:
    """A bidirectional GRU restores noisy frames, of which half are missing, by Huber's loss."""

    def pair(clean: Tensor, generator: Generator) -> Pair:
        kept = torch.rand(*clean.shape[:2], 1, generator=generator) < 0.5
        return _noisy(clean, 0.3, generator) * kept, clean

    return _regression("gaps", data, Filler, pair, F.huber_loss)


def keywords(data: Path) -> Task:
    """A convolution and an LSTM name one digit in loud noise. Nats a recording."""
    train, held_out = (
        (
            pad_sequence([digits.log_mel(file) for file, _ in part], batch_first=True),
            torch.tensor([digit for _, digit in part]),
        )
        for part in digits.files(data)
    )

    def batches(generator: Generator) -> Iterator[Pair]:
        for rows in corpus.shuffled(len(train[0]), 2 * _BATCH, generator):
            yield _noisy(train[0][rows], 1.5, generator), train[1][rows]

    fixed = Generator().manual_seed(2**31)
    return Task(
        "keywords",
        model=Spotter,
        batches=batches,
        validation=[(_noisy(held_out[0], 1.5, fixed), held_out[1]) for _ in range(10)],
        loss=lambda model, pair: F.cross_entropy(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )
