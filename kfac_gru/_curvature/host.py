"""Move the few numbers that size roots and steps to the host and back.

There they cost no launch, and in NumPy a fraction of what a call of torch does.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .block import Block
from .factor import Factor, diagonal
from .site import Site

Array = NDArray[np.float64]
#: Of each factor the diagonals ``[count, size]`` of its average, and of each block its ``warmup``.
Readings = dict[Factor | Block, Array]


def read(tensors: Sequence[Tensor]) -> list[Array]:
    """Return copies of ``tensors`` in float64. It waits once for a model on one device."""
    remote = [own.reshape(-1) for own in tensors if not own.is_cpu]
    if remote:
        joined = torch.cat([own.to(remote[0].device) for own in remote]).cpu()
        parts = iter(joined.split_with_sizes([own.numel() for own in remote]))
        tensors = [own if own.is_cpu else next(parts).view(own.shape) for own in tensors]
    return [own.numpy().astype(np.float64) for own in tensors]


def readings(sites: Sequence[Site], *others: Tensor) -> tuple[Readings, list[Array]]:
    """Read those of the sites' numbers that exist, and ``others`` along with them."""
    found: dict[Factor | Block, Tensor] = {}
    for site in sites:
        found |= {f: diagonal(f.average) for f in site.moments if f.average is not None}
        found |= {block: block.warmup for block in site.blocks if block.warmup is not None}
    arrays = read([*found.values(), *others])
    return dict(zip(found, arrays, strict=False)), arrays[len(found) :]


def send(values: NDArray[Any], like: Tensor) -> Tensor:
    """Return ``values`` on the device of ``like``, and in its type unless they are indices.

    CUDA has read pageable memory by the time the call returns, and so need not be waited for.
    Apple's MPS reads it later.
    """
    if values.dtype.kind == "f":
        values = values.astype(np.float64 if like.dtype == torch.float64 else np.float32, order="C")
    return torch.from_numpy(values).to(like.device, non_blocking=like.is_cuda)
