"""Rows for the cells with layer normalization or dropout, from autograd through their twin."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from .._capture.forms import Matrix
from .._capture.recurrent import Kind, Rows
from .._capture.sweep import Sweep
from .._curvature.site import CutRows
from ..kernels import _cell
from ..kernels._cell import Cell


def rows(cell: Cell, matrices: Sequence[Matrix], sweep: Sweep) -> Rows:
    """Run the sweep again, and note the input and the output's gradient of each product."""
    calls: dict[tuple[int, int], list[tuple[Tensor, Tensor]]] = {}

    def product(a: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        out = linear(a, weight, bias).requires_grad_()
        calls.setdefault((weight.data_ptr(), len(weight)), []).append((a.detach(), out))
        return out

    with torch.enable_grad():
        initial = [state.detach().unsqueeze(0) for state in sweep.initial]
        own = sweep.x.detach(), sweep.batch_sizes, initial, sweep.weights, sweep.reverse
        results = _cell.sweep(cell, *own, product=product, through_time=sweep.through_time)
        given = [sweep.dy, *(grad.unsqueeze(0) for grad in sweep.final_grads)]
        outs = [out for own in calls.values() for _, out in own]
        grads = iter(torch.autograd.grad(results, outs, given, materialize_grads=True))

    gates = []  # Those of the input's matrix come first.
    for own_calls in calls.values():
        pairs = [(a, next(grads)) for a, _ in own_calls][:: -1 if sweep.reverse else 1]
        a, g = map(torch.cat, zip(*pairs, strict=True))
        gates += [(a, part) for part in g.split(len(sweep.weights.weight_hh) // cell.gates, 1)]
    found: dict[str, dict[int, Tensor]] = {}
    for matrix, own_gates in zip(
        matrices, (gates[: cell.gates], gates[-cell.gates :]), strict=True
    ):
        for gate, pair in enumerate(own_gates):
            for (key, places), values in zip((matrix.a, matrix.g), pair, strict=True):
                found.setdefault(key, {})[places[gate]] = values
    return {key: torch.stack([own[i] for i in sorted(own)], 1) for key, own in found.items()}


def adapted(plain: Kind, cell: Cell, config: Any) -> Kind:
    """Return the kind of a cell that may have dropout, or normalize its products."""
    if not config.layer_norm:
        return (
            plain._replace(rows=partial(rows, cell, plain.matrices))
            if config.recurrent_dropout
            else plain
        )
    # The biases come after the norm, and each product has gradients of its own.
    places = tuple(range(cell.gates))
    matrices = tuple(
        matrix._replace(bias=None, g=(key, places))
        for matrix, key in zip(plain.matrices, ("g", "g_hh"), strict=True)
    )
    return Kind(matrices, partial(rows, cell, matrices), partial(_from_reserve, cell))


def _from_reserve(cell: Cell, parts: Rows) -> CutRows:
    recurrent = parts["g_hh"][:, 0].unflatten(1, (cell.gates, -1))
    inputs = parts["g"][:, 0].unflatten(1, (4, -1))[:, : cell.gates]
    return {**parts, "g": inputs, "g_hh": recurrent}
