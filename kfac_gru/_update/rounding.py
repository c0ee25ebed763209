"""Step a 16-bit weight through a float32 copy, so that small steps add up.

The copy is ``state[parameter]["unrounded"]``. An entry of it counts only while it rounds to the
weight's, so it needs no notice of edits, casts or loads.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from types import EllipsisType

import torch
from torch import Tensor

from ..kernels._precision import NARROW
from .rule import saved_tensors


def copy_of(weight: Tensor, entry: dict[str, Tensor]) -> Tensor | None:
    """Return the copy of a real weight, if it needs one."""
    if weight.dtype not in NARROW:
        return None
    return saved_tensors(entry, weight, {"unrounded": weight.shape})["unrounded"]


@contextmanager
def widened(
    weight: Tensor, copy: Tensor | None, previous: Tensor | None, rows: Tensor | EllipsisType = ...
) -> Iterator[Tensor]:
    """Yield the tensor to change in the place of ``weight``, and round the result into that.

    An edit that undoes the last step returns to the ``previous`` copy, and so the rule sees that
    the entry is held. Only ``rows`` are kept up to date.
    """
    if copy is None:
        yield weight
        return
    seen = weight[rows]
    if not (seen.is_cpu and torch.equal(copy[rows].to(seen), seen)):
        values = seen.float()
        for own in (copy,) if previous is None else (previous, copy):
            known = own[rows].to(values)
            values = known.where(known.to(seen) == seen, values)
        copy[rows] = values
    yield copy
    weight[rows] = copy[rows].to(weight)
