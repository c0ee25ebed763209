"""The ``"normalized"`` update: preconditioned momentum, at a size that the rate alone sets.

``docs/older-rules.md`` gives the rule. Checkpoints resume with these constants, so they
cannot change in place.
"""

import math

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.products import Matrices
from .._guard import Flag
from .._settings import Needs
from .._update.descent import FIRST_DEFAULTS, adam_shapes
from .._update.rule import Shapes, State, Step, at_gradient_norm, buffer, gate_norms
from .fitted import (
    Relative,
    follow_level,
    for_gates,
    gains_by,
    input_shape,
    input_weakness,
    sized_step,
    state_shape,
    table_scale,
)

NEEDS: Needs = Relative()
CAPTURABLE = False
DEFAULTS = FIRST_DEFAULTS
IGNORED: tuple[str, ...] = ("kl_clip", "pi_damping", "shrinkage")
directions = at_gradient_norm

_SPIKE = 3.0  # A gradient is clipped at this many times its running norm.
_ROW_DECAY = 0.9


def gain(block: Block) -> Tensor:
    """Return the one gain that all of a block's gates have."""
    return for_gates(block, [_gain(block)] * len(block.names))


def _gain(block: Block) -> float:
    if block.kind == "embedding":
        return 2.6
    if block.feedback:
        return 1.05 * state_shape(block)
    if block.kind == "recurrent":
        return 1.6 * input_shape(block) * math.pow(input_weakness(block), 2 / 3)
    return 1.2 * input_shape(block) * math.pow(input_weakness(block), 0.2)


set_gains = gains_by(gain)


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    if block is None:
        return adam_shapes(parameter)
    if parameter is not block.weight:
        return {}
    gates, outputs, _ = block.shape
    shapes: Shapes = {"momentum": block.shape, "level": (gates, 1, 1)}
    return shapes if block.kind == "embedding" else shapes | {"rows": (gates, outputs, 1)}


def step(step: Step, state: State) -> None:
    sized_step(step, state, _look_ahead, _rescale)


def _look_ahead(
    grads: Matrices, momenta: dict[Block, float], state: State, live: Flag
) -> tuple[Matrices, Matrices]:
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


def _rescale(
    block: Block, direction: Tensor, grad: Tensor, fade: Tensor, state: State, live: Flag
) -> Tensor:
    """Even out the rows of ``direction``, and give each gate the RMS ``fade · gain``."""
    size = fade.to(direction) * (gain(block) if block.gain is None else block.gain).to(direction)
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
