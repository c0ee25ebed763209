"""Linear recurrences: a minGRU, a selective state-space model, and one with complex poles.

They follow "Were RNNs All We Needed?", "Mamba" and "Resurrecting Recurrent Neural Networks for Long
Sequences". The parameters of their dynamics carry the mark that exempts them from weight decay.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import waveform
from .language import LETTERS, next_symbol, shakespeare
from .waveform import FRAME

STEPS = 800


def _dynamics(values: Tensor) -> nn.Parameter:
    parameter = nn.Parameter(values)
    vars(parameter)["_no_weight_decay"] = True
    return parameter


def _scan(keep: Tensor, add: Tensor) -> Tensor:
    """Return ``h = keep * h + add`` for every time step, which is the second dimension."""
    h = torch.zeros_like(add[:, 0])
    pairs = zip(keep.unbind(1), add.unbind(1), strict=True)
    return torch.stack([h := torch.addcmul(b, a, h) for a, b in pairs], 1)


class MinGRU(nn.Module):
    """A GRU whose gate and candidate read the input alone."""

    def __init__(self, width: int, expansion: int = 2) -> None:
        super().__init__()
        self.gate, self.candidate = (nn.Linear(width, expansion * width) for _ in range(2))
        self.down = nn.Linear(expansion * width, width)

    def forward(self, x: Tensor) -> Tensor:
        z, new = self.gate(x).sigmoid(), self.candidate(x)
        positive = torch.maximum(new + 0.5, new.sigmoid())
        return self.down(_scan(1 - z, z * positive))


class Selective(nn.Module):
    """A short convolution, then a state whose time step, input and output follow the data."""

    def __init__(self, width: int, state: int = 4, rank: int = 2) -> None:
        super().__init__()
        inner, self.sizes = 2 * width, (rank, state, state)
        self.up, self.down = nn.Linear(width, 2 * inner, False), nn.Linear(inner, width, False)
        self.conv = nn.Conv1d(inner, inner, 4, padding=3, groups=inner)
        self.select, self.delta = nn.Linear(inner, sum(self.sizes), False), nn.Linear(rank, inner)
        deltas = torch.empty(inner).uniform_(math.log(0.001), math.log(0.1)).exp()
        self.delta.bias.data = deltas.expm1().log()
        self.log_a = _dynamics(torch.arange(1.0, state + 1).log().repeat(inner, 1))
        self.skip = _dynamics(torch.ones(inner))

    def forward(self, x: Tensor) -> Tensor:
        x, gate = self.up(x).chunk(2, -1)
        x = F.silu(self.conv(x.mT)[..., : x.shape[1]]).mT
        low, b, c = self.select(x).split(self.sizes, -1)
        delta = F.softplus(self.delta(low)).unsqueeze(2)
        keep = (delta * -self.log_a.T.contiguous().exp()).exp()
        states = _scan(keep, delta * x.unsqueeze(2) * b.unsqueeze(3))
        return self.down(((states * c.unsqueeze(3)).sum(2) + self.skip * x) * F.silu(gate))


class Poles(nn.Module):
    """A linear recurrent unit with complex maps, and a gated linear unit after it."""

    def __init__(self, width: int, state: int = 32) -> None:
        super().__init__()
        radii = torch.empty(state).uniform_(0.5**2, 0.99**2).sqrt()
        self.log_decay = _dynamics((-radii.log()).log())
        self.log_angle = _dynamics((math.pi * torch.rand(state)).log())
        self.log_gain = _dynamics((1 - radii**2).sqrt().log())
        self.b = nn.Parameter(torch.randn(state, width, dtype=torch.cfloat) / width**0.5)
        self.c = nn.Parameter(torch.randn(width, state, dtype=torch.cfloat) / (state / 2) ** 0.5)
        self.skip, self.mix = nn.Parameter(torch.randn(width)), nn.Linear(width, 2 * width)

    def forward(self, x: Tensor) -> Tensor:
        poles = torch.complex(-self.log_decay.exp(), self.log_angle.exp()).exp()
        inputs = self.log_gain.exp() * F.linear(x.cfloat(), self.b)
        y = F.linear(_scan(poles.expand_as(inputs), inputs), self.c).real + self.skip * x
        return F.glu(self.mix(F.gelu(y)))


class Stack(nn.Module):
    """Two residual layers, each behind a norm."""

    def __init__(
        self, first: nn.Module, layer: Callable[[int], nn.Module], width: int, outputs: int
    ) -> None:
        super().__init__()
        self.first = first
        self.layers = nn.ModuleList(nn.Sequential(nn.LayerNorm(width), layer(width)) for _ in "12")
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, outputs)

    def forward(self, x: Tensor) -> Tensor:
        x = self.first(x)
        for layer in self.layers:
            x = x + layer(x)
        return self.head(self.norm(x))


def _characters(name: str, layer: Callable[[int], nn.Module], width: int, data: Path) -> Task:
    def model() -> nn.Module:
        return Stack(nn.Embedding(LETTERS, width), layer, width, LETTERS)

    return next_symbol(name, model, shakespeare(data), batch=16, length=24, steps=STEPS)


mingru = partial(_characters, "mingru", MinGRU, 48)
selective = partial(_characters, "selective", Selective, 24)


def poles(data: Path) -> Task:
    """The task "waveform"."""

    def model() -> nn.Module:
        return Stack(nn.Linear(FRAME, 32), Poles, 32, 2 * FRAME)

    return replace(waveform.task(data), name="poles", model=model, steps=STEPS)
