"""The ``"whitened"`` update: whitened momentum, sized by its effect on each layer's output.

``docs/recipes.md`` gives the rule, and ``kernels/_step.py`` its arithmetic. Checkpoints resume with
these constants, so they cannot change in place.
"""

import math

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal, real_type
from .._guard import Gradients
from .._settings import Needs
from ..kernels._step import TREND, Constants, Slot, Unit
from . import stepper
from .rule import Shapes, State, Step, at_gradient_norm
from .stacks import goes_by_rows

NEEDS = Needs(relative=True, frugal=True, wild_row=20.0, masked=True)
CAPTURABLE = True
DEFAULTS = {"momentum": 0.8, "gradient_damping": 0.1}
IGNORED: tuple[str, ...] = ("kl_clip", "pi_damping")

# A step moves a layer's outputs by about this many times the rate. What a hidden layer changes is
# amplified by the layers and time steps after it.
_REACH = 3.5
_TABLE_REACH = 6.0
_OUTPUT_REACH = 10.0
_NARROW = 128  # Fewer outputs than this average less noise away, and take smaller steps.
_BIAS_RATE = 0.3  # A bias is one more input of size 1, which is far more than the others.
_ADAM_REACH = 3.0  # The same as _REACH, for a matrix whose inputs are not seen.
_CONSTANTS = Constants(
    base_rate=0.01,  # A user's lower rate is annealed and limited less, so as not to trail Adam.
    memory=1000,  # As with Adam's second beta, steps shrink with the gradient for this long...
    fade=4,  # ...once it is this many times smaller than it used to be.
    spike=2,  # A gradient is clipped at this many times its running norm.
    least_anneal=0.1,
    scheduled_age=3,  # Below half size, steps anneal only while no scheduler moves the rate.
    anneal_steps=math.inf,  # The recipe's.
    decay=0.15,  # Without it, weights grow as a random walk, and gates saturate.
    first_pace=0.1,  # A model may be trained already: start small, until gradients agree.
    warm_steps=1000,  # Even if they never do, the pace is full after this many steps.
    steady=0.8,  # Beyond a full pace, the squared cosine must exceed this.
    most_pace=20,
    row_damping=0.01,  # Added to each row's running square, as a part of the usual one.
    longest_gap=100,  # A row that has had no gradient catches up on this many steps of decay.
)


def gain(block: Block) -> Tensor | None:
    """Return each gate's RMS step at a rate of one: inputs of length ``√tr A`` multiply it."""
    if (a := block.inputs.factor.average) is None:
        return None
    lengths = diagonal(a).sum(1)[list(block.inputs.index)].clamp_min(1e-3).sqrt()
    return (_reach(block) / lengths).view(-1, 1, 1)


def _reach(block: Block) -> float:
    outputs = block.gradients.factor.shape[1]
    reach = _OUTPUT_REACH if block.last else _TABLE_REACH if block.kind == "embedding" else _REACH
    return reach * math.cbrt(min(1, outputs / _NARROW))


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


def step(step: Step, state: State) -> None:
    constants = _CONSTANTS._replace(anneal_steps=step.recipe.anneal_steps or math.inf)
    stepper.take(step, state, constants, _unit)


def _unit(step: Step, state: State, weight: Tensor, block: Block | None) -> Unit:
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
        first = _ADAM_REACH / math.sqrt(weight[0].numel()) if weight.dim() > 1 else 1.0
    else:
        scale = recipe.recurrent_rate if block.kind == "recurrent" else 1.0
        slots = [slot(weight, scale)]
        if block.bias is not None:
            slots.append(slot(block.bias, scale * _BIAS_RATE))
        first = _reach(block) / math.sqrt(1 if block.kind == "embedding" else block.shape[2])
    trend = state[weight]["trend"]
    is_table = block is not None and block.kind == "embedding"
    return Unit(
        slots,
        trend,
        gain=torch.full_like(trend[:, 0], first),
        votes=block is not None and not is_table,  # Few of a table's rows meet twice in a row.
        shrinkage=recipe.shrinkage,
        row_square=state[weight]["row_square"] if block and goes_by_rows(block) else None,
        row_power=recipe.input_power if is_table else recipe.gradient_power,
    )
