"""Take the default rule's step in plain torch: gather a part's tensors, and write them back."""

from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from . import means
from .parts import ENTRY_STATE, ROW_STATE, Input, Part
from .rule import Step
from .stages import Given, Memory, adam_step, block_step

_BY_ENTRY = (*ENTRY_STATE, "square", "anchor")


def step(part: Part, step: Step) -> None:
    """Step one part, unless it has no gradient."""
    with ExitStack() as scope:
        part.widen(step, scope)
        inputs = part.inputs(step)
        grad, group = inputs[0]
        if part.is_sparse and grad is not None and grad.is_sparse:
            _step_rows(part, grad, group, step)
        elif any(own.grad is not None for own in inputs):
            _step_whole(part, inputs, step)


def _step_rows(part: Part, grad: Tensor, group: dict[str, Any], step: Step) -> None:
    """Step a copy of the rows that a sparse gradient names, and write them back."""
    rows, saved, table = grad.indices()[0], part.saved[0], part.stepped()[0]
    if not len(rows):
        return
    dims = dict.fromkeys(_BY_ENTRY, 0) | dict.fromkeys(ROW_STATE if part.block else (), 1)
    copies = {n: saved[n].index_select(dims[n], rows) for n in saved.keys() & dims.keys()}
    few = replace(part, parameters=[table[rows]], saved=[saved | copies], copies={})
    _step_whole(few, [Input(grad.values(), group)], step)
    table[rows] = few.weight
    for name, copy in copies.items():
        saved[name].index_copy_(dims[name], rows, copy)


def _step_whole(part: Part, inputs: list[Input], step: Step) -> None:
    like, live, (gates, rows, columns) = part.like, step.checked.live, part.shape
    parameters = part.stepped()

    def join(tensors: list[Any]) -> Tensor:
        """Put a weight's and a bias's values side by side. One with no gradient counts as zero."""
        own = (
            like.new_zeros(parameter.shape) if grad is None else tensor.to_dense().to(like)
            for tensor, parameter, (grad, _) in zip(tensors, parameters, inputs, strict=True)
        )
        return torch.cat([tensor.reshape(gates, rows, -1) for tensor in own], 2)

    def number(value: float | Tensor) -> Tensor:
        on_device = isinstance(value, Tensor) and value.device.type != "cpu"
        return torch.zeros_like(like) + (value.to(like) if on_device else float(value))  # type: ignore[union-attr]

    def by_column(values: list[Tensor]) -> Tensor:
        return torch.cat(
            [v.expand(-1, -1, n) for v, n in zip(values, (columns, 1), strict=False)], 2
        )

    w, g = join(parameters), join([own.grad for own in inputs])
    g = g.where(live > 0, 0) if isinstance(live, Tensor) else g
    rates = [number(own.group["lr"]) for own in inputs]
    kept = [1 - r * own.group["weight_decay"] * live for r, own in zip(rates, inputs, strict=True)]
    active, column_rates = g.any(2, keepdim=True), by_column(rates)
    averaged = [
        (parameter, saved, active | (left != 1))
        for parameter, saved, own, left in zip(parameters, part.saved, inputs, kept, strict=True)
        if own.grad is not None and (part.block or not part.is_sparse)
    ]
    for parameter, saved, changed in averaged:
        means.restart(parameter, saved, changed)
    names = [name for name in _BY_ENTRY if name in part.saved[0]]
    joined = {name: join([saved[name] for saved in part.saved]) for name in names}
    state, group = part.saved[0] | joined, inputs[0].group

    def descend(change: Tensor) -> Tensor:
        return by_column(kept) * w - part.rate_factor * column_rates * change

    if (block := part.block) is None:
        moved = adam_step(w, g, state, group["momentum"], descend, part.is_sparse)
    else:
        sizes = part.sizes()
        decay = sizes["decay"] * part.shrinkage
        given = Given(
            sizes["scales"],
            sizes["gain"],
            decay=by_column([decay, 0 * decay][: len(inputs)]),  # A bias does not decay.
            whiten=lambda m: block.precondition(
                m, step.recipe.precondition_bias, not block.goes_by_rows
            ),
            row_power=part.row_power,
            rates=column_rates,
            beta=group["momentum"],
            aging=part.aging,
        )
        moved = block_step(w, g, Memory(**state), given, descend)

    spans = slice(columns), slice(columns, None)
    for parameter, saved, own, span in zip(parameters, part.saved, inputs, spans, strict=False):
        if own.grad is not None:
            parameter.copy_(moved[..., span].reshape(parameter.shape))
            for name, values in joined.items():
                saved[name].copy_(values[..., span].reshape(parameter.shape))
    for parameter, saved, changed in averaged:
        means.note_lead(parameter, saved, changed)
