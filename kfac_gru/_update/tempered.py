"""The ``"tempered"`` update, frozen for the checkpoints of format 4.

``docs/older-rules.md`` says how it differs from the default.
"""

import math
from functools import partial

from .._curvature.block import Block
from . import balanced, reach, stepper, units
from .descent import FIRST_DEFAULTS
from .rule import State, Step
from .units import directions as directions
from .units import shapes as shapes

NEEDS = balanced.NEEDS._replace(knee=3.0)
CAPTURABLE, IGNORED = balanced.CAPTURABLE, balanced.IGNORED
DEFAULTS = FIRST_DEFAULTS | {"momentum": 0.8, "gradient_damping": 0.1}
CONSTANTS = balanced.CONSTANTS._replace(bounce=math.inf, decay=0.15, decay_tapers=False)


def _reach(block: Block) -> float:
    return 20.0 if block.last else 7.0 if block.kind == "embedding" else 6.4


gain = partial(reach.gain, _reach)
_SIZES = units.Sizes(CONSTANTS, partial(reach.first_gain, _reach), bias_rate=1.0)


def step(step: Step, state: State) -> None:
    stepper.take(step, state, _SIZES)
