"""Size a step by its *reach*: how many times the rate it moves a layer's outputs."""

import math
from collections.abc import Callable

from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal
from .paced import Paced
from .paced_arithmetic import Constants

#: From a block, and whether it is the model's head.
Reach = Callable[[Block, bool], float]

_ENOUGH_ROWS = 2048  # The gradient of fewer rows is noisier, and gets smaller steps.
# Added to the inputs' mean square. Without it, a model that shrinks a layer's inputs to escape the
# noise of its steps would only get larger steps.
_LEAST_SQUARE = 0.1


def by_reach(constants: Constants, reach: Reach) -> Paced:
    """Return ``"tempered"`` or ``"balanced"``."""

    def gain(block: Block, is_head: bool, rows: int) -> Tensor:
        squares = input_squares(block) + _LEAST_SQUARE * inputs(block)
        return reach(block, is_head) * math.cbrt(min(1, rows / _ENOUGH_ROWS)) * squares.rsqrt()

    def first_gain(block: Block, is_head: bool) -> float:
        return reach(block, is_head) / 2 / math.sqrt(inputs(block))

    return Paced(constants, gain, first_gain, vector_gain=0.4, bias_rate=1.0)


def input_squares(block: Block) -> Tensor:
    """Return each gate's ``tr A``, as ``[gates, 1, 1]``."""
    a = block.inputs.factor.average
    assert a is not None
    return diagonal(a).sum(1)[list(block.inputs.index)].view(-1, 1, 1)


def inputs(block: Block) -> int:
    """Count the inputs that act at once."""
    return 1 if block.kind == "embedding" else block.shape[2]
