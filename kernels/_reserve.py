"""The layout of cuDNN's reserve space for a GRU. ``docs/capture.md`` describes it."""

from functools import partial

import torch
from torch import Tensor

from .cuda import launch as _launch


def reserve_slots(
    reserve: Tensor,
    dtype: torch.dtype,
    rows: int,
    hidden: int,
    *,
    layers: int = 1,
    directions: int = 1,
) -> Tensor:
    """View the bytes of ``reserve`` as its gates, ``[layers, directions, rows, 6, hidden]``."""
    plane = directions * rows * hidden * dtype.itemsize
    start = (layers - 1) * plane
    stop = start + 6 * layers * plane
    if reserve.dtype != torch.uint8 or reserve.dim() != 1 or not reserve.is_contiguous():
        raise ValueError("the reserve space must be a contiguous vector of bytes")
    if reserve.numel() < stop:
        raise ValueError(f"the reserve space holds {reserve.numel()} bytes, but needs {stop}")
    return reserve[start:stop].view(dtype).view(layers, directions, rows, 6, hidden)


def unpack_reserve_space(
    reserve: Tensor,
    dtype: torch.dtype,
    rows: int,
    hidden: int,
    *,
    layers: int = 1,
    directions: int = 1,
    layer: int = 0,
    direction: int = 0,
    select: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Copy ``r``, ``i`` and ``hfc`` out of a reserve space that backward has not yet used.

    Args:
        reserve: cuDNN's bytes, ``output.grad_fn._saved_result3``.
        dtype, rows, hidden, layers, directions: the call that filled them.
        layer, direction: the part to read.
        select: indices of the rows to read, each in ``range(rows)``; all rows by default.

    Returns:
        Three ``[rows, hidden]`` tensors of ``dtype``.
    """
    gates = reserve_slots(reserve, dtype, rows, hidden, layers=layers, directions=directions)
    native = _launch.serves(gates) and _launch.proven("unpack", gates, partial(_trial, gates))
    unpack = _unpack_cuda if native else _unpack_torch
    r, i, hfc = unpack(gates[layer, direction], select)
    return r, i, hfc


def _trial(like: Tensor, native: bool) -> Tensor:
    slots = torch.arange(5 * 6 * 70, device=like.device).sin().view(5, 6, 70).to(like.dtype)
    return (_unpack_cuda if native else _unpack_torch)(slots, torch.tensor([4, 0, 2]))


def _unpack_torch(slots: Tensor, select: Tensor | None) -> Tensor:
    chosen = slots if select is None else slots[select]
    return torch.stack([chosen[:, 0], chosen[:, 1], chosen[:, 3]])


def _unpack_cuda(slots: Tensor, select: Tensor | None) -> Tensor:
    rows, _, hidden = slots.shape
    if select is not None:
        select = select.to(slots.device, torch.int64).contiguous()
        rows = len(select)
    out = slots.new_empty(3, rows, hidden)
    with _launch.kernel("unpack_reserve_space", slots) as launch:
        launch(rows * hidden, slots, select, out, rows, hidden)
    return out
