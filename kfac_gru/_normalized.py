"""The default update: preconditioned momentum, scaled to a size that the rate alone sets.

``docs/recipes.md`` gives the rule and its reasons. Checkpoints resume with these constants, so a
change to one needs a new field in the recipe.
"""

import math

import torch
from torch import Tensor

from ._block import Block
from ._factor import diagonal
from ._guard import Flag
from ._state import State, buffer

_LEVEL_DECAY = 0.9
_SPIKE = 3.0  # A gradient is clipped at this many times its running norm.
_FADE = 0.1  # Below this part of the running norm, the step shrinks with the gradient.
_ROW_DECAY = 0.9


def gain(block: Block) -> float:
    """Return the RMS of a block's update at a rate of 1. The numbers were fitted by search."""
    if block.kind == "embedding":
        return 2.6
    outputs, inputs = len(block.weight) // len(block.names), block.weight[0].numel()
    if block.feedback:
        return 1.05 * math.pow(64 / inputs, 0.4)
    shape = math.pow(16 / inputs * min(1, 128 / inputs), 0.25) * math.cbrt(min(1, outputs / 64))
    weakness = 0.3 / (_variance(block) + 0.01)  # Weak inputs need large weights.
    if block.kind == "recurrent":
        return 1.6 * shape * math.pow(weakness, 2 / 3)
    return 1.2 * shape * math.pow(weakness, 0.2)


def _variance(block: Block) -> float:
    """Return the mean variance of a block's inputs. A little of their mean counts too."""
    a = block.inputs.factor.average
    if a is None:
        return 1.0
    squares = diagonal(a)[:, : block.weight[0].numel()]
    if block.bias is not None and a.dim() == 3:
        squares = squares - 0.95 * a[:, -1, :-1].square()
    return max(0.0, float(squares.mean()))


def look_ahead(
    grads: dict[Block, Tensor], momenta: dict[Block, float], state: State, live: Flag
) -> tuple[dict[Block, Tensor], dict[Block, Tensor]]:
    """Return each block's Nesterov momentum, and for each gate the part of a full step to take."""
    norms = [torch.linalg.vector_norm(grad, dim=(1, 2), keepdim=True) for grad in grads.values()]
    levels = [
        buffer(state[block.weight], "level", n) for block, n in zip(grads, norms, strict=True)
    ]
    norm, level = (torch.cat([part.to(norms[0]) for part in parts]) for parts in (norms, levels))
    level = level.where(level > 0, norm)
    kept = torch.minimum(norm, _SPIKE * level)
    clips = (kept / norm).nan_to_num_(0)
    fades = (norm / (_FADE * level)).nan_to_num_(0).clamp_max_(1)
    level.lerp_(kept, norm.sign().mul_(1 - _LEVEL_DECAY))

    gates = [len(grad) for grad in grads.values()]
    ahead = {}
    for (block, grad), clip, own in zip(
        grads.items(), clips.split(gates), level.split(gates), strict=True
    ):
        saved, beta = state[block.weight], momenta[block]
        saved["level"] = own
        grad = grad * clip.to(grad)
        mean = buffer(saved, "momentum", grad).lerp_(grad, (1 - beta) * live)
        ahead[block] = grad.lerp_(mean, beta)
    return ahead, dict(zip(grads, fades.split(gates), strict=True))


def rescale(
    block: Block, direction: Tensor, grad: Tensor, fade: Tensor, state: State, live: Flag
) -> Tensor:
    """Even out the rows of ``direction``, and give each gate the RMS ``fade · gain``."""
    rows = torch.linalg.vector_norm(direction, dim=2, keepdim=True)
    tiny = torch.finfo(rows.dtype).tiny
    _, height, width = direction.shape
    size = (block.gain or gain(block)) * math.sqrt(width)
    if block.kind == "embedding":  # Only the words in the batch count, however large the table.
        weights = grad.any(2).sum().to(rows).sqrt() / _norm(rows, tiny)
    else:
        square = buffer(state[block.weight], "rows", rows)
        square.lerp_(rows * rows, (1 - _ROW_DECAY) * live)
        floor = square.sum(1, keepdim=True).clamp_min_(1e3 * height * tiny)
        weights = square.add(floor, alpha=1e-3 / height).rsqrt_()
        weights.div_(_norm(rows.mul_(weights), 1e-12))  # These rows are of order one.
        size *= math.sqrt(height)
    return direction * weights.mul_(fade.to(rows) * size)


def _norm(rows: Tensor, tiny: float) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(rows, dim=1, keepdim=True)
    return norms.clamp_min_(math.sqrt(tiny))
