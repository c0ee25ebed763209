"""Products of stacked matrices that stay in place, to be run again at every step."""

import struct
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from .cpu import library


def planned(a: Tensor, b: Tensor, out: Tensor) -> Callable[[], object]:
    """Return what stores ``a @ b`` in ``out``. All three must keep their memory."""
    # A single row cannot repay the packing of `b`.
    if a.shape[1] > 1 and library.serves(out, (a, b), contiguous=True):
        if (*a.shape[:2], b.shape[2]) != out.shape or b.shape[:2] != a.shape[::2]:
            raise RuntimeError(f"{a.shape} times {b.shape} does not give {out.shape}")
        stacks = struct.pack("3Q4q", *map(Tensor.data_ptr, (a, b, out)), *a.shape, b.shape[2])
        return partial(_multiply, stacks, a, b, out)
    return partial(torch.bmm, a, b, out=out)


def _multiply(stacks: bytes, *kept_alive: Tensor) -> None:
    library.call("products", kept_alive[0].dtype, stacks)
