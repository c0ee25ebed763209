"""Fuse many tensors into one reusable vector."""

from collections.abc import Iterator, Sequence
from functools import reduce

import torch
from torch import Tensor


def as_real(tensor: Tensor) -> Tensor:
    """Return a complex tensor as pairs of reals, and any other as it is."""
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


class FusedBuffer:
    """A vector of the widest type among its tensors, at least float32, that only ever grows."""

    def __init__(self) -> None:
        self._flat = torch.empty(0)
        self._triangles: dict[tuple[int, torch.device], tuple[Tensor, Tensor]] = {}

    def pack(self, tensors: Sequence[Tensor], symmetric: bool) -> Tensor:
        """Copy ``tensors`` in, and return the part of the vector that holds them."""
        count = sum(_packed_count(tensor, symmetric) for tensor in tensors)
        dtype = reduce(torch.promote_types, (tensor.dtype for tensor in tensors), torch.float32)
        flat, device = self._flat, tensors[0].device
        if len(flat) < count or flat.dtype != dtype or flat.device != device:
            self._flat = torch.empty(count, dtype=dtype, device=device)
        for tensor, part in self._parts(tensors, symmetric):
            if _is_triangle(tensor, symmetric):
                lower, _ = self._triangle(tensor.shape[1], part.device)
                torch.index_select(tensor.to(part).flatten(1), 1, lower, out=part)
            else:
                part.copy_(tensor)
        return self._flat[:count]

    def unpack(self, tensors: Sequence[Tensor], symmetric: bool) -> None:
        """Copy the vector back into the tensors that were packed."""
        for tensor, part in self._parts(tensors, symmetric):
            if _is_triangle(tensor, symmetric):
                _, mirror = self._triangle(tensor.shape[1], tensor.device)
                torch.index_select(part.to(tensor), 1, mirror, out=tensor.view(len(tensor), -1))
            else:
                tensor.copy_(part)

    def _parts(self, tensors: Sequence[Tensor], symmetric: bool) -> Iterator[tuple[Tensor, Tensor]]:
        start = 0
        for tensor in tensors:
            stop = start + _packed_count(tensor, symmetric)
            shape = (len(tensor), -1) if _is_triangle(tensor, symmetric) else tensor.shape
            yield tensor, self._flat[start:stop].view(shape)
            start = stop

    def _triangle(self, side: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Index a flat matrix by its packed triangle, and the triangle by the flat matrix."""
        if (side, device) not in self._triangles:
            row, column = torch.tril_indices(side, side, dtype=torch.int32, device=device)
            mirror = row.new_empty(side, side)
            places = torch.arange(len(row), dtype=torch.int32, device=device)
            mirror[row, column] = mirror[column, row] = places
            self._triangles[side, device] = row * side + column, mirror.flatten()
        return self._triangles[side, device]


def _is_triangle(tensor: Tensor, symmetric: bool) -> bool:
    return symmetric and tensor.dim() == 3


def _packed_count(tensor: Tensor, symmetric: bool) -> int:
    if _is_triangle(tensor, symmetric):
        stack, side, _ = tensor.shape
        return stack * side * (side + 1) // 2
    return tensor.numel()
