"""What ``"normalized"`` and ``"adaptive"`` share: momentum, the roots, then a fitted size."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.factor import diagonal
from .._curvature.products import Matrices
from .._curvature.site import Site
from .._guard import Flag, real_type
from .._settings import Needs
from .._update.descent import descend
from .._update.rule import State, Step, gate_norms

_LEVEL_DECAY = 0.9
_FADE = 0.1  # Below this part of the running norm, the step shrinks with the gradient.


class Relative(Needs):
    relative = True


def gains_by(gain: Callable[[Block], Tensor]) -> Callable[[list[Site], list[Site]], None]:
    """Return the ``set_gains`` of a rule in which each block's gain is its own affair."""

    def set_gains(trained: list[Site], _: list[Site]) -> None:
        for block in (block for site in trained for block in site.blocks):
            block.gain = gain(block)

    return set_gains


def for_gates(block: Block, values: list[float]) -> Tensor:
    """Return one value for each gate, as ``[gates, 1, 1]`` on the block's device."""
    return block.weight.new_tensor(values, dtype=real_type(block.weight.dtype)).view(-1, 1, 1)


def sized_step(
    step: Step,
    state: State,
    look_ahead: Callable[[Matrices, dict[Block, float], State, Flag], tuple[Matrices, Matrices]],
    rescale: Callable[[Block, Tensor, Tensor, Tensor, State, Flag], Tensor],
) -> None:
    """Take a step with a rule's own momentum and scaling."""
    grads, live, found = step.join(), step.checked.live, {}
    if grads:
        momenta = {block: step.groups[block.weight]["momentum"] for block in grads}
        ahead, paces = look_ahead(grads, momenta, state, live)
        for block, result in step.precondition(ahead).items():
            found[block] = rescale(block, result, grads[block], paces[block], state, live)
    descend(step, step.split(found), state)


def follow_level(norm: Tensor, level: Tensor, spike: float) -> tuple[Tensor, Tensor, Tensor]:
    """Return the new running norm, the factor that clips a spike, and the one that fades a lull."""
    level = level.where(level > 0, norm)
    kept = torch.minimum(norm, spike * level)
    clips = (kept / norm).nan_to_num_(0)
    fades = (norm / (_FADE * level)).nan_to_num_(0).clamp_max_(1)
    return level.lerp_(kept, norm.sign().mul_(1 - _LEVEL_DECAY)), clips, fades


def table_scale(direction: Tensor, grad: Tensor) -> Tensor:
    """Return the factor that gives an embedding an RMS of 1 over the words in the batch."""
    norm = gate_norms(direction).clamp_min_(math.sqrt(torch.finfo(direction.dtype).tiny))
    return grad.any(2).sum().to(norm).mul_(direction.shape[2]).sqrt_() / norm


def state_shape(block: Block) -> float:
    return math.pow(64 / block.weight[0].numel(), 0.4)


def input_shape(block: Block) -> float:
    outputs, inputs = len(block.weight) // len(block.names), block.weight[0].numel()
    return math.pow(16 / inputs * min(1, 128 / inputs), 0.25) * math.cbrt(min(1, outputs / 64))


def input_weakness(block: Block) -> float:
    """Grows as the inputs' variance falls, since weak inputs need large weights."""
    a, variance = block.inputs.factor.average, 1.0
    if a is not None:
        squares = diagonal(a)[:, : block.weight[0].numel()]
        if block.bias is not None and a.dim() == 3:
            squares = squares - 0.95 * a[:, -1, :-1].square()  # A little of the mean counts too.
        variance = max(0.0, float(squares.mean()))
    return 0.3 / (variance + 0.01)
