"""The LSTM, with torch's gate order and its optional projection.

::

    i, f, o = σ(·)    n = tanh(·)    c = f·c₋ + i·n    m = o·tanh(c)    h = P m
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._capture.forms import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.stock import StockCapture
from .._capture.sweep import Sweep
from .._capture.variant import VariantCapture
from ..kernels._cell import STOCK, project
from ..nn._layers import LSTM
from . import unrolled


def _rows(sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, projection, *_ = sweep.weights
    pre = project(sweep.x, weight_ih, bias_ih, 4) + linear(sweep.h_prev, weight_hh, bias_hh)
    i, f, n, o = pre.chunk(4, 1)
    i, f, n, o = i.sigmoid(), f.sigmoid(), n.tanh(), o.sigmoid()

    written, c_prev, cell = i * n, torch.empty_like(f), sweep.initial[1].clone()
    for first, width in sweep.steps(backward=False):
        now = slice(first, first + width)
        c_prev[now] = cell[:width]
        cell[:width].mul_(f[now]).add_(written[now])
    squashed = torch.addcmul(written, f, c_prev).tanh_()

    # Three gates' gradients are dc times a coefficient, and the output gate's is dm times one.
    g = torch.stack(
        [n * i * (1 - i), c_prev * f * (1 - f), i * (1 - n * n), squashed * o * (1 - o)], 1
    )
    into_cell = o * (1 - squashed * squashed)
    dh = sweep.dy.clone()
    carry_h, carry_c = sweep.final_grads
    for first, width in sweep.steps(backward=True):
        now = slice(first, first + width)
        total = dh[now].add_(carry_h[:width])
        dm = total if projection is None else total @ projection
        dc = carry_c[:width].addcmul_(dm, into_cell[now])
        g[now, :3].mul_(dc.unsqueeze(1))
        g[now, 3].mul_(dm)
        if sweep.through_time:
            dc.mul_(f[now])
            torch.mm(g[now].flatten(1), weight_hh, out=carry_h[:width])
        else:
            dc.zero_()
            carry_h[:width].zero_()
    single = {"x": sweep.x, "h": sweep.h_prev, "m": o * squashed, "dh": dh}
    return {"g": g} | {key: rows.unsqueeze(1) for key, rows in single.items()}


def _from_reserve(rows: Rows) -> Rows:
    return rows | {"g": rows["g"][:, 0].unflatten(1, (4, -1))}


_G = ("g", (0, 1, 2, 3))
_KIND = Kind(
    (
        Matrix("weight_ih", "bias_ih", ("Wi", "Wf", "Wg", "Wo"), ("x", (0, 0, 0, 0)), _G),
        Matrix("weight_hh", "bias_hh", ("Ri", "Rf", "Rg", "Ro"), ("h", (0, 0, 0, 0)), _G),
        Matrix("weight_hr", None, ("P",), ("m", (0,)), ("dh", (0,))),
    ),
    _rows,
    _from_reserve,
)


class LSTMCapture(StockCapture):
    """``nn.LSTM`` and ``nn.LSTMCell``."""

    modules = (nn.LSTM, nn.LSTMCell)
    kind = _KIND

    def declare(self, module: nn.Module, name: str, free: set[Tensor]) -> None:
        self.declare_stock(module, name, free, "lstm")


class LSTMVariantCapture(VariantCapture):
    """A :class:`kfac_gru.nn.LSTM` that torch cannot run itself."""

    modules = (LSTM,)

    def declare(self, module: LSTM, name: str, free: set[Tensor]) -> None:
        plain = _KIND._replace(matrices=_KIND.matrices[:2])
        self.kind = unrolled.adapted(plain, STOCK["lstm"], module.config)
        self.declare_variant(module, name, free)
