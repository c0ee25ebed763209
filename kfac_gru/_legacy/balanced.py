"""The ``"balanced"`` update: whitened momentum, sized by its effect on each layer's output.

Checkpoints of format 5 resume with these constants, so they cannot change.
"""

import math

from .._curvature.block import Block
from .._settings import Needs, Ramp, Schedule
from .paced import directions as directions
from .paced import shapes as shapes
from .paced_arithmetic import Constants
from .reach import by_reach


class BalancedNeeds(Needs):
    relative = frugal = True
    wild_row, knee = 20.0, 1.5

    def serves(self, weight: str) -> bool:
        return True

    def spares_left_root(self, rows: int, width: int) -> bool:
        return rows < width

    def load(self, rows: float, repeated: float) -> float:
        return rows - repeated


NEEDS: Needs = BalancedNeeds()
CAPTURABLE = True
FAULTS = (
    "predicts rare labels far too seldom, stalls on an input that is much larger than the others, "
    "misses the optimum when weights are clamped, and runs without the native step"
)
DEFAULTS: dict[str, Schedule] = {
    "momentum": 0.85,
    "anneal_steps": 150,
    "input_damping": 0.03,
    "gradient_damping": 0.1,
    "factor_decay": 0.75,
    # A prime, so that a loop which takes turns between tasks is sampled in each of them.
    "factor_interval": Ramp(1, 29, 200),
    "inverse_interval": Ramp(1, 87, 287),  # Unless stretched, roots then meet new statistics.
}
IGNORED: tuple[str, ...] = ("kl_clip", "pi_damping")

CONSTANTS = Constants(
    base_rate=0.01,  # A user's lower rate is annealed and limited less, so as not to trail Adam.
    memory=1000,  # As with Adam's second beta, steps shrink with the gradient for this long...
    fade=4,  # ...once it is this many times smaller than it used to be.
    spike=2,  # A gradient is clipped at this many times its running norm.
    least_anneal=0.1,
    scheduled_age=3,  # Below half size, steps anneal only while no scheduler moves the rate.
    anneal_steps=math.inf,  # The recipe's.
    decay=0.25,  # Without it, weights grow as a random walk, and gates saturate.
    first_pace=0.25,  # A model may be trained already: start small, until gradients agree.
    warm_steps=1000,  # Even if they never do, the pace is full within this many steps.
    steady=0.8,  # Beyond a full pace, the squared cosine must exceed this.
    most_pace=20,  # Also the most that the calm lengthens the momentum's memory.
    bounce=0.2,  # Noise gives gradient and momentum a cosine near -0.1, and overshooting -0.7.
    calming=0.05,  # The calm averages that cosine over about 20 steps.
    row_damping=0.01,  # Added to each row's running square, as a part of the usual one.
    longest_gap=100,  # A row that has had no gradient catches up on this many steps of decay.
    decay_fades=True,  # With no step to balance it, the decay would wear a trained model down.
    decay_tapers=True,  # A random walk grows by the square of its step, so the decay follows that.
)


def _reach(block: Block, is_head: bool) -> float:
    """Later layers amplify what a hidden one changes. The three values are fitted."""
    return 14.0 if is_head else 7.0 if block.feedback or block.kind == "embedding" else 4.5


_RULE = by_reach(CONSTANTS, _reach)
set_gains, step = _RULE.set_gains, _RULE.step
