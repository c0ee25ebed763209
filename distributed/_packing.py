"""Fuse many tensors into one reusable vector."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from math import comb, prod
from typing import Self

import torch
from torch import Tensor


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor as pairs of reals, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class FusedBuffer:
    """A vector of the widest type among its tensors, at least float32, that only ever grows.

    Attributes:
        flat, parts: the vector as it was last laid out, whole and for each tensor.
    """

    def __init__(self) -> None:
        self._memory = torch.empty(0)
        self._triangles: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def lay_out(self, tensors: Sequence[Tensor], symmetric: bool = False) -> Self:
        """Make room for real ``tensors``; with ``symmetric``, for a triangle of each in a stack."""
        shapes = [
            (len(t), comb(t.shape[1] + 1, 2)) if symmetric and t.dim() == 3 else t.shape
            for t in tensors
        ]
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
        memory, device, sizes = self._memory, tensors[0].device, [*map(prod, shapes)]
        if len(memory) < sum(sizes) or memory.dtype != dtype or memory.device != device:
            self._memory = torch.empty(sum(sizes), dtype=dtype, device=device)
        self.flat = self._memory[: sum(sizes)]
        self.parts = [*map(Tensor.view, self.flat.split(sizes), shapes)]
        return self

    @contextmanager
    def holding(self, tensors: Sequence[Tensor], symmetric: bool) -> Iterator[Tensor]:
        """Yield the vector with ``tensors`` in it, and then copy it back into them."""
        tensors = [*map(as_real, tensors)]
        pairs = [*zip(tensors, self.lay_out(tensors, symmetric).parts, strict=True)]
        for tensor, part in pairs:
            if part.dim() < tensor.dim():
                lower, _ = self._triangle(tensor.shape[1], part.device)
                torch.index_select(tensor.to(part).flatten(1), 1, lower, out=part)
            else:
                part.copy_(tensor)
        yield self.flat
        for tensor, part in pairs:
            if part.dim() < tensor.dim():
                _, mirror = self._triangle(tensor.shape[1], tensor.device)
                torch.index_select(part.to(tensor), 1, mirror, out=tensor.view(len(tensor), -1))
            else:
                tensor.copy_(part)

    def _triangle(self, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Index a flat matrix by its packed triangle, and the triangle by the flat matrix."""
        if (side, device) not in self._triangles:
            row, column = torch.tril_indices(side, side, dtype=torch.int32, device=device)
            mirror = row.new_empty(side, side)
            places = torch.arange(len(row), dtype=torch.int32, device=device)
            mirror[row, column] = mirror[column, row] = places
            self._triangles[side, device] = row * side + column, mirror.flatten()
        return self._triangles[side, device]
