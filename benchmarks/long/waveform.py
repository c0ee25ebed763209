"""Predict speech from sample to sample, as a vocoder does. Nats a sample, less a constant."""

from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn

from kfac_gru.compare import Task

from . import corpus, digits
from .models import EveryStep

FRAME, HIDDEN = 4, 96
_BATCH, _FRAMES, _COMPRESSION = 16, 32, 255


def _loss(model: nn.Module, windows: Tensor) -> Tensor:
    """The model reads a frame, and gives a Laplace distribution for each sample in the next."""
    frames = windows.view(len(windows), -1, FRAME)
    centre, log_width = model(frames[:, :-1]).chunk(2, -1)
    return ((frames[:, 1:] - centre).abs() * (-log_width).exp() + log_width).mean()


def _companded(file: bytes) -> Tensor:
    samples = digits.samples(file)
    samples = samples / samples.abs().max()
    return samples.sign() * torch.log1p(_COMPRESSION * samples.abs()) / 2


def recordings(data: Path) -> list[Tensor]:
    """The samples to train on, and those that are held out."""
    return [torch.cat([_companded(file) for file, _ in part]) for part in digits.files(data)]


def task(data: Path) -> Task:
    (train, held_out), length = recordings(data), FRAME * (_FRAMES + 1)
    return Task(
        "waveform",
        model=partial(EveryStep, FRAME, HIDDEN, 2 * FRAME),
        batches=corpus.epochs(train, _BATCH, length),
        validation=corpus.sample(held_out, 4, 128, length),
        loss=_loss,
        steps=3000,
        version="1",
    )
