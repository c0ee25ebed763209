"""Divide the trained parameters into parts that are stepped as one, and find their state."""

import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _constants, _torch
from .._curvature.block import Block, as_real
from . import adam, rounding
from .rule import Shapes, State, Step, owners, saved_tensors

ENTRY_STATE = ("momentum", "previous", "average")
SPAN_STATE = ("lead", "row_visits")
ROW_STATE = (*SPAN_STATE, "row_square", "row_steps", "row_age")
GATE_STATE = (
    *("steps", "gradient_square", "momentum_square", "direction_square"),
    *("entries", "warmup", "inertia"),
)
_SPAN = 256  # The most entries in a span of a parameter that has no block.
_NO_GROUP = {"lr": 0.0, "momentum": 0.0, "weight_decay": 0.0}


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    """Name the tensors in ``state[parameter]``."""
    if block is None:
        parameter = as_real(parameter)
        spans = dict.fromkeys(SPAN_STATE, (1, -(-parameter.numel() // _SPAN), 1))
        own = adam.shapes(parameter) | {"gradient_square": (1, 1, 1), "average": parameter.shape}
        return own | spans
    gates, rows, _ = block.shape
    own = dict.fromkeys(ENTRY_STATE, parameter.shape) | {"lead": (gates, rows, 1)}
    if parameter is block.weight:
        own |= dict.fromkeys(ENTRY_STATE, block.arrangement.view(parameter).shape)
        own |= {"anchor": parameter.shape} if block.kind == "embedding" else {}
        own |= dict.fromkeys(GATE_STATE, (gates, 1, 1))
        own |= dict.fromkeys(ROW_STATE, (gates, rows, 1))
    return own


class Input(NamedTuple):
    """What a step brings for one parameter."""

    grad: Tensor | None
    group: dict[str, Any]


@dataclass(eq=False)
class Part:
    """A block's weight and bias, or a parameter that has no block.

    Attributes:
        saved: the state of each of ``parameters``.
        rate_factor: multiplies its steps.
        shrinkage: multiplies its decay.
        row_power: that of the left root.
        aging: what a step adds to a row's age.
        is_sparse: whether its gradients name their rows.
        copies: by their places in ``parameters``, the float32 copies of those with 16 bits.
    """

    block: Block | None
    parameters: list[Tensor]
    saved: list[dict[str, Tensor]]
    rate_factor: float
    shrinkage: float = 0.0
    row_power: float = 0.0
    aging: float = 0.0
    is_sparse: bool = False
    copies: dict[int, Tensor] = field(default_factory=dict)

    @property
    def weight(self) -> Tensor:
        return self.parameters[0]

    @property
    def like(self) -> Tensor:
        """A tensor of the type and device in which it is stepped."""
        return self.saved[0]["steps"]

    @property
    def shape(self) -> tuple[int, int, int]:
        """The gates, the rows of each, and the columns without the bias."""
        if self.block is not None and not self.is_sparse:
            return self.block.arrangement.shape
        if self.is_sparse:
            return 1, len(self.weight), self.weight.shape[1]
        return 1, 1, as_real(self.weight).numel()

    @property
    def is_turned(self) -> bool:
        """Whether the weight's entries lie in another order than its block's."""
        return self.block is not None and not self.block.arrangement.is_plain

    @property
    def is_staged(self) -> bool:
        """Whether the kernels must step a copy of the weight: they take real entries, in order."""
        return (self.is_turned or self.weight.is_complex()) and 0 not in self.copies

    def views(self) -> list[Tensor]:
        """Return ``parameters``, with the weight's entries in its block's order."""
        if self.block is None:
            return [as_real(self.weight)]
        return [self.block.arrangement.view(self.weight), *self.parameters[1:]]

    def stepped(self) -> list[Tensor]:
        """Return :meth:`views`, or their copies. Those are valid after :meth:`widen`."""
        return [self.copies.get(place, view) for place, view in enumerate(self.views())]

    def widen(self, step: Step, scope: ExitStack) -> None:
        """Bring the copies up to date, and round them into the weights when ``scope`` ends."""
        for place, copy in self.copies.items():
            if (grad := step.checked.raw.get(parameter := self.parameters[place])) is not None:
                by_rows = grad.is_sparse and self.is_sparse and grad.sparse_dim() == 1
                by_rows = by_rows and not step.groups[parameter]["weight_decay"]
                view, previous = self.views()[place], self.saved[place].get("previous")
                rows = grad.indices()[0] if by_rows else ...
                scope.enter_context(rounding.widened(view, copy, previous, rows))

    def sizes(self) -> dict[str, Tensor]:
        """Return the block's scales, gain and decay, or neutral ones before its first gradient."""
        block, like = self.block, self.like
        assert block is not None
        if block.scales is None or block.gain is None or block.decay is None:
            scales = like.new_ones(len(like), 1, block.shape[2])
            gain, decay = torch.ones_like(like), torch.zeros_like(like)
        else:
            scales, gain, decay = (own.to(like) for own in (block.scales, block.gain, block.decay))
            block.scales, block.gain, block.decay = scales, gain, decay
        return {"scales": scales, "gain": gain, "decay": decay}

    def inputs(self, step: Step) -> list[Input]:
        """Return each parameter's gradient and group.

        A sparse part's gradient names whole rows. Its weight decay reaches the other rows too, so a
        block then takes a dense gradient, and any other is decayed here.
        """
        found = [
            Input(step.checked.raw.get(p), step.groups.get(p, _NO_GROUP)) for p in self.parameters
        ]
        grad, group = found[0]
        if grad is not None and self.block is not None and self.is_turned:
            return [Input(self.block.arrangement.view(grad.to_dense()), group), *found[1:]]
        if grad is None or not self.is_sparse:
            return found
        if group["weight_decay"]:
            if self.block is not None:
                return [Input(grad.to_dense(), group)]
            self.stepped()[0].mul_(1 - group["lr"] * group["weight_decay"] * step.checked.live)
        grad = grad if grad.is_sparse and grad.sparse_dim() == 1 else grad.to_dense().to_sparse(1)
        return [Input(grad, group | {"weight_decay": 0.0})]


def divide(step: Step, state: State, parameters: list[Tensor], sparse: set[Tensor]) -> list[Part]:
    """Return the parts of ``parameters``, of which some have ``sparse`` gradients."""
    recipe, held_by, parts = step.recipe, owners(step.every_block, set(parameters)), []
    aging = 1 / (recipe.anneal_steps or math.inf)
    for weight in parameters:
        block = held_by.get(weight)
        if block is None:
            saved = [saved_tensors(state[weight], weight, shapes(weight, None))]
            part = Part(None, [weight], saved, recipe.fallback_rate)
        elif weight is block.weight:
            own = [p for p in (weight, block.bias) if p is not None]
            # A bias that is in no group still needs a place, though it never moves.
            entries = ((p, state[p] if p in step.groups else {}) for p in own)
            saved = [saved_tensors(entry, p, shapes(p, block)) for p, entry in entries]
            if block.kind == "embedding":
                _set_anchor(saved[0], weight)
            factor = recipe.recurrent_rate if block.kind == "recurrent" else 1.0
            power = recipe.input_power if block.kind == "embedding" else recipe.gradient_power
            shrinkage = 0.0 if _torch.is_exempt(weight) else recipe.shrinkage
            part = Part(block, own, saved, factor, shrinkage, power, aging)
        else:
            continue
        is_table = weight.dim() == 2 and (block is None or block.kind == "embedding")
        part.is_sparse = is_table and weight in sparse
        for place, (p, view) in enumerate(zip(part.parameters, part.views(), strict=True)):
            if (copy := rounding.copy_of(view, state[p] if p in step.groups else {})) is not None:
                part.copies[place] = copy
        parts.append(part)
    return parts


def _set_anchor(saved: dict[str, Tensor], table: Tensor) -> None:
    """Before a table's first step, keep its values, and no larger than ``ANCHOR_SIZE``."""
    anchor = saved["anchor"]
    start = table.detach().to(anchor)
    start = start * (_constants.ANCHOR_SIZE / start.square().mean().sqrt()).clamp(max=1)
    anchor.copy_(start.where(saved["steps"].view(()) == 0, anchor))
