"""What ``"whitened"``, ``"tempered"`` and ``"balanced"`` share: their state, and a step on it."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from .._curvature.block import Block, overwritten
from .._curvature.site import Site
from .._guard import Gradients, real_type
from .._update.rule import Shapes, State, Step, at_gradient_norm, owners
from . import paced_arithmetic as arithmetic
from .paced_arithmetic import TREND, Constants, Slot, Unit


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    own: Shapes = {"momentum": parameter.shape}
    if block is None:
        return own | {"square": parameter.shape, "trend": (1, len(TREND))}
    if parameter is block.weight:
        own |= {"trend": (len(block.names), len(TREND)), "visited": (len(parameter),)}
        own |= {"row_square": (len(parameter),)} if block.goes_by_rows else {}
    return own


def directions(step: Step) -> Gradients:
    """Precondition each gate's gradient at its former norm, and keep its zeros."""
    return {p: part * (step.checked.grads[p] != 0) for p, part in at_gradient_norm(step).items()}


def _head(blocks: Iterable[Block]) -> Block | None:
    """Return the dense block that the model registered last: it is taken for the output layer."""
    return next((block for block in reversed(list(blocks)) if block.kind == "dense"), None)


@dataclass(frozen=True)
class Paced:
    """What sets one such rule apart.

    Attributes:
        gain: from a block with factors, whether it is the head, and its rows in a step.
        first_gain: from a block with no factors yet, and whether it is the head.
        vector_gain: of a vector with no block.
        bias_rate: multiplies the step of a block's bias.
    """

    constants: Constants
    gain: Callable[[Block, bool, int], Tensor]
    first_gain: Callable[[Block, bool], float]
    vector_gain: float
    bias_rate: float

    def set_gains(self, trained: list[Site], every_site: list[Site]) -> None:
        head = _head(block for site in every_site for block in site.blocks)
        predictions = [site.load for site in trained if site.load and site.blocks[0] is head]
        for site in trained:
            for block in (b for b in site.blocks if b.inputs.factor.average is not None):
                gain = self.gain(block, block is head, min([site.load, *predictions]))
                block.gain = overwritten(block.gain, gain)

    def step(self, step: Step, state: State) -> None:
        grads, head = step.checked.raw, _head(step.every_block)
        constants = self.constants._replace(anneal_steps=step.recipe.anneal_steps or math.inf)
        parameters = [p for p in step.groups if (p.requires_grad or p in grads) and p.numel()]
        held_by = owners(step.every_block, set(parameters))
        # A sparse gradient is known only once it has come.
        sparse = step.workspace.setdefault("sparse", set())
        sparse.update(p for p, grad in grads.items() if grad.is_sparse)
        whole: dict[Unit, Block | None] = {}
        tables: dict[Unit, Block | None] = {}
        for parameter in parameters:
            block = held_by.get(parameter)
            if block is None or parameter is block.weight:
                unit = self._unit(step, state, parameter, block, block is head)
                is_table = not unit.votes and len(unit.slots) == 1 and parameter.dim() == 2
                if any(slot.grad is not None for slot in unit.slots):
                    (tables if is_table and parameter in sparse else whole)[unit] = block
        poll = _take_whole(step, whole, constants) if whole else None
        for unit, block in tables.items():
            _take_rows(step, unit, block, constants, poll)

    def _unit(
        self, step: Step, state: State, weight: Tensor, block: Block | None, is_head: bool
    ) -> Unit:
        """Return the unit of a block, or of a parameter that has none, on its saved tensors."""
        recipe = step.recipe

        def slot(parameter: Tensor, scale: float) -> Slot:
            # A bias that is in no group still needs a place, though it never moves.
            saved = state[parameter] if parameter in step.groups else {}
            for name, shape in shapes(parameter, block).items():
                value = saved.get(name)
                if value is None or value.shape != shape:
                    value = parameter.new_zeros(shape)
                saved[name] = value.to(parameter.device, real_type(parameter.dtype)).contiguous()
            square = saved["square"] if block is None else None
            visited = saved["visited"] if block is not None and parameter is weight else None
            rows = len(parameter) if block is not None or parameter.dim() > 1 else 1
            own = Slot(parameter, saved["momentum"], square, visited, rows, scale)
            own.grad, own.momentum = step.gradient(parameter), step.groups[weight]["momentum"]
            if own.grad is not None:
                group = step.groups[parameter]
                own.rate, own.weight_decay = group["lr"], group["weight_decay"]
            return own

        if block is None:
            slots = [slot(weight, recipe.fallback_rate)]
            first = 3 / math.sqrt(weight[0].numel()) if weight.dim() > 1 else self.vector_gain
        else:
            scale = recipe.recurrent_rate if block.kind == "recurrent" else 1.0
            slots, first = [slot(weight, scale)], self.first_gain(block, is_head)
            if block.bias is not None:
                slots.append(slot(block.bias, scale * self.bias_rate))
        trend = state[weight]["trend"]
        gain = None if block is None else block.gain
        is_table = block is not None and block.kind == "embedding"
        return Unit(
            slots,
            trend,
            gain=torch.full_like(trend[:, 0], first) if gain is None else gain.flatten().to(trend),
            votes=block is not None and not is_table,  # Few of a table's rows meet twice in a row.
            shrinkage=recipe.shrinkage,
            row_square=state[weight]["row_square"] if block and block.goes_by_rows else None,
            row_power=recipe.input_power if is_table else recipe.gradient_power,
        )


def _take_whole(step: Step, units: dict[Unit, Block | None], constants: Constants) -> Tensor:
    """Step ``units`` on dense gradients, and return their poll."""
    for slot in (slot for unit in units for slot in unit.slots):
        if slot.grad is not None:
            slot.grad = slot.grad.to_dense().to(slot.mean)
    blocks = {unit: block for unit, block in units.items() if block is not None}

    def whiten(plain: dict[Unit, Tensor]) -> dict[Unit, Tensor]:
        results = step.precondition({blocks[u]: m for u, m in plain.items()}, diagonal_left=False)
        return {unit: results[blocks[unit]] for unit in plain}

    return arithmetic.step(list(units), constants, step.checked.live, whiten)


def _take_rows(
    step: Step, unit: Unit, block: Block | None, constants: Constants, poll: Tensor | None
) -> None:
    """Step a copy of the rows that a sparse gradient names, and write them back."""
    (slot,), live = unit.slots, step.checked.live
    assert slot.grad is not None
    grad = slot.grad if slot.grad.is_sparse and slot.grad.sparse_dim() == 1 else None
    grad = slot.grad.to_dense().to_sparse(1) if grad is None else grad
    rows = grad.indices()[0]
    if slot.weight_decay:
        slot.weight.mul_(1 - slot.rate * slot.weight_decay * live)
    if not len(rows):
        return
    names = [n for n in ("weight", "mean", "square", "visited") if getattr(slot, n) is not None]
    copies = {name: getattr(slot, name)[rows] for name in names}
    part = replace(slot, grad=grad.values(), rows=len(rows), weight_decay=0.0, **copies)
    few = replace(unit, slots=[part])
    if unit.row_square is not None:
        few.row_square = unit.row_square[rows]

    def whiten(plain: dict[Unit, Tensor]) -> dict[Unit, Tensor]:
        return {} if block is None else {few: block.sides[1].multiply(plain[few], left=False)}

    arithmetic.step([few], constants, live, whiten, poll)
    if unit.row_square is not None and few.row_square is not None:
        unit.row_square[rows] = few.row_square
    for name, copy in copies.items():
        getattr(slot, name)[rows] = copy
