"""Inverse roots of small symmetric matrices, natively on the CPU."""

from array import array
from ctypes import c_int64

import torch
from torch import Tensor

from .cpu import library

_WIDEST = 192  # LAPACK's blocks and threads win beyond.


def native_roots(stack: Tensor, damping: Tensor, power: float, knee: float | None) -> Tensor | None:
    """Return what ``first_attempt`` does with ``"eigh"``, or ``None`` to leave it to torch."""
    count, size, _ = stack.shape
    if size > _WIDEST or not library.serves(stack, [damping], contiguous=True):
        return None
    roots, form = torch.empty_like(stack), array("d", [power, knee or 0]).tobytes()
    arrays = map(library.pointer, (stack, damping, roots))
    library.call("roots", stack.dtype, *arrays, c_int64(count), c_int64(size), form)
    return roots
