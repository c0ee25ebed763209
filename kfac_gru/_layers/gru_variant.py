"""Any GRU that :class:`kfac_gru.nn.GRUConfig` describes."""

from functools import partial

import torch
from torch.nn.functional import linear

from .._capture.base import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.sweep import Sweep
from ..nn._cells import gru_gates, project
from ..nn._config import GRUConfig
from .gru import ROLES


def _rows(config: GRUConfig, sweep: Sweep) -> Rows:
    weight_ih, weight_hh, bias_ih, bias_hh, _ = sweep.weights
    h = sweep.h_prev
    projected = project(sweep.x, weight_ih, bias_ih, 3)
    *pre, hfc = gru_gates(config, projected, h, weight_hh, bias_hh)
    (r, slope_r), (i, slope_i), (n, slope_n) = (
        activation.with_slope(value)
        for activation, value in zip(config._activations(), pre, strict=True)
    )
    kept, slope_kept = (1 - i, -slope_i) if config.flip_z else (i, slope_i)
    reset, update = config._gate_places()

    # Slots 0 and 1 follow the weights' order, 2 is g_Rh and 3 is g_Wh. Each starts per unit dh.
    g = h.new_empty(len(h), 4, h.shape[1])
    g[:, update] = (h - n) * slope_kept
    g[:, 3] = (1 - kept) * slope_n
    g[:, 2] = g[:, 3] * r if config.reset_after else g[:, 3]
    g[:, reset] = g[:, 3] * hfc * slope_r if config.reset_after else 0
    gates, new = weight_hh.split(2 * h.shape[1])
    (carry,) = sweep.final_grads
    for first, width in sweep.steps(backward=True):
        now = slice(first, first + width)
        dh = carry[:width].add_(sweep.dy[now])
        g[now].mul_(dh.unsqueeze(1))
        through_new = linear(g[now, 2], new.T)
        if not config.reset_after:
            g[now, reset] = through_new * h[now] * slope_r[now]
            through_new.mul_(r[now])
        if sweep.through_time:
            dh.mul_(kept[now]).add_(through_new).addmm_(g[now, :2].flatten(1), gates)
        else:
            dh.zero_()
    if config.reset_after:
        return {"x": sweep.x.unsqueeze(1), "h": h.unsqueeze(1), "g": g}
    return {"x": sweep.x.unsqueeze(1), "h": torch.stack([h, r * h], 1), "g": g[:, :3]}


def kind(config: GRUConfig) -> Kind:
    """Return the kind of this GRU. With the reset gate before the product, Rh acts on ``r·h₋``."""
    gates = "rih" if config.gate_order == "reset_first" else "irh"
    w, r = (tuple(side + gate for gate in gates) for side in "WR")
    g_wh, a_rh = (3, 0) if config.reset_after else (2, 1)
    roles = tuple(ROLES[gate] for gate in gates)
    matrices = (
        Matrix("weight_ih", "bias_ih", w, ("x", (0, 0, 0)), ("g", (0, 1, g_wh)), roles),
        Matrix("weight_hh", "bias_hh", r, ("h", (0, 0, a_rh)), ("g", (0, 1, 2)), roles),
    )
    return Kind(matrices, partial(_rows, config))
