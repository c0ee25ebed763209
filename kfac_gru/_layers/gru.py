"""The stock GRU. Its arithmetic is in :mod:`kfac_gru.kernels`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from .._capture.cudnn import Equations, ReserveReader
from .._capture.forms import Matrix
from .._capture.recurrent import Direction, Kind, Rows
from .._capture.stock import StockCapture
from .._capture.sweep import Sweep
from .._curvature.site import CutRows
from ..kernels._gates import SLOTS, Gates, gate_gradients, gru_gate_forward
from ..kernels._layer_stack import Stack


def _from_gates(sweep: Sweep, gates: Gates) -> Rows:
    g = gate_gradients(
        [*gates, sweep.h_prev, sweep.dy],
        sweep.weights.weight_hh,
        sweep.batch_sizes,
        sweep.final_grads[0],
        sweep.reverse,
        sweep.through_time,
    )
    # Four distinct gate gradients go with two distinct inputs.
    return {"x": sweep.x.unsqueeze(1), "h": sweep.h_prev.unsqueeze(1), "g": g}


def _recompute(sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, *_ = sweep.weights
    assert weight_ih is not None
    gates = gru_gate_forward(sweep.x, sweep.h_prev, weight_ih, weight_hh, bias_ih, bias_hh)
    return _from_gates(sweep, gates)


def _from_cudnn_gates(sweep: Sweep, r: Tensor, i: Tensor, hfc: Tensor) -> Rows:
    """Complete cuDNN's gates with ``n``. Solving ``h`` for it would be 0/0 on a saturated gate."""
    weight, _, bias, *_ = sweep.weights
    assert weight is not None
    r, i, hfc = (gate.to(sweep.x.dtype) for gate in (r, i, hfc))
    new = slice(2 * r.shape[1], None)
    wh = linear(sweep.x, weight[new], None if bias is None else bias[new])
    return _from_gates(sweep, Gates(r, i, torch.addcmul(wh, r, hfc).tanh_(), hfc))


def _matrix(suffix: str, source: str, *gates: str) -> Matrix:
    slots = tuple(SLOTS[gate] for gate in gates)
    return Matrix(f"weight_{suffix}", f"bias_{suffix}", gates, (source, (0, 0, 0)), ("g", slots))


def _from_reserve(rows: Rows) -> CutRows:
    r, i, wh, rh = rows["g"].chunk(4, 2)
    return {**rows, "g": (wh, r, i, rh)}


class GRUCapture(StockCapture):
    """``nn.GRU`` and ``nn.GRUCell``."""

    modules = (nn.GRU, nn.GRUCell)
    kind = Kind(
        (_matrix("ih", "x", "Wr", "Wi", "Wh"), _matrix("hh", "h", "Rr", "Ri", "Rh")),
        _recompute,
        _from_reserve,
    )

    def declare(self, module: nn.Module, name: str, free: set[Tensor]) -> None:
        self.declare_stock(module, name, free, "gru")

    def reserve_reader(
        self, stack: Stack, x: Tensor, y: Tensor
    ) -> Callable[[Direction], None] | None:
        equations = Equations(_recompute, _from_cudnn_gates)
        return ReserveReader.attach(self.recorder, equations, stack, x, y)
