"""Second moments of rows and of gradients, in native code or in plain torch."""

import ctypes
import math
from array import array
from collections.abc import Collection, Sequence
from ctypes import c_double, c_int64
from typing import NamedTuple

import torch
from torch import Tensor

from . import _tables
from ._memory import address, is_strided, require_backed
from ._records import record
from .cpu import library
from .cuda import launch

_Rows = record("Rows")
_MOST_CUDA_ROWS = 4096  # One warp walks down a column. More rows repay torch's many launches.


class Rows(NamedTuple):
    """The rows of one factor, and the contiguous sums that they go to.

    Attributes:
        parts: the rows ``[rows, k, width]``, cut along ``k``.
        sums: of ``v vᵀ``, ``[k, n, n]``, or only its diagonals ``[k, n]``. If ``n`` is
            ``width + 1``, each row ends in a one.
        wild: a row this many times as long as the median one counts at the median's length.
        absolute: those of ``|v|``, ``[k, n]``.
        nonzero: the count of rows that are not all zero. It needs a single part, and no ``wild``.
    """

    parts: Sequence[Tensor]
    sums: Tensor
    wild: float | None = None
    absolute: Tensor | None = None
    nonzero: Tensor | None = None


def flush_tiny(values: Tensor) -> Tensor:
    """Zero the values whose squares are denormal, which slows a CPU down a hundredfold."""
    return torch.nn.functional.hardshrink(values, math.sqrt(torch.finfo(values.dtype).tiny))


def add(factors: Sequence[Rows], chosen: Tensor | None, weight: float, kernels: bool) -> None:
    """Add ``weight`` times the moments of the ``chosen`` rows, or of all, to each factor's sums."""
    like = factors[0].sums
    device, count = like.device, factors[0].parts[0].shape[0]
    native = kernels and count > 0 and _tables.is_native("moments", like, _trial)
    native = native and (like.is_cpu or count <= _MOST_CUDA_ROWS)
    fast: list[Rows] = []
    slow: list[Rows] = []
    for own in factors:
        fits = native and all(is_strided(part, part.dtype, device) for part in own.parts)
        (fast if fits else slow).append(own)
    if fast:
        _add_natively(fast, chosen, weight)
    for own in slow:
        _add_in_torch(own, chosen, weight)


def _add_in_torch(factor: Rows, chosen: Tensor | None, weight: float) -> None:
    parts, sums, wild, absolute, nonzero = factor
    require_backed(parts, "a layer's input or gradient")
    parts = [part if chosen is None else part[chosen] for part in parts]
    rows = (torch.cat(parts, 1) if len(parts) > 1 else parts[0]).to(sums)
    if nonzero is not None:
        nonzero.add_(torch.linalg.vector_norm(rows, 1, (1, 2)).count_nonzero(), alpha=weight)
    rows = flush_tiny(rows)
    if sums.shape[1] > rows.shape[2]:
        rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
    if wild is not None:
        lengths = torch.linalg.vector_norm(rows, dim=2, keepdim=True)
        # The median without the padding, which is zero. torch's own is not deterministic on CUDA.
        middle = ((lengths == 0).sum(0, keepdim=True) + len(rows) - 1) // 2
        usual = lengths.sort(0).values.gather(0, middle)
        rows = rows * torch.where(lengths > wild * usual, usual / lengths, 1)
    if absolute is not None:
        absolute.add_(rows.abs().sum(0), alpha=weight)
    if sums.dim() == 3:
        sums.baddbmm_(rows.permute(1, 2, 0), rows.transpose(0, 1), alpha=weight)
    else:
        sums.add_(rows.square_().sum(0), alpha=weight)


def _add_natively(factors: Sequence[Rows], chosen: Tensor | None, weight: float) -> None:
    """The CPU's kernel does it all. CUDA's leaves the products of dense factors to torch."""
    like, records, in_use, products = factors[0].sums, [], [], []
    on_cuda = launch.serves(like)
    for parts, sums, wild, absolute, nonzero in factors:
        (total, size, *dense), shapes = sums.shape, [part.shape for part in parts]
        rows, _, width = shapes[0]
        fit = size - width in (0, 1) and all(own[::2] == (rows, width) for own in shapes)
        if not fit or sum(own[1] for own in shapes) != total:
            raise RuntimeError(f"rows of the shapes {shapes} do not fit a factor of {sums.shape}")
        count, first = rows if chosen is None else chosen.shape[0], 0
        lengths = (
            like.new_empty(total, count) if on_cuda and (wild or nonzero is not None) else None
        )
        columns = like.new_empty(total, size, count) if on_cuda and dense else None
        products += [] if columns is None else [(sums, columns)]
        for part, (_, matrices, _) in zip(parts, shapes, strict=True):
            if part.dtype != like.dtype or part.stride(2) != 1:
                part = like.new_empty(part.shape).copy_(part)
            in_use += [part, lengths]
            described = _Rows(
                data=part.data_ptr(),
                chosen=address(chosen),
                sums=_row_address(sums, first),
                absolute=_row_address(absolute, first),
                nonzero=address(nonzero),
                lengths=_row_address(lengths, first),
                columns=_row_address(columns, first),
                count=count,
                matrices=matrices,
                width=width,
                down=part.stride(0),
                across=part.stride(1),
                bias=size - width,
                is_dense=len(dense),
                weight=weight,
                wild=wild or 0,
            )
            records.append(described)
            first += matrices
    stages = ["kLengths"] * any(own.lengths for own in records) + ["kColumns"]
    _tables.run("add_rows", stages, records, like)
    for sums, columns in products:
        sums.baddbmm_(columns, columns.mT, alpha=weight)


def _row_address(stack: Tensor | None, row: int) -> int:
    return address(stack) + row * stack.stride(0) * stack.itemsize if stack is not None else 0


def _trial(like: Tensor, native: bool) -> Tensor:
    rows = torch.arange(40 * 2 * 35, device=like.device).sin().view(40, 2, 35).to(like.dtype)
    rows[::3].zero_()
    rows[1, 1] *= 100
    sums = [like.new_zeros(shape) for shape in ((2, 36, 36), (2, 36), (2, 35), (1, 1))]
    factors = [Rows([rows], sums[0], 3.0, sums[1]), Rows([rows], sums[2], None, None, sums[3])]
    if native:
        _add_natively(factors, None, 0.01)
    for own in () if native else factors:
        _add_in_torch(own, None, 0.01)
    return torch.cat([own.flatten() for own in sums])


def native_norm(tensors: Collection[Tensor]) -> float | None:
    """Return the norm of all ``tensors`` together, or ``None`` if that is left to torch."""
    like = next(iter(tensors))
    if not library.serves(like, tensors, contiguous=True):
        return None
    table = array("q", [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]).tobytes()
    library.call("norm", like.dtype, table, c_int64(len(tensors)), ctypes.byref(norm := c_double()))
    return norm.value
