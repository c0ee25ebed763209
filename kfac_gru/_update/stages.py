"""The default rule as a chain of stages, in plain torch. ``kernels/step.h`` is its fast form.

Matrices are ``[gates, rows, columns]``, and a gate's numbers ``[gates, 1, 1]``. Every norm moves
slowly, so the step is linear in the gradient, and rests where the mean gradient is zero.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import _constants as c
from . import adam


@dataclass
class Memory:
    """A block's state, which a step changes in place.

    Attributes:
        momentum, previous: for each entry, its mean gradient, and its value before the last step.
        steps: how many had a gradient.
        gradient_square, momentum_square, direction_square: running squared norms of the gradient,
            of the momentum before the roots, and of that after them.
        entries: the running count of those that have a gradient.
        warmup: the part of their full size that steps have reached.
        age: in units of ``anneal_steps``.
        inertia: the logarithm of the factor by which a fresh gradient counts for less than usual.
        row_square, row_steps: each row's running square after the roots, as a part of the usual
            one, and ``steps`` when it last had a gradient.
    """

    momentum: Tensor
    previous: Tensor
    steps: Tensor
    gradient_square: Tensor
    momentum_square: Tensor
    direction_square: Tensor
    entries: Tensor
    warmup: Tensor
    age: Tensor
    inertia: Tensor
    row_square: Tensor
    row_steps: Tensor


@dataclass
class Given:
    """What a block's step takes from the curvature, the group and the recipe.

    Attributes:
        scales: for each column, what brings its input to the others' size.
        gain, decay: for each gate, the sizes of a step and of its decay.
        whiten: multiplies by the roots, but for a diagonal left one.
        row_power: that of the left root.
        aging: what a step at the full rate adds to the age.
    """

    scales: Tensor
    gain: Tensor
    decay: Tensor
    whiten: Callable[[Tensor], Tensor]
    row_power: float
    rate: Tensor
    beta: float
    aging: float


class Gradient(NamedTuple):
    """A clipped gradient.

    Attributes:
        square: its squared norm before the clip.
        moves, active: whether a gate, and a row, has any.
        share: its weight in the running squares.
    """

    values: Tensor
    square: Tensor
    moves: Tensor
    active: Tensor
    share: Tensor


def block_step(weight: Tensor, grad: Tensor, state: Memory, given: Given) -> tuple[Tensor, Tensor]:
    """Return a block's step for a rate of one, and its weight decay."""
    gradient = clip(grad, given.scales, state.steps, state.gradient_square)
    rms = usual_entry(gradient, state)
    cosine = _cosine(
        gradient.values * given.scales, state.momentum * given.scales * gradient.active
    )
    fresh, restraint = damp_overshoot(gradient, cosine, state, given.beta)
    size = warm_up(gradient, cosine, state) * anneal(gradient, state, given) * restraint
    ahead, free = nesterov(gradient, weight, state, fresh, rms / given.scales)
    ahead = ahead * given.scales
    square = _square(ahead.where(free, 0))
    direction = even_rows(given.whiten(ahead.where(free, 0)), gradient, state, given.row_power)
    direction = direction * length(square, gradient, state, given.beta)
    units = input_units(weight, given.scales)
    change = given.gain * size * units * direction.nan_to_num(0).where(free, ahead) / rms
    decay = weight_decay(given.rate * size, square, fresh, units, state, given)
    state.previous.copy_(weight.where(gradient.active, state.previous))
    state.row_steps.copy_(state.steps.where(gradient.active, state.row_steps))
    return change.where(gradient.active, 0), decay.where(free, 0)


def adam_step(weight: Tensor, grad: Tensor, state: dict[str, Tensor], beta: float) -> Tensor:
    """Return Adam's step for a rate of one, with the same clip and a relative epsilon."""
    gradient = clip(grad, 1, state["steps"], state["gradient_square"])
    momentum, rms = adam.moments(gradient.values, state, (beta, 1 - 1 / c.HORIZON), gradient.moves)
    rms += c.ADAM_EPSILON * (state["gradient_square"] / grad.numel()).sqrt()
    momentum.copy_(_unless_masked(momentum, gradient, weight, rms).where(gradient.moves, momentum))
    return (momentum / rms).where(gradient.moves, 0)


def clip(grad: Tensor, scales: Tensor | float, steps: Tensor, usual: Tensor) -> Gradient:
    """Count a gradient, clip it, and add it to the ``usual`` square.

    An event that comes once in ``n`` steps has at most ``n`` times the mean square. So the clip
    spares all that are common enough for the running mean to hold.
    """
    square = _square(grad * scales)
    moves, ratio = square > 0, (c.FORGETTING * (steps + 1)).clamp(max=c.HORIZON)
    # The very first has nothing to be clipped at. If the second shows it up, it is forgotten.
    steps.masked_fill_(moves & (steps == 1) & (ratio * square < usual), 0).add_(moves)
    kept = square.minimum(ratio * usual).where(usual > 0, square)
    share = moves * (c.FORGETTING / (steps + c.FORGETTING - 1)).clamp(1 / c.HORIZON, 1)
    _follow(usual, kept, share)
    clipped = grad * (kept / square).nan_to_num(0).sqrt()
    return Gradient(clipped, square, moves, grad.any(2, keepdim=True), share)


