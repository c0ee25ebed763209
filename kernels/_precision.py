"""Autocast and 16-bit tensors on the CPU kernels, which compute them in float32.

Only the results are rounded, to the types that torch's own have. Wide layers may also round
the factors of their products: see ``cpu/pairs.h``.
"""

from collections.abc import Iterable, Sequence
from functools import reduce

import torch
from torch import Tensor

from ._cell import Cell, Weights
from ._memory import is_strided
from .cpu import library

NARROW = (torch.bfloat16, torch.float16)
_CAST = (torch.float32, *NARROW)  # Autocast leaves float64 alone.


def is_mixed(x: Tensor) -> bool:
    """Tell whether torch would compute with 16 bits in a call that has this input."""
    return x.dtype in NARROW or (torch.is_autocast_enabled("cpu") and x.dtype in _CAST)


def fits(x: Tensor, others: Iterable[Tensor | None]) -> bool:
    """Do what ``library.fits`` does, for tensors that may have to be widened first."""
    if not is_mixed(x):
        return library.fits(x, others)
    allowed = _CAST if torch.is_autocast_enabled("cpu") else (x.dtype,)
    return library.load() is not None and all(
        t.dtype in allowed and is_strided(t, t.dtype, library.CPU) and t.numel()
        for t in (x, *others)
        if t is not None
    )


def result_types(
    cell: Cell, x: Tensor, states: Sequence[Tensor], weights: Weights, on_onednn: bool = False
) -> list[torch.dtype]:
    """Return the types that torch gives to the outputs and to each final state.

    Under autocast a product has the low type, and a sum has the widest type of its terms.

    Args:
        on_onednn: whether torch would hand the whole call to oneDNN, in the low type.
    """
    if not torch.is_autocast_enabled("cpu"):
        return [x.dtype] * (1 + len(states))
    low = torch.get_autocast_dtype("cpu")
    terms = [x, weights.bias_ih] if weights.weight_ih is None else []
    if cell.kind != "rnn" and not on_onednn:
        terms.append(states[-1])  # Gates carry a part of it over.
    last = reduce(torch.promote_types, [t.dtype for t in terms if t is not None], low)
    return [last if weights.weight_hr is None else low] * 2 + [last] * (len(states) - 1)


def rounded(results: Iterable[Tensor], types: Iterable[torch.dtype]) -> tuple[Tensor, ...]:
    """Give each result its type."""
    return tuple(t if t.dtype == own else t.to(own) for t, own in zip(results, types, strict=True))
