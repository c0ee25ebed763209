"""Take the default rule's step in plain torch: gather a part's tensors, and write them back."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from .parts import ENTRY_STATE, ROW_STATE, Input, Part
from .rule import Step
from .stages import Given, Memory, adam_step, block_step


def step(part: Part, step: Step) -> None:
    """Step one part, unless it has no gradient."""
    inputs = part.inputs(step)
    grad, group = inputs[0]
    if part.is_sparse and grad is not None:
        _step_rows(part, grad, group, step)
    elif any(own.grad is not None for own in inputs):
        _step_whole(part, inputs, step)


def _step_rows(part: Part, grad: Tensor, group: dict[str, Any], step: Step) -> None:
    """Step a copy of the rows that a sparse gradient names, and write them back."""
    rows, saved = grad.indices()[0], part.saved[0]
    if not len(rows):
        return
    dims = dict.fromkeys((*ENTRY_STATE, "square"), 0) | dict.fromkeys(ROW_STATE, 1)
    copies = {n: saved[n].index_select(dims[n], rows) for n in saved.keys() & dims.keys()}
    few = replace(part, parameters=[part.weight[rows]], saved=[saved | copies])
    _step_whole(few, [Input(grad.values(), group)], step)
    part.weight[rows] = few.weight
    for name, copy in copies.items():
        saved[name].index_copy_(dims[name], rows, copy)


def _step_whole(part: Part, inputs: list[Input], step: Step) -> None:
    like, live, (gates, rows, columns) = part.like, step.checked.live, part.shape
    parameters = part.views()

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

    w, g = join(parameters), join([own.grad for own in inputs])
    g = g.where(live > 0, 0) if isinstance(live, Tensor) else g
    names = ENTRY_STATE if part.block is not None else ("momentum", "square")
    joined = {name: join([saved[name] for saved in part.saved]) for name in names}
    state, group = part.saved[0] | joined, inputs[0].group
    if (block := part.block) is None:
        change, decay = adam_step(w, g, state, group["momentum"]), torch.zeros_like(w)
    else:
        sizes = part.sizes()
        given = Given(
            sizes["scales"],
            sizes["gain"],
            decay=sizes["decay"] * part.shrinkage,
            whiten=lambda m: block.precondition(
                m, step.recipe.precondition_bias, not block.goes_by_rows
            ),
            row_power=part.row_power,
            rate=number(group["lr"]),
            beta=group["momentum"],
            aging=part.aging,
        )
        change, decay = block_step(w, g, Memory(**state), given)
        decay[..., columns:] = 0  # A bias does not decay.

    spans = slice(columns), slice(columns, None)
    for parameter, saved, (grad, group), span in zip(
        parameters, part.saved, inputs, spans, strict=False
    ):
        if grad is not None:
            rate = number(group["lr"])
            kept = (1 - rate * group["weight_decay"] * live) / (1 + decay[..., span])
            moved = kept * w[..., span] - rate * part.rate_factor * change[..., span]
            parameter.copy_(moved.reshape(parameter.shape))
            for name, values in joined.items():
                saved[name].copy_(values[..., span].reshape(parameter.shape))
