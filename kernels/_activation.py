"""The activations of a gate."""

from typing import NamedTuple

import torch
from torch import Tensor

NAMES = ("sigmoid", "hard_sigmoid", "tanh", "relu", "leaky_relu", "none")


class Activation(NamedTuple):
    """One of ``NAMES``; ``slope`` is that of a hard sigmoid, or of a leaky ReLU below zero."""

    name: str
    slope: float = 0.0

    def __call__(self, x: Tensor) -> Tensor:
        match self.name:
            case "hard_sigmoid":
                return torch.nn.functional.hardtanh(x * self.slope + 0.5, 0.0, 1.0)
            case "leaky_relu":
                return torch.nn.functional.leaky_relu(x, self.slope)
            case "none":
                return x
        value: Tensor = getattr(torch, self.name)(x)
        return value

    def with_slope(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Return the values at ``x`` and the derivatives, with autograd's choice at a kink."""
        y = self(x)
        match self.name:
            case "sigmoid":
                return y, y * (1 - y)
            case "tanh":
                return y, 1 - y * y
            case "hard_sigmoid":
                return y, ((y > 0) & (y < 1)).to(x.dtype) * self.slope
            case "none":
                return y, torch.ones_like(x)
        return y, torch.full_like(x, self.slope).masked_fill_(x > 0, 1)
