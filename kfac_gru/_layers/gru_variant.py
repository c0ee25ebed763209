"""Any GRU that :class:`kfac_gru.nn.GRUConfig` describes."""

from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._capture.forms import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.sweep import Sweep
from .._capture.variant import VariantCapture
from .._curvature.site import CutRows
from ..kernels._cell import Cell, gru_gates, project
from ..nn._layers import GRU
from . import unrolled


def _rows(cell: Cell, sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, *_ = sweep.weights
    h = sweep.h_prev
    projected = project(sweep.x, weight_ih, bias_ih, 3)
    *pre, hfc = gru_gates(cell, projected, h, weight_hh, bias_hh)
    (r, slope_r), (i, slope_i), (n, slope_n) = (
        activation.with_slope(value)
        for activation, value in zip(cell.activations, pre, strict=True)
    )
    kept, slope_kept = (1 - i, -slope_i) if cell.flip_z else (i, slope_i)
    reset, update = cell.gate_places

    # Slots 0 and 1 follow the weights' order, 2 is g_Rh and 3 is g_Wh. Each starts per unit dh.
    g = h.new_empty(len(h), 4, h.shape[1])
    g[:, update] = (h - n) * slope_kept
    g[:, 3] = (1 - kept) * slope_n
    g[:, 2] = g[:, 3] * r if cell.reset_after else g[:, 3]
    g[:, reset] = g[:, 3] * hfc * slope_r if cell.reset_after else 0
    gates, new = weight_hh.split(2 * h.shape[1])
    (carry,) = sweep.final_grads
    for first, width in sweep.steps(backward=True):
        now = slice(first, first + width)
        dh = carry[:width].add_(sweep.dy[now])
        g[now].mul_(dh.unsqueeze(1))
        through_new = linear(g[now, 2], new.T)
        if not cell.reset_after:
            g[now, reset] = through_new * h[now] * slope_r[now]
            through_new.mul_(r[now])
        if sweep.through_time:
            dh.mul_(kept[now]).add_(through_new).addmm_(g[now, :2].flatten(1), gates)
        else:
            dh.zero_()
    if cell.reset_after:
        return {"x": sweep.x.unsqueeze(1), "h": h.unsqueeze(1), "g": g}
    return {"x": sweep.x.unsqueeze(1), "h": torch.stack([h, r * h], 1), "g": g[:, :3]}


def _from_reserve(cell: Cell, rows: Rows) -> CutRows:
    first, second, wh, fourth = rows["g"].chunk(4, 2)
    if cell.reset_after:
        return {**rows, "g": (first, second, fourth, wh)}
    return {**rows, "g": (first, second, wh), "h": (rows["h"], fourth)}


def _kind(cell: Cell) -> Kind:
    """Return the kind of this GRU. With the reset gate before the product, Rh acts on ``r·h₋``."""
    gates = "irh" if cell.update_first else "rih"
    w, r = (tuple(side + gate for gate in gates) for side in "WR")
    g_wh, a_rh = (3, 0) if cell.reset_after else (2, 1)
    matrices = (
        Matrix("weight_ih", "bias_ih", w, ("x", (0, 0, 0)), ("g", (0, 1, g_wh))),
        Matrix("weight_hh", "bias_hh", r, ("h", (0, 0, a_rh)), ("g", (0, 1, 2))),
    )
    return Kind(matrices, partial(_rows, cell), partial(_from_reserve, cell))


class GRUVariantCapture(VariantCapture):
    """A :class:`kfac_gru.nn.GRU` that torch cannot run itself."""

    modules = (GRU,)

    def declare(self, module: GRU, name: str, free: set[Tensor]) -> None:
        cell = module.config._cell()
        self.kind = unrolled.adapted(_kind(cell), cell, module.config)
        self.declare_variant(module, name, free)
