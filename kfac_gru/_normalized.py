"""The ``"normalized"`` update: preconditioned momentum, at a size that the rate alone sets.

``docs/recipes.md`` gives the rule and its reasons. Checkpoints resume with these constants, so they
cannot change in place.
"""

import math

import torch
from torch import Tensor

from ._block import Block
from ._gains import uniform
from ._guard import Flag
from ._state import State, buffer

_LEVEL_DECAY = 0.9
_SPIKE = 3.0  # A gradient is clipped at this many times its running norm.
_FADE = 0.1  # Below this part of the running norm, the step shrinks with the gradient.
_ROW_DECAY = 0.9


def gate_norms(matrices: Tensor) -> Tensor:
    """Return the norms ``[gates, 1, 1]``."""
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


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


def look_ahead(
    grads: dict[Block, Tensor], momenta: dict[Block, float], state: State, live: Flag
) -> tuple[dict[Block, Tensor], dict[Block, Tensor]]:
    """Return each block's Nesterov momentum, and for each gate the part of a full step to take."""
    norms = [gate_norms(grad) for grad in grads.values()]
    levels = [
        buffer(state[block.weight], "level", n) for block, n in zip(grads, norms, strict=True)
    ]
    norm, level = (torch.cat([part.to(norms[0]) for part in parts]) for parts in (norms, levels))
    level, clips, fades = follow_level(norm, level, _SPIKE)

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
    size = fade.to(direction) * (uniform(block) if block.gain is None else block.gain)
    if block.kind == "embedding":
        return direction * (table_scale(direction, grad) * size)
    _, height, width = direction.shape
    rows: Tensor = torch.linalg.vector_norm(direction, dim=2, keepdim=True)
    square = buffer(state[block.weight], "rows", rows)
    square.lerp_(rows * rows, (1 - _ROW_DECAY) * live)
    floor = square.sum(1, keepdim=True).clamp_min_(1e3 * height * torch.finfo(rows.dtype).tiny)
    weights = square.add(floor, alpha=1e-3 / height).rsqrt_()
    weights.div_(gate_norms(rows.mul_(weights)).clamp_min_(1e-6))  # These rows are of order one.
    return direction * weights.mul_(size * math.sqrt(height * width))
