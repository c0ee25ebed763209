"""Find where the entries of a product's matrix lie in a parameter.

Each entry of the matrix ``[heads, outputs, inputs]`` is labelled with its number, from 1. Once the
labels are carried to the parameter, they show which of its dimensions plays which part.
"""

from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .._curvature.block import Arrangement

Sizes = tuple[int, int, int]
_HEAD, _OUTPUT, _INPUT = range(3)


def _coordinates(labels: Tensor, sizes: Sizes) -> tuple[Tensor, ...]:
    places, (_, outputs, inputs) = labels - 1, sizes
    return places // (outputs * inputs), places // inputs % outputs, places % inputs


def arrangement(labels: Tensor, sizes: Sizes) -> Arrangement | None:
    """Return how to see the labelled parameter as a stack of matrices, if there is a way."""
    if not labels.any():
        return None
    anchor: list[Any] = [
        *map(int, np.unravel_index(int(labels.bool().byte().argmax()), labels.shape))
    ]
    dims: list[tuple[int, int]] = []  # Each one's size and part.
    for dim, size in enumerate(labels.shape):
        line = labels[(*anchor[:dim], slice(None), *anchor[dim + 1 :])]
        changes = [(own != own[0]).nonzero() for own in _coordinates(line[line > 0], sizes)]
        period = 1
        inner: list[tuple[int, int]] = []
        varying = sorted((int(at[0]), part) for part, at in enumerate(changes) if len(at))
        for end, (_, part) in zip([*(at for at, _ in varying[1:]), size], varying, strict=False):
            if end % period:
                return None
            inner.append((end // period, part))
            period = end
        dims += inner[::-1] or [(size, _HEAD if labels.dim() > 2 else _OUTPUT)]
    order = sorted(range(len(dims)), key=lambda dim: dims[dim][1])
    gates, rows, columns = (prod(n for n, own in dims if own == part) for part in range(3))
    return Arrangement(tuple(size for size, _ in dims), tuple(order), (gates, rows, columns))


class Placement(NamedTuple):
    """Which of a block's gates, rows and columns meet which heads, outputs and inputs.

    With neither given, the product's matrix is the block's, entry for entry.
    """

    shape: Sizes
    own: tuple[Tensor, ...] = ()
    theirs: tuple[Tensor, ...] = ()

    @property
    def is_whole(self) -> bool:
        return not self.own

    @staticmethod
    def of(labels: Tensor, sizes: Sizes) -> "Placement | None":
        """Read the labels of a block's ``[gates, rows, columns]``, if they form a grid."""
        used = labels > 0
        gates, rows, columns = (used.any(dims).nonzero()[:, 0] for dims in ((1, 2), (0, 2), (0, 1)))
        grid = labels[gates][:, rows][:, :, columns]
        if not grid.numel():
            return None
        lines = grid[:, 0, 0], grid[0, :, 0], grid[0, 0]
        heads, outputs, inputs = (_coordinates(line, sizes)[i] for i, line in enumerate(lines))
        rebuilt = (heads[:, None, None] * sizes[1] + outputs[:, None]) * sizes[2] + inputs + 1
        if not grid.equal(rebuilt):
            return None
        count = torch.arange(1, labels.numel() + 1, device=labels.device)
        if tuple(labels.shape) == sizes and labels.flatten().equal(count):
            return Placement(sizes)
        shape = labels.shape[0], labels.shape[1], labels.shape[2]
        return Placement(shape, (gates, rows, columns), (heads, outputs, inputs))

    def fractions(self) -> tuple[float, ...]:
        """Return the parts of the block's gates, rows and columns that the product covers."""
        if self.is_whole:
            return 1, 1, 1
        return tuple(len(own) / size for own, size in zip(self.own, self.shape, strict=True))

    def spread(self, a: Tensor, g: Tensor) -> tuple[Tensor, Tensor]:
        """Turn a product's rows ``[n, heads, width]`` into the block's, with zeros elsewhere."""
        return (a, g) if self.is_whole else (self._spread(a, _INPUT), self._spread(g, _OUTPUT))

    def _spread(self, rows: Tensor, part: int) -> Tensor:
        indices = (side[i] for side in (self.own, self.theirs) for i in (_HEAD, part))
        gates, own, heads, theirs = (index.to(rows.device) for index in indices)
        spread = rows.new_zeros(len(rows), self.shape[_HEAD], self.shape[part])
        spread[:, gates[:, None], own] = rows[:, heads[:, None], theirs]
        return spread
