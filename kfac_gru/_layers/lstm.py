"""The LSTM. Its arithmetic is in :mod:`kfac_gru.kernels`."""

from torch import Tensor, nn
from torch.nn.functional import linear

from .._capture.forms import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.stock import StockCapture
from .._capture.sweep import Sweep
from .._capture.variant import VariantCapture
from ..kernels._cell import STOCK, project
from ..kernels._lstm import Problem, gate_gradients
from ..nn._layers import LSTM
from . import unrolled


def _rows(sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, projection, *_ = sweep.weights
    terms = project(sweep.x, weight_ih, bias_ih, 4) + linear(sweep.h_prev, weight_hh, bias_hh)
    recurrent, steps = weight_hh if sweep.through_time else None, sweep.steps(backward=False)
    given = terms, sweep.initial[1], sweep.dy, sweep.final_grads
    rows = gate_gradients(Problem(*given, recurrent, projection, steps))
    return rows | {"x": sweep.x.unsqueeze(1), "h": sweep.h_prev.unsqueeze(1)}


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
