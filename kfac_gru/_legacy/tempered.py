"""The ``"tempered"`` update, frozen for the checkpoints of format 4.

Checkpoints of format 4 resume with these constants, so they cannot change.
"""

import math

from .._curvature.block import Block
from .._settings import Needs
from .._update.descent import FIRST_DEFAULTS
from . import balanced
from .paced import directions as directions
from .paced import shapes as shapes
from .reach import by_reach


class TemperedNeeds(balanced.BalancedNeeds):
    knee = 3.0


NEEDS: Needs = TemperedNeeds()
CAPTURABLE, IGNORED = balanced.CAPTURABLE, balanced.IGNORED
DEFAULTS = FIRST_DEFAULTS | {"momentum": 0.8, "gradient_damping": 0.1}
CONSTANTS = balanced.CONSTANTS._replace(bounce=math.inf, decay=0.15, decay_tapers=False)


def _reach(block: Block, is_head: bool) -> float:
    return 20.0 if is_head else 7.0 if block.kind == "embedding" else 6.4


_RULE = by_reach(CONSTANTS, _reach)
set_gains, step = _RULE.set_gains, _RULE.step
