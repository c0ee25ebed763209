"""The state of the rules that ``kernels/_step.py`` runs, and the units that it sees of them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import real_type
from .._guard import Gradients
from ..kernels._step import TREND, Constants, Slot, Unit
from .rule import Shapes, State, Step, at_gradient_norm
from .stacks import goes_by_rows


class Sizes(NamedTuple):
    """What sets one such rule's step apart.

    Attributes:
        first_gain: of a parameter with no block, or of a block that has no factors yet.
        bias_rate: multiplies the step of a block's bias.
    """

    constants: Constants
    first_gain: Callable[[Tensor, Block | None], float]
    bias_rate: float


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    own: Shapes = {"momentum": parameter.shape}
    if block is None:
        return own | {"square": parameter.shape, "trend": (1, len(TREND))}
    if parameter is block.weight:
        own |= {"trend": (len(block.names), len(TREND)), "visited": (len(parameter),)}
        own |= {"row_square": (len(parameter),)} if goes_by_rows(block) else {}
    return own


def directions(step: Step) -> Gradients:
    """Precondition each gate's gradient at its former norm, and keep its zeros."""
    return {p: part * (step.checked.grads[p] != 0) for p, part in at_gradient_norm(step).items()}


def build(step: Step, state: State, sizes: Sizes, weight: Tensor, block: Block | None) -> Unit:
    """Return the unit of a block, or of a parameter that has none, on the tensors in ``state``."""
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
        return Slot(parameter, saved["momentum"], square, visited, rows, scale)

    if block is None:
        slots = [slot(weight, recipe.fallback_rate)]
    else:
        scale = recipe.recurrent_rate if block.kind == "recurrent" else 1.0
        slots = [slot(weight, scale)]
        if block.bias is not None:
            slots.append(slot(block.bias, scale * sizes.bias_rate))
    trend = state[weight]["trend"]
    is_table = block is not None and block.kind == "embedding"
    return Unit(
        slots,
        trend,
        gain=torch.full_like(trend[:, 0], sizes.first_gain(weight, block)),
        votes=block is not None and not is_table,  # Few of a table's rows meet twice in a row.
        shrinkage=recipe.shrinkage,
        row_square=state[weight]["row_square"] if block and goes_by_rows(block) else None,
        row_power=recipe.input_power if is_table else recipe.gradient_power,
    )
