"""The plain RNN, ``h = φ(W x + bW + R h₋ + bR)``, with any activation ``φ``."""

from functools import partial

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._capture.forms import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.stock import StockCapture
from .._capture.sweep import Sweep
from .._capture.variant import VariantCapture
from ..kernels._activation import Activation
from ..kernels._cell import project
from ..nn._layers import RNN


def _rows(activation: Activation, sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, *_ = sweep.weights
    pre = project(sweep.x, weight_ih, bias_ih, 1) + linear(sweep.h_prev, weight_hh, bias_hh)
    _, g = activation.with_slope(pre)
    (carry,) = sweep.final_grads
    for first, width in sweep.steps(backward=True):
        now = slice(first, first + width)
        g[now].mul_(carry[:width].add_(sweep.dy[now]))
        if sweep.through_time:
            torch.mm(g[now], weight_hh, out=carry[:width])
        else:
            carry[:width].zero_()
    return {"x": sweep.x.unsqueeze(1), "h": sweep.h_prev.unsqueeze(1), "g": g.unsqueeze(1)}


def _kind(activation: Activation) -> Kind:
    matrices = (
        Matrix("weight_ih", "bias_ih", ("W",), ("x", (0,)), ("g", (0,))),
        Matrix("weight_hh", "bias_hh", ("R",), ("h", (0,)), ("g", (0,))),
    )
    return Kind(matrices, partial(_rows, activation), dict)


class RNNCapture(StockCapture):
    """``nn.RNN`` and ``nn.RNNCell``."""

    modules = (nn.RNN, nn.RNNCell)

    def declare(self, module: nn.RNN | nn.RNNCell, name: str, free: set[Tensor]) -> None:
        self.kind = _kind(Activation(module.nonlinearity))
        self.declare_stock(module, name, free, f"rnn_{module.nonlinearity}")


class RNNVariantCapture(VariantCapture):
    """A :class:`kfac_gru.nn.RNN` that torch cannot run itself."""

    modules = (RNN,)

    def declare(self, module: RNN, name: str, free: set[Tensor]) -> None:
        self.kind = _kind(module.config._cell().activations[0])
        self.declare_variant(module, name, free)
