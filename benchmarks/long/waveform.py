"""Predict speech from sample to sample, as a vocoder does. Nats a sample, less a constant."""

from pathlib import Path

import torch
from torch import Tensor, nn

from kfac_gru.compare import Task

from . import corpus, digits

_FRAME, _BATCH, _FRAMES, _COMPRESSION = 4, 16, 32, 255


class Vocoder(nn.Module):
    """Reads a frame of samples, and gives the centre and log width of each in the next."""

    def __init__(self, hidden: int = 96) -> None:
        super().__init__()
        self.rnn = nn.GRU(_FRAME, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 2 * _FRAME)

    def forward(self, frames: Tensor) -> tuple[Tensor, ...]:
        return self.head(self.rnn(frames)[0]).chunk(2, -1)


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The negative log likelihood under Laplace distributions."""
    frames = windows.view(len(windows), -1, _FRAME)
    centre, log_width = model(frames[:, :-1])
    return ((frames[:, 1:] - centre).abs() * (-log_width).exp() + log_width).mean()


def _companded(file: bytes) -> Tensor:
    samples = digits.samples(file)
    samples = samples / samples.abs().max()
    return samples.sign() * torch.log1p(_COMPRESSION * samples.abs()) / 2


def task(data: Path) -> Task:
    train, held_out = (
        torch.cat([_companded(file) for file, _ in part]) for part in digits.files(data)
    )
    length = _FRAME * (_FRAMES + 1)
    return Task(
        "waveform",
        model=Vocoder,
        batches=corpus.epochs(train, _BATCH, length),
        validation=corpus.sample(held_out, 4, 128, length),
        loss=_loss,
        steps=3000,
        version="1",
    )
