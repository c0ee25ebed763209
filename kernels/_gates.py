"""The gates of a GRU, and the gradients at their pre-activations."""

from collections.abc import Sequence
from functools import partial
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ._weights import WeightType
from .cuda import launch as _launch

# Where each matrix's gradient lies in a [rows, 4, hidden] array. Slots 1 to 3 follow R's rows.
SLOTS = {"Wr": 1, "Wi": 2, "Wh": 0, "Rr": 1, "Ri": 2, "Rh": 3}

Steps = list[tuple[int, int]]


class Gates(NamedTuple):
    """Reset, update and new gate, and ``hfc = Rh h₋ + bRh``; each is ``[rows, hidden]``."""

    r: Tensor
    i: Tensor
    n: Tensor
    hfc: Tensor


def time_steps(batch_sizes: Sequence[int], reverse: bool) -> Steps:
    """Return each time step's first row and width, in the order that a layer visits them."""
    steps = list(zip(accumulate(batch_sizes, initial=0), batch_sizes, strict=False))
    return steps[::-1] if reverse else steps


def gru_gate_forward(
    x: Tensor,
    h_prev: Tensor,
    weight_ih: Tensor,
    weight_hh: Tensor,
    bias_ih: Tensor | None = None,
    bias_hh: Tensor | None = None,
) -> Gates:
    """Compute ``(r, i, n, hfc)`` for all rows at once from their inputs and previous states."""
    wr, wi, wh = linear(x, weight_ih, bias_ih).chunk(3, -1)
    rr, ri, hfc = linear(h_prev, weight_hh, bias_hh).chunk(3, -1)
    r = (wr + rr).sigmoid_()
    return Gates(r, (wi + ri).sigmoid_(), torch.addcmul(wh, r, hfc).tanh_(), hfc)


@torch.no_grad()
def get_g(
    gates: Sequence[Tensor],
    h_prev: Tensor,
    dy: Tensor,
    weight_hh: Tensor,
    batch_sizes: Sequence[int],
    *,
    dh_n: Tensor | None = None,
    reverse: bool = False,
    through_time: bool = True,
) -> dict[WeightType, Tensor]:
    """Return the gradient of the loss at the output of each of the six matrices.

    Args:
        gates: ``(r, i, n, hfc)``, as from :func:`gru_gate_forward`.
        h_prev, dy: each row's previous state and output gradient, ``[rows, hidden]``.
        weight_hh: the recurrent matrices, ``[3 * hidden, hidden]``.
        batch_sizes: the number of live sequences at each time step.
        dh_n: the gradient at the final state, ``[batch, hidden]``.
        reverse: whether the layer ran from the last time step to the first.
        through_time: false drops the gradient that returns from later steps, as LBANN does.

    Returns:
        ``[rows, hidden]`` views of one array, in float64 for float64 gates and else in float32.
    """
    r, i, n, hfc = gates
    sizes = [int(size) for size in batch_sizes]
    shape = (sum(sizes), weight_hh.shape[1])
    rows = [r, i, n, hfc, h_prev, dy]
    for name, tensor in zip(("r", "i", "n", "hfc", "h_prev", "dy"), rows, strict=True):
        if tensor.shape != shape or tensor.dtype != r.dtype or tensor.device != r.device:
            raise ValueError(
                f"{name} must be {shape}, {r.dtype}, on {r.device}; "
                f"it is {tuple(tensor.shape)}, {tensor.dtype}, on {tensor.device}"
            )
    g = gate_gradients(rows, weight_hh, sizes, dh_n, reverse, through_time)
    return {WeightType[name]: g[:, slot] for name, slot in SLOTS.items()}


def gate_gradients(
    rows: list[Tensor],
    weight_hh: Tensor,
    batch_sizes: Sequence[int],
    dh_n: Tensor | None,
    reverse: bool,
    through_time: bool,
) -> Tensor:
    """Do :func:`get_g`'s work on ``[r, i, n, hfc, h_prev, dy]``; the result follows ``SLOTS``."""
    count, hidden = rows[0].shape
    real = torch.promote_types(rows[0].dtype, torch.float32)
    g = rows[0].new_empty(count, 4, hidden, dtype=real)
    carry = g.new_zeros(max(batch_sizes, default=0), hidden)
    if dh_n is not None:
        carry.copy_(dh_n)
    like = rows[0]
    native = _launch.serves(like) and _launch.proven("get_g", like, partial(_trial, like))
    run = _get_g_cuda if native else _get_g_torch
    recurrent = weight_hh.to(real) if through_time else None
    run(rows, recurrent, time_steps(batch_sizes, not reverse), carry, g)
    return g


def _trial(like: Tensor, native: bool) -> Tensor:
    real = torch.promote_types(like.dtype, torch.float32)
    values = torch.arange(6 * 5 * 70, device=like.device).sin().view(6, 5, 70).to(like.dtype)
    carry, g = like.new_ones(3, 70, dtype=real), like.new_zeros(5, 4, 70, dtype=real)
    (_get_g_cuda if native else _get_g_torch)([*values], None, [(3, 2), (0, 3)], carry, g)
    return g


def _get_g_torch(
    rows: list[Tensor], recurrent: Tensor | None, steps: Steps, carry: Tensor, g: Tensor
) -> None:
    r, i, n, hfc, h_prev, dy = (tensor.to(g.dtype) for tensor in rows)
    # Every g is dh times a coefficient that needs no recurrence, so the loop stays short.
    kept = 1 - i
    g[:, 0] = kept * (1 - n * n)
    g[:, 3] = g[:, 0] * r
    g[:, 1] = g[:, 3] * hfc * (1 - r)
    g[:, 2] = (h_prev - n) * i * kept
    g_recurrent = g[:, 1:].flatten(1)
    for first, width in steps:
        now = slice(first, first + width)
        dh = carry[:width].add_(dy[now])
        g[now].mul_(dh.unsqueeze(1))
        if recurrent is None:
            dh.zero_()
        else:
            dh.mul_(i[now]).addmm_(g_recurrent[now], recurrent)


def _get_g_cuda(
    rows: list[Tensor], recurrent: Tensor | None, steps: Steps, carry: Tensor, g: Tensor
) -> None:
    rows = [tensor.contiguous() for tensor in rows]
    hidden = g.shape[2]
    g_recurrent = g[:, 1:].flatten(1)
    with _launch.kernel("get_g", rows[0]) as launch:
        for first, width in steps:
            launch(width * hidden, *rows, carry, g, first, width, hidden)
            if recurrent is None:
                carry[:width].zero_()
            else:
                carry[:width].addmm_(g_recurrent[first : first + width], recurrent)
