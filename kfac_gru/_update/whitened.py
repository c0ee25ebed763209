"""The ``"whitened"`` update, frozen for the checkpoints of format 3.

``docs/older-rules.md`` says how it differs from ``"tempered"``.
"""

import math

from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal
from .._settings import Needs
from . import stepper, tempered, units
from .rule import State, Step
from .units import directions as directions
from .units import shapes as shapes

NEEDS = Needs(relative=True, frugal=True, wild_row=20.0, masked=True)
CAPTURABLE, DEFAULTS, IGNORED = tempered.CAPTURABLE, tempered.DEFAULTS, tempered.IGNORED
_CONSTANTS = tempered.CONSTANTS._replace(first_pace=0.1, decay_fades=False)


def gain(block: Block, _: int = 0) -> Tensor | None:
    if (a := block.inputs.factor.average) is None:
        return None
    lengths = diagonal(a).sum(1)[list(block.inputs.index)].clamp_min(1e-3).sqrt()
    return (_reach(block) / lengths).view(-1, 1, 1)


def _reach(block: Block) -> float:
    reach = 10.0 if block.last else 6.0 if block.kind == "embedding" else 3.5
    return reach * math.cbrt(min(1, block.gradients.factor.shape[1] / 128))


def _first_gain(parameter: Tensor, block: Block | None) -> float:
    if block is not None:
        return _reach(block) / math.sqrt(1 if block.kind == "embedding" else block.shape[2])
    return 3 / math.sqrt(parameter[0].numel()) if parameter.dim() > 1 else 1.0


def step(step: Step, state: State) -> None:
    stepper.take(step, state, units.Sizes(_CONSTANTS, _first_gain, bias_rate=0.3))
