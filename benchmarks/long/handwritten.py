"""The tasks "characters" and "waveform", with a GRU that is written by hand."""

from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru.compare import Task

from . import waveform
from .language import LETTERS, next_symbol, shakespeare
from .waveform import FRAME, HIDDEN


class Handwritten(nn.Module):
    """Reads what `first` gives, which is `width` wide.

    Drops its recurrent weights at the rate `drop`, and with `norm` normalizes both products.
    """

    def __init__(
        self, first: nn.Module, width: int, hidden: int, outputs: int, *, drop: float, norm: bool
    ) -> None:
        super().__init__()

        def uniform(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape).uniform_(-(hidden**-0.5), hidden**-0.5))

        self.first, self.head = first, nn.Linear(hidden, outputs)
        self.w, self.r = uniform(width, 3 * hidden), uniform(hidden, 3 * hidden)
        self.bias_w, self.bias_r, self.drop = uniform(3 * hidden), uniform(3 * hidden), drop
        kind = nn.LayerNorm if norm else nn.Identity
        self.norm_w, self.norm_r = kind(3 * hidden, bias=False), kind(3 * hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        inputs = self.norm_w(self.first(x) @ self.w) + self.bias_w
        recurrent = F.dropout(self.r, self.drop, self.training)
        h, states = inputs.new_zeros(len(x), len(recurrent)), []
        for term in inputs.unbind(1):
            x_gates, x_new = term.split(2 * len(recurrent), 1)
            own = self.norm_r(h @ recurrent) + self.bias_r
            h_gates, h_new = own.split(2 * len(recurrent), 1)
            reset, update = (x_gates + h_gates).sigmoid().chunk(2, 1)
            states.append(h := torch.lerp((x_new + reset * h_new).tanh(), h, update))
        return self.head(torch.stack(states, 1))


def characters(name: str, data: Path, drop: float = 0.0, norm: bool = False) -> Task:
    def model() -> nn.Module:
        return Handwritten(nn.Embedding(LETTERS, 32), 32, 128, LETTERS, drop=drop, norm=norm)

    return next_symbol(name, model, shakespeare(data), batch=32, length=40)


def speech(name: str, data: Path, drop: float = 0.0, norm: bool = False) -> Task:
    def model() -> nn.Module:
        # The norm of a product with no bias would hide the loudness, so a linear layer comes first.
        first, width = (nn.Linear(FRAME, 16), 16) if norm else (nn.Identity(), FRAME)
        return Handwritten(first, width, HIDDEN, 2 * FRAME, drop=drop, norm=norm)

    return replace(waveform.task(data), name=name, model=model)