def usual_entry(gradient: Gradient, state: Memory) -> Tensor:
    """Return the running RMS of the entries that have a gradient."""
    _follow(state.entries, _square(gradient.values.sign()), gradient.share)
    return (state.gradient_square / state.entries).sqrt()


def damp_overshoot(
    gradient: Gradient, cosine: Tensor, state: Memory, beta: float
) -> tuple[Tensor, Tensor]:
    """Return the gradient's share in the momentum, and a factor for the step.

    While gradient and momentum oppose each other, first the share falls, and then the factor.
    """
    state.inertia.sub_(gradient.moves * (cosine + c.OVERSHOOT) / c.PATIENCE)
    inertia = state.inertia.clamp_(0, -math.log(c.NEGLIGIBLE)).exp()
    fresh = torch.maximum((1 - beta) / inertia.clamp(max=c.PATIENCE), 1 / state.steps)
    return fresh, (c.PATIENCE / inertia).clamp(max=1)


def warm_up(gradient: Gradient, cosine: Tensor, state: Memory) -> Tensor:
    """Return a factor for the step that rises to 1, and fast while gradients agree."""
    rise = cosine.relu().square() + 1 / c.HORIZON
    return state.warmup.add_(gradient.moves * rise).clamp_(max=1)


def anneal(gradient: Gradient, state: Memory, given: Given) -> Tensor:
    """Return a factor for the step that falls with age."""
    state.age.add_(gradient.moves * (given.rate / c.BASE_RATE).clamp(max=1) ** 2 * given.aging)
    return (1 + state.age).rsqrt()


def nesterov(
    gradient: Gradient, weight: Tensor, state: Memory, fresh: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Nesterov's momentum, and which entries are free: no clamp or mask holds them."""
    momentum = state.momentum * (gradient.square >= c.NEGLIGIBLE**2 * state.gradient_square)
    momentum = _unless_masked(momentum.lerp(gradient.values, fresh), gradient, weight, usual)
    state.momentum.copy_(momentum.where(gradient.active, state.momentum))
    free = gradient.active & (weight != state.previous) & (momentum != 0)
    return momentum.lerp(gradient.values, fresh), free


def even_rows(whitened: Tensor, gradient: Gradient, state: Memory, power: float) -> Tensor:
    """Give all rows one running length, and the whole a running norm of 1."""
    share, active = gradient.share, gradient.active
    usual = _follow(state.direction_square, _square(whitened.where(active, 0)), share)
    rows = (whitened.square().mean(2, keepdim=True) * state.entries / usual).nan_to_num(0, 0)
    rows = (1 - share) ** (state.steps - state.row_steps) * state.row_square + share * rows
    state.row_square.copy_(rows.where(active, state.row_square))
    return whitened * (rows + c.ROW_DAMPING) ** -power / usual.sqrt()


def length(square: Tensor, gradient: Gradient, state: Memory, beta: float) -> Tensor:
    """Return the momentum's running norm, but no more than noise gives it."""
    _follow(state.momentum_square, square, gradient.share)
    return state.momentum_square.minimum((1 - beta) * state.gradient_square).sqrt()


def input_units(weight: Tensor, scales: Tensor) -> Tensor:
    """Return each entry's unit. Weights that are too large for their input take larger steps."""
    return scales.maximum((math.sqrt(weight.shape[2]) * weight.abs()).clamp(max=1))


def weight_decay(
    rate: Tensor, square: Tensor, fresh: Tensor, units: Tensor, state: Memory, given: Given
) -> Tensor:
    """Return the decay that undoes a random walk at ``rate``, since each row's last step.

    Weights that are too large decay faster. As their input may be an outlier, that is by no more
    than the clip allows a gradient.
    """
    idle = (state.steps - state.row_steps).clamp(max=c.HORIZON)
    noise = (square / state.gradient_square).minimum(fresh) * idle
    boost = (units / given.scales).clamp(max=math.sqrt(c.HORIZON))
    return c.DECAY * given.decay * rate**2 * noise * boost


def _follow(mean: Tensor, value: Tensor, share: Tensor) -> Tensor:
    """Move a running square. One that is still zero takes its first value whole."""
    return mean.lerp_(value, share.where(mean > 0, share.sign()))


def _square(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2), keepdim=True)


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    dot = (a * b).sum((1, 2), keepdim=True)
    return (dot / _square(a).sqrt() / _square(b).sqrt()).nan_to_num(0, 0, 0)


def _unless_masked(momentum: Tensor, gradient: Gradient, weight: Tensor, usual: Tensor) -> Tensor:
    """End the momentum of a masked entry: at once if it is pruned, and else once it has faded."""
    lasts = (weight != 0) & (momentum.abs() >= c.NEGLIGIBLE * usual)
    return momentum.where((gradient.values != 0) | lasts, 0)
