"""Size a step by its *reach*: how many times the rate it moves a layer's outputs."""

import math
from collections.abc import Callable

from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal

Reach = Callable[[Block], float]

_ENOUGH_ROWS = 2048  # The gradient of fewer rows is noisier, and gets smaller steps.
# Added to the inputs' mean square. Without it, a model that shrinks a layer's inputs to escape the
# noise of its steps would only get larger steps.
_LEAST_SQUARE = 0.1


def gain(reach: Reach, block: Block, rows: int) -> Tensor | None:
    """Return each gate's RMS step at a rate of one: inputs of length ``√tr A`` multiply it."""
    if (a := block.inputs.factor.average) is None:
        return None
    squares = diagonal(a).sum(1)[list(block.inputs.index)] + _LEAST_SQUARE * _inputs(block)
    return (reach(block) * math.cbrt(min(1, rows / _ENOUGH_ROWS)) * squares.rsqrt()).view(-1, 1, 1)


def first_gain(reach: Reach, parameter: Tensor, block: Block | None) -> float:
    """Return the gain where no inputs have been seen: they are taken to be of size one."""
    if block is not None:
        return reach(block) / 2 / math.sqrt(_inputs(block))
    return 3 / math.sqrt(parameter[0].numel()) if parameter.dim() > 1 else 0.4


def _inputs(block: Block) -> int:
    """Count the inputs that act at once."""
    return 1 if block.kind == "embedding" else block.shape[2]
