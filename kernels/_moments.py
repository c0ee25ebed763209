"""Second moments of rows and of gradients: natively on the CPU, and elsewhere in plain torch."""

import ctypes
import math
from array import array
from collections.abc import Collection, Sequence
from ctypes import c_double, c_int64

import torch
from torch import Tensor

from ._memory import address, require_backed
from ._records import record
from .cpu import library

_Rows = record("Rows")


def flush_tiny(values: Tensor) -> Tensor:
    """Zero the values whose squares are denormal, which slows a CPU down a hundredfold."""
    return torch.nn.functional.hardshrink(values, math.sqrt(torch.finfo(values.dtype).tiny))


def per_matrix(values: Tensor, stack: Tensor) -> Tensor:
    """Shape ``values`` ``[k]`` to broadcast over ``stack``."""
    return values.view(-1, *[1] * (stack.dim() - 1))


def add(
    sums: Tensor,
    parts: Sequence[Tensor],
    chosen: Tensor | None,
    weight: float,
    wild: float | None,
    kernels: bool,
    absolute: Tensor | None = None,
) -> None:
    """Add ``weight · Σ v vᵀ`` to ``sums``, which are ``[k, n, n]`` or only diagonals ``[k, n]``.

    Args:
        parts: the rows ``[rows, k, width]``, cut along ``k``. If ``n`` is ``width + 1``, each row
            ends in a one.
        chosen: which rows to read, if not all.
        wild: a row this many times as long as the median one counts at the median's length.
        absolute: ``[k, n]``, to which ``weight · Σ |v|`` is added.
    """
    bias = sums.shape[1] - parts[0].shape[2]
    if (
        kernels
        and library.serves(sums, [absolute], contiguous=True)
        and library.serves(sums, parts)
    ):
        _add_natively(sums, absolute, parts, chosen, bias, weight, wild or 0)
        return
    require_backed(parts, "a layer's input or gradient")
    parts = [part if chosen is None else part[chosen] for part in parts]
    rows = flush_tiny((torch.cat(parts, 1) if len(parts) > 1 else parts[0]).to(sums))
    if bias:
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


def _add_natively(
    sums: Tensor,
    absolute: Tensor | None,
    parts: Sequence[Tensor],
    chosen: Tensor | None,
    bias: int,
    weight: float,
    wild: float,
) -> None:
    shapes = [part.shape for part in parts]
    fit = {(len(parts[0]), sums.shape[1] - bias)} == {(rows, width) for rows, _, width in shapes}
    if not fit or bias not in (0, 1) or sum(shape[1] for shape in shapes) != len(sums):
        raise RuntimeError(f"rows of the shapes {shapes} do not fit a factor of {sums.shape}")
    first = 0
    for part, (rows, matrices, width) in zip(parts, shapes, strict=True):
        part = part if part.stride(2) == 1 else part.contiguous()
        described = _Rows(
            data=address(part),
            chosen=address(chosen),
            sums=_row_address(sums, first),
            absolute=_row_address(absolute, first),
            count=rows if chosen is None else len(chosen),
            matrices=matrices,
            width=width,
            down=part.stride(0),
            across=part.stride(1),
            bias=bias,
            is_dense=sums.dim() == 3,
            weight=weight,
            wild=wild,
        )
        library.call("add_moments", sums.dtype, ctypes.byref(described))
        first += matrices


def _row_address(stack: Tensor | None, row: int) -> int:
    return 0 if stack is None else stack.data_ptr() + row * stack.stride(0) * stack.itemsize


def blend(
    average: Tensor,
    sums: Tensor,
    rates: Tensor,
    divisor: float,
    levels: Tensor | None,
    kernels: bool,
) -> None:
    """Move each matrix of ``average`` at its rate towards ``sums / (divisor · level)``.

    What is not finite there counts as zero. ``sums`` may be overwritten.
    """
    arrays = average, sums, levels, rates
    if kernels and library.serves(average, arrays, contiguous=True):
        sizes = c_int64(len(sums)), c_int64(sums.numel() // len(sums))
        library.call(
            "blend", average.dtype, *map(library.pointer, arrays), c_double(divisor), *sizes
        )
    else:
        sums.div_(divisor if levels is None else per_matrix(levels * divisor, sums))
        average.lerp_(sums.nan_to_num_(0, 0, 0), per_matrix(rates, sums))


def native_norm(tensors: Collection[Tensor]) -> float | None:
    """Return the norm of all ``tensors`` together, or ``None`` if that is left to torch."""
    like = next(iter(tensors))
    if not library.serves(like, tensors, contiguous=True):
        return None
    table = array("q", [*map(Tensor.data_ptr, tensors), *map(Tensor.numel, tensors)]).tobytes()
    library.call("norm", like.dtype, table, c_int64(len(tensors)), ctypes.byref(norm := c_double()))
    return norm.value
