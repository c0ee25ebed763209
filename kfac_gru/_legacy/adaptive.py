"""The ``"adaptive"`` update: the normalized one, fitted to each gate and to how it behaves.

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

_SPIKE = 1.5
_TURN_DECAY = 0.9
_STRETCH = 7.5  # A gradient that reverses at every step lengthens the memory by this many times.
_PEAK_DECAY = 0.998
_SETTLED = 3.0  # A bouncing gate slows down once its level is this many times below its peak.
_BRAKE = 1.5
_STEADY = 0.25  # A gate speeds up once its gradient keeps to its momentum by this cosine.
_BOOST = 20.0
_SQUARE_DECAY = 0.96
_FLOOR = 0.05  # Added to each running square, as a part of their mean.
_BIAS_RATES = {"recurrent": 0.7, "dense": 0.3}
# A gate passes on part of a signal, sets how long the state lasts, or proposes the new state.
_ROLE_OF_GATE = {"r": "filter", "o": "filter", "i": "memory", "f": "memory", "h": "candidate"}
# For each role of a gate: the factor and the power of the weakness for the matrix on the input,
# and the factor for the matrix on the state.
_ROLES = {
    "filter": (4.6, 0.55, 1.9),
    "memory": (1.7, 0.55, 1.8),
    "candidate": (0.26, 0.75, 0.85),
    "plain": (1.6, 0.7, 1.0),
}


def gain(block: Block) -> Tensor:
    """Return the gains ``[gates, 1, 1]``."""
    letters = [name[-1] if block.kind == "recurrent" else "" for name in block.names]
    rows = [_ROLES[_ROLE_OF_GATE.get(letter, "plain")] for letter in letters]
    if block.kind == "embedding":
        gains = [3.6]
    elif block.feedback:
        gains = [factor * state_shape(block) for _, _, factor in rows]
    elif block.kind == "recurrent":
        shape, weakness = input_shape(block), input_weakness(block)
        gains = [factor * shape * weakness**power for factor, power, _ in rows]
    else:
        gains = [2.4 * input_shape(block) * input_weakness(block) ** 0.3] * len(block.names)
    return for_gates(block, gains)


set_gains = gains_by(gain)


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    if block is None:
        return adam_shapes(parameter)
    if parameter is not block.weight:
        return {}
    gates, outputs, _ = block.shape
    shapes: Shapes = {"momentum": block.shape, "trend": (gates, 3, 1)}
    squares = block.shape if len(block.gradients.factor.shape) == 3 else (gates, outputs, 1)
    return shapes if block.kind == "embedding" else shapes | {"squares": squares}


def step(step: Step, state: State) -> None:
    sized_step(step, state, _look_ahead, _rescale)


def _look_ahead(
    grads: Matrices, momenta: dict[Block, float], state: State, live: Flag
) -> tuple[Matrices, Matrices]:
    """Return each block's Nesterov momentum, and for each gate the part of a full step to take."""
    batches: dict[tuple[float, torch.device, torch.dtype], Matrices] = {}
    for block, grad in grads.items():
        batches.setdefault((momenta[block], grad.device, grad.dtype), {})[block] = grad
    ahead: Matrices = {}
    paces: Matrices = {}
    for (beta, _, _), batch in batches.items():
        saved = [state[block.weight] for block in batch]
        matrices, parts = _advance(list(batch.values()), saved, beta, live)
        ahead.update(zip(batch, matrices, strict=True))
        paces.update(zip(batch, parts, strict=True))
    return ahead, paces


def _advance(
    grads: list[Tensor], saved: list[dict[str, Tensor]], beta: float, live: Flag
) -> tuple[list[Tensor], list[Tensor]]:
    """Advance blocks that share a momentum, with the numbers of all their gates in one tensor."""
    means = [buffer(own, "momentum", grad) for own, grad in zip(saved, grads, strict=True)]
    gates = [grad.shape[0] for grad in grads]
    norm, length = torch.cat([gate_norms(m) for m in (*grads, *means)]).chunk(2)
    dot = torch.cat([m.sum((1, 2), keepdim=True) for m in map(torch.mul, grads, means)])
    trends = [
        buffer(own, "trend", norm.new_empty(count, 3, 1))
        for own, count in zip(saved, gates, strict=True)
    ]
    level, peak, turn = torch.cat(trends).chunk(3, 1)

    level, clips, paces = follow_level(norm, level, _SPIKE)
    moved = norm.sign()
    peak = torch.maximum(peak.addcmul_(peak, moved, value=_PEAK_DECAY - 1), level)
    cosine = dot.div_(norm).div_(length).nan_to_num_(0, 0, 0).clamp_(-1, 1)  # Norms can underflow.
    turn.lerp_(cosine, moved.mul_(1 - _TURN_DECAY))
    bounce = turn.neg().clamp_min_(0)
    settled = (_SETTLED * level / peak).nan_to_num_(1).clamp_max_(1)
    paces.mul_(settled.pow_(_BRAKE * bounce))
    steady = turn.sub(_STEADY).clamp_min_(0).square_()
    paces.addcmul_(paces, steady, value=_BOOST / (1 - _STEADY) ** 2)
    fresh = (1 - beta) / bounce.square_().mul_(_STRETCH * beta).add_(1)
    for own, trend in zip(saved, torch.cat([level, peak, turn], 1).split(gates), strict=True):
        own["trend"] = trend

    ahead = []
    parts = clips.split(gates), fresh.split(gates)
    for grad, mean, clip, rate in zip(grads, means, *parts, strict=True):
        kept = grad * clip
        ahead.append(kept.lerp_(mean.lerp_(kept, rate * live), 1 - rate))
    return ahead, list(paces.split(gates))


def _rescale(
    block: Block, direction: Tensor, grad: Tensor, pace: Tensor, state: State, live: Flag
) -> Tensor:
    """Even out the elements of ``direction`` in place, at an RMS of ``pace · gain``."""
    size = pace * (block.gain if isinstance(block.gain, Tensor) else gain(block)).to(pace)
    if block.kind == "embedding":
        return direction.mul_(table_scale(direction, grad).mul_(size))
    if len(block.gradients.factor.shape) == 3:
        latest = direction.square()
    else:  # A layer this wide, such as a vocabulary's, would double the state: go by its rows.
        latest = torch.linalg.vector_norm(direction, dim=2, keepdim=True).square_()
    squares = buffer(state[block.weight], "squares", latest)
    squares.lerp_(latest, (1 - _SQUARE_DECAY) * live)
    count = squares.shape[1:].numel()
    floor = squares.sum((1, 2), keepdim=True).clamp_min_(1e3 * count * torch.finfo(size.dtype).tiny)
    direction.mul_(torch.add(squares, floor, alpha=_FLOOR / count, out=latest).rsqrt_())
    norm = gate_norms(direction).clamp_min_(1e-6)  # Scaled by its own past, it is of order one.
    direction.mul_(size.mul_(math.sqrt(direction.shape[1:].numel())).div_(norm))
    if block.bias is not None:
        direction.select(2, -1).mul_(_BIAS_RATES[block.kind])
    return direction
