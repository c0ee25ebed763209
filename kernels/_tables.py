"""Run the statistics' kernels on a table of records, on either device."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ._records import numbering
from .cpu import library
from .cuda import launch

_STAGES = numbering("Statistic")
_MOST_WARPS = 2**13  # They fill a GPU, and stride over the rest.


def is_native(name: str, like: Tensor, trial: Callable[[Tensor, bool], Tensor]) -> bool:
    """Tell whether kernels run for this type and device. In CUDA they must pass ``trial`` once."""
    if launch.serves(like):
        return launch.proven(name, like, lambda native: trial(like, native))
    return library.serves(like, ())


def run(
    function: str,
    stages: Sequence[str],
    records: Sequence[Any],
    like: Tensor,
    live: Tensor | None = None,
) -> None:
    """Call the CPU's ``function``, or launch CUDA's ``stages``, which do the same."""
    table = (type(records[0]) * len(records))(*records)
    if not launch.serves(like):
        count = ctypes.c_int64(len(records))
        library.call(function, like.dtype, ctypes.byref(table), count, library.pointer(live))
        return
    sent = torch.frombuffer(table, dtype=torch.uint8).to(like.device, non_blocking=True, copy=True)
    with launch.kernel("statistics", like) as start:
        for stage in stages:
            start(launch.WARP * _MOST_WARPS, sent, len(records), live, _STAGES[stage])
