"""The ``"tempered"`` update: whitened momentum, sized by its effect on each layer's output.

``docs/recipes.md`` gives the rule, and ``kernels/_step.py`` its arithmetic. Checkpoints resume with
these constants, so they cannot change in place.
"""

import math

from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal
from .._settings import Needs
from ..kernels._step import Constants
from . import stepper, units
from .rule import State, Step
from .units import directions as directions
from .units import shapes as shapes

NEEDS = Needs(
    relative=True,
    frugal=True,
    wild_row=20.0,
    masked=True,
    attention=True,
    knee=3.0,
    one_sided=True,
    distinct=True,
)
CAPTURABLE = True
DEFAULTS = {"momentum": 0.8, "gradient_damping": 0.1}
IGNORED: tuple[str, ...] = ("kl_clip", "pi_damping")

# A step moves a layer's outputs by about this many times the rate. What a hidden layer changes is
# amplified by the layers and time steps after it.
_REACH, _TABLE_REACH, _OUTPUT_REACH = 6.4, 7.0, 20.0
_ENOUGH_ROWS = 2048  # The gradient of fewer rows is noisier, and gets smaller steps.
# Added to the inputs' mean square. Without it, a model that shrinks a layer's inputs to escape the
# noise of its steps would only get larger steps.
_LEAST_SQUARE = 0.1
CONSTANTS = Constants(
    base_rate=0.01,  # A user's lower rate is annealed and limited less, so as not to trail Adam.
    memory=1000,  # As with Adam's second beta, steps shrink with the gradient for this long...
    fade=4,  # ...once it is this many times smaller than it used to be.
    spike=2,  # A gradient is clipped at this many times its running norm.
    least_anneal=0.1,
    scheduled_age=3,  # Below half size, steps anneal only while no scheduler moves the rate.
    anneal_steps=math.inf,  # The recipe's.
    decay=0.15,  # Without it, weights grow as a random walk, and gates saturate.
    first_pace=0.25,  # A model may be trained already: start small, until gradients agree.
    warm_steps=1000,  # Even if they never do, the pace is full within this many steps.
    steady=0.8,  # Beyond a full pace, the squared cosine must exceed this.
    most_pace=20,
    row_damping=0.01,  # Added to each row's running square, as a part of the usual one.
    longest_gap=100,  # A row that has had no gradient catches up on this many steps of decay.
    decay_fades=True,  # With no step to balance it, the decay would wear a trained model down.
)


def gain(block: Block, rows: int) -> Tensor | None:
    """Return each gate's RMS step at a rate of one: inputs of length ``√tr A`` multiply it."""
    if (a := block.inputs.factor.average) is None:
        return None
    squares = diagonal(a).sum(1)[list(block.inputs.index)] + _LEAST_SQUARE * _inputs(block)
    return (_reach(block) * math.cbrt(min(1, rows / _ENOUGH_ROWS)) * squares.rsqrt()).view(-1, 1, 1)


def _reach(block: Block) -> float:
    return _OUTPUT_REACH if block.last else _TABLE_REACH if block.kind == "embedding" else _REACH


def _inputs(block: Block) -> int:
    """Count the inputs that act at once."""
    return 1 if block.kind == "embedding" else block.shape[2]


def _first_gain(parameter: Tensor, block: Block | None) -> float:
    """Return the gain where no inputs have been seen: they are taken to be of size one."""
    if block is not None:
        return _reach(block) / 2 / math.sqrt(_inputs(block))
    return 3 / math.sqrt(parameter[0].numel()) if parameter.dim() > 1 else 0.4


def step(step: Step, state: State) -> None:
    stepper.take(step, state, units.Sizes(CONSTANTS, _first_gain, bias_rate=1.0))
