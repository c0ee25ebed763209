"""The ``"whitened"`` update, frozen for the checkpoints of format 3.

Checkpoints of format 3 resume with these constants, so they cannot change.
"""

import math

from torch import Tensor

from .._curvature.block import Block
from .._settings import Needs
from . import tempered
from .paced import Paced
from .paced import directions as directions
from .paced import shapes as shapes
from .reach import input_squares, inputs


class WhitenedNeeds(Needs):
    relative = frugal = True
    wild_row = 20.0

    def serves(self, weight: str) -> bool:
        return weight == "pruned"


NEEDS: Needs = WhitenedNeeds()
CAPTURABLE, DEFAULTS, IGNORED = tempered.CAPTURABLE, tempered.DEFAULTS, tempered.IGNORED
_CONSTANTS = tempered.CONSTANTS._replace(first_pace=0.1, decay_fades=False)


def _reach(block: Block, is_head: bool) -> float:
    reach = 10.0 if is_head else 6.0 if block.kind == "embedding" else 3.5
    return reach * math.cbrt(min(1, block.gradients.factor.shape[1] / 128))


def _gain(block: Block, is_head: bool, _: int) -> Tensor:
    return _reach(block, is_head) / input_squares(block).clamp_min(1e-3).sqrt()


def _first_gain(block: Block, is_head: bool) -> float:
    return _reach(block, is_head) / math.sqrt(inputs(block))


_RULE = Paced(_CONSTANTS, _gain, _first_gain, vector_gain=1.0, bias_rate=0.3)
set_gains, step = _RULE.set_gains, _RULE.step
