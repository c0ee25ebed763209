"""The gradients at an LSTM's pre-activations, with torch's gate order and optional projection.

::

    i, f, o = σ(·)    n = tanh(·)    c = f·c₋ + i·n    m = o·tanh(c)    h = P m
"""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ._gates import Steps
from .cuda import launch as _launch

# The kernel reads R once for each sequence. Past this many values in a time step, a library's
# product should repay its own launch.
_MOST_READS = 2**25


class Problem(NamedTuple):
    """One layer and direction, in float32 or float64.

    Attributes:
        terms: the pre-activations, ``[rows, 4 * hidden]``. They may be overwritten.
        dy: the gradient at each row's output.
        finals: the gradients at the last ``h`` and ``c``. They may be overwritten.
        recurrent: ``R``, or ``None`` to let no gradient return from later time steps.
        steps: in the order of the forward pass.
    """

    terms: Tensor
    c0: Tensor
    dy: Tensor
    finals: Sequence[Tensor]
    recurrent: Tensor | None
    projection: Tensor | None
    steps: Steps


def gate_gradients(problem: Problem) -> dict[str, Tensor]:
    """Return the rows ``g`` of the gates, and ``m`` and ``dh`` for a projection."""
    like = problem.terms
    native = _launch.serves(like) and _launch.proven("lstm_g", like, partial(_trial, like))
    dh = problem.dy.clone(memory_format=torch.contiguous_format)
    g, m = (_in_cuda if native else _in_torch)(problem, dh)
    projected = {} if problem.projection is None else {"m": m[:, None], "dh": dh[:, None]}
    return {"g": g, **projected}


def _trial(like: Tensor, native: bool) -> Tensor:
    values = torch.arange(45 * 160, device=like.device).sin().view(45, 160).to(like.dtype)
    terms, recurrent = values[:5], values[5:].T / 40
    c0, *finals, dy = (values[:rows, 7:47].clone() for rows in (3, 3, 3, 5))
    problem = Problem(terms, c0, dy, finals, recurrent, None, [(0, 3), (3, 2)])
    return (_in_cuda if native else _in_torch)(problem, dy)[0]


def _in_torch(problem: Problem, dh: Tensor) -> tuple[Tensor, Tensor]:
    terms, c0, _, (carry_h, carry_c), recurrent, projection, steps = problem
    i, f, n, o = terms.chunk(4, 1)
    i, f, n, o = i.sigmoid(), f.sigmoid(), n.tanh(), o.sigmoid()

    written, c_prev, cell = i * n, torch.empty_like(f), c0.clone()
    for first, width in steps:
        now = slice(first, first + width)
        c_prev[now] = cell[:width]
        cell[:width].mul_(f[now]).add_(written[now])
    squashed = torch.addcmul(written, f, c_prev).tanh_()

    # Three gates' gradients are dc times a coefficient, and the output gate's is dm times one.
    g = torch.stack(
        [n * i * (1 - i), c_prev * f * (1 - f), i * (1 - n * n), squashed * o * (1 - o)], 1
    )
    into_cell = o * (1 - squashed * squashed)
    for first, width in reversed(steps):
        now = slice(first, first + width)
        total = dh[now].add_(carry_h[:width])
        dm = total if projection is None else total @ projection
        dc = carry_c[:width].addcmul_(dm, into_cell[now])
        g[now, :3].mul_(dc.unsqueeze(1))
        g[now, 3].mul_(dm)
        if recurrent is None:
            dc.zero_()
            carry_h[:width].zero_()
        else:
            dc.mul_(f[now])
            torch.mm(g[now].flatten(1), recurrent, out=carry_h[:width])
    return g, o * squashed


def _in_cuda(problem: Problem, dh: Tensor) -> tuple[Tensor, Tensor]:
    terms, c0, _, finals, recurrent, projection, steps = problem
    g, c0, carry_h, carry_c = (tensor.contiguous() for tensor in (terms, c0, *finals))
    batch, hidden = c0.shape
    m = g.new_empty(len(g), hidden)
    table = torch.tensor(steps, device="cpu").to(g.device, non_blocking=True)
    with _launch.kernel("lstm_cells", g) as launch:
        launch(batch * hidden, g, c0, table, m, len(steps), batch, hidden)

    transposed, lanes, later = None, 1, (0, 0)
    if recurrent is not None and projection is None and batch * recurrent.numel() <= _MOST_READS:
        transposed, lanes = recurrent.T.contiguous(), _launch.WARP
    with _launch.kernel("lstm_g", g) as launch:
        for first, width in reversed(steps):
            now = slice(first, first + width)
            dm: tuple[Tensor, Tensor | None] = dh[now], carry_h
            if projection is not None:
                dm = dh[now].add_(carry_h[:width]) @ projection, None
            count = width * hidden * lanes
            launch(count, g, m, *dm, carry_c, transposed, *later, first, width, hidden)
            if transposed is not None:
                later = first, width
            elif recurrent is not None:
                torch.mm(g[now], recurrent, out=carry_h[:width])
            else:
                carry_h[:width].zero_()
                carry_c[:width].zero_()
    return g.unflatten(1, (4, hidden)), m
