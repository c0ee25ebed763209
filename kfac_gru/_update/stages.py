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
from . import adam, means


@dataclass
class Memory:
    """A block's state, which a step changes in place.

    Attributes:
        momentum, previous: for each entry, its mean gradient, and its value before the last step.
        average, lead: its running mean, where zero is none yet, and what ``means.py`` knows it by.
        anchor: in a table, a multiple of its first value.
        steps: how many had a gradient.
        gradient_square, momentum_square, direction_square: running squared norms of the gradient,
            of the momentum before the roots, and of that after them.
        entries: the running count of those that have a gradient.
        warmup: the part of their full size that steps have reached.
        inertia: the logarithm of the factor by which a fresh gradient counts for less than usual.
        row_square, row_steps: each row's running square after the roots, as a part of the usual
            one, and ``steps`` when it last had a gradient.
        row_age, row_visits: its past, in units of ``anneal_steps`` and in steps.
    """

    momentum: Tensor
    previous: Tensor
    average: Tensor
    lead: Tensor
    steps: Tensor
    gradient_square: Tensor
    momentum_square: Tensor
    direction_square: Tensor
    entries: Tensor
    warmup: Tensor
    inertia: Tensor
    row_square: Tensor
    row_steps: Tensor
    row_age: Tensor
    row_visits: Tensor
    anchor: Tensor | None = None


@dataclass
class Given:
    """What a block's step takes from the curvature, the group and the recipe.

    Attributes:
        scales: for each column, what brings its input to the others' size.
        gain, decay: the size of each gate's step, and of the decay of each gate's columns.
        whiten: multiplies by the roots, but for a diagonal left one.
        row_power: that of the left root.
        rates: each column's, since the bias may be in another group.
        beta: the weight's group's.
        aging: what a step adds to a row's age.
    """

    scales: Tensor
    gain: Tensor
    decay: Tensor
    whiten: Callable[[Tensor], Tensor]
    row_power: float
    rates: Tensor
    beta: float
    aging: float

    @property
    def rate(self) -> Tensor:
        """The weight's own."""
        return self.rates[..., :1]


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


#: Takes the step for a rate of one, and returns the weights with it and with the group's decay.
Descend = Callable[[Tensor], Tensor]


def block_step(
    weight: Tensor, grad: Tensor, state: Memory, given: Given, descend: Descend
) -> Tensor:
    """Return a block's next weights."""
    gradient = clip(grad, given.scales, state.steps, state.gradient_square)
    rms, gap = usual_entry(gradient, state), idle_steps(gradient, state)
    cosine, steadiness = agreement(gradient, state, given.scales)

    fresh, restraint = damp_overshoot(gradient, cosine, state, given.beta)
    warmup = warm_up(gradient, cosine, state)
    annealed = anneal(gradient, cosine, steadiness, fresh, state, given)
    size = annealed * restraint * at_least_adam(warmup * given.gain, state.steps, given.beta)

    ahead, free = nesterov(gradient, weight, state, 1 - (1 - fresh) ** gap, rms / given.scales)
    ahead = ahead * given.scales
    square = _square(ahead.where(free, 0))
    direction = even_rows(given.whiten(ahead.where(free, 0)), gradient, gap, state, given.row_power)
    direction = direction * length(square, gradient, state, given.beta)
    direction = direction.nan_to_num(0) * catch_up(fresh, gap, given.beta)
    units = input_units(weight, given.scales)
    change = (size * units * direction.where(free, ahead) / rms).where(gradient.active, 0)

    noise = (square / state.gradient_square).minimum(fresh) * (1 - cosine.relu().square())
    walk = (given.rate * annealed * restraint * warmup) ** 2 * noise
    decay = weight_decay(weight, walk, gap, units, state, given)
    onward = look_ahead(weight, gap, state, given.rates)
    moved = descend(change) + (onward - decay).where(free, 0)

    # Whatever holds an entry will undo its step.
    counted = moved.where(weight != state.previous, weight)
    average(state.average, weight, counted, gradient.active * mean_share(state.row_visits))
    state.previous.copy_(weight.where(gradient.active, state.previous))
    return moved


def adam_step(
    weight: Tensor,
    grad: Tensor,
    state: dict[str, Tensor],
    beta: float,
    descend: Descend,
    is_sparse: bool = False,
) -> Tensor:
    """Return the weights after Adam's step, with the same clip and a relative epsilon.

    The average takes the weights before the step, which any clamp has seen. Sparse rows have none.
    """
    gradient = clip(grad, 1, state["steps"], state["gradient_square"])
    momentum, rms = adam.moments(gradient.values, state, (beta, 1 - 1 / c.HORIZON), gradient.moves)
    rms += c.ADAM_EPSILON * (state["gradient_square"] / grad.numel()).sqrt()
    momentum.copy_(_unless_masked(momentum, gradient, weight, rms).where(gradient.moves, momentum))
    moved = descend((momentum / rms).where(gradient.moves, 0))
    if not is_sparse:
        share = gradient.moves * mean_share(state["row_visits"].add_(gradient.moves))
        average(state["average"], weight, weight, means.spread(share, weight))
    return moved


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
    share = moves * mean_share(steps)
    _follow(usual, kept, share)
    clipped = grad * (kept / square).nan_to_num(0).sqrt()
    return Gradient(clipped, square, moves, grad.any(2, keepdim=True), share)


def usual_entry(gradient: Gradient, state: Memory) -> Tensor:
    """Return the running RMS of the entries that have a gradient."""
    _follow(state.entries, _square(gradient.values.sign()), gradient.share)
    return (state.gradient_square / state.entries).sqrt()


def idle_steps(gradient: Gradient, state: Memory) -> Tensor:
    """Return the steps since each row last had a gradient, and note those that have one now."""
    gap = (state.steps - state.row_steps).clamp(min=1)
    state.row_steps.copy_(state.steps.where(gradient.active, state.row_steps))
    return gap


def agreement(gradient: Gradient, state: Memory, scales: Tensor) -> tuple[Tensor, Tensor]:
    """Return the momentum's cosine with the gradient, and its square over the usual gradient's."""
    grad, momentum = gradient.values * scales, state.momentum * scales * gradient.active
    dot, square = (grad * momentum).sum((1, 2), keepdim=True), _square(momentum)
    cosine = (dot / _square(grad).sqrt() / square.sqrt()).nan_to_num(0, 0, 0)
    return cosine, (square / state.gradient_square).clamp(max=1)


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


def at_least_adam(size: Tensor, steps: Tensor, beta: float) -> Tensor:
    """Make step number ``n`` at least ``1/n`` as long as Adam's, so that a very short run moves."""
    return size.maximum(1 / (steps * math.sqrt(1 - beta)))


def anneal(
    gradient: Gradient,
    cosine: Tensor,
    steadiness: Tensor,
    fresh: Tensor,
    state: Memory,
    given: Given,
) -> Tensor:
    """Return a factor for each row's step that falls as the row ages.

    Noise leaves the momentum a ``steadiness`` of about half of ``fresh``. One above ``fresh`` shows
    that the answer has moved, if new gradients agree with it, as they do not after one outlier.
    Then rows forget their past. What a scheduler has taken off the rate is not taken off again.
    """
    retained = 1 - cosine.relu() * (steadiness - fresh).relu()
    for past, latest in (state.row_age, given.aging), (state.row_visits, 1):
        past.copy_((retained * past + latest).where(gradient.active, past))
    return (1 + state.row_age * _schedule(given.rate) ** 2).rsqrt()


def nesterov(
    gradient: Gradient, weight: Tensor, state: Memory, fresh: Tensor, usual: Tensor
) -> tuple[Tensor, Tensor]:
    """Return Nesterov's momentum, and which entries are free: no clamp or mask holds them."""
    momentum = state.momentum * (gradient.square >= c.NEGLIGIBLE**2 * state.gradient_square)
    momentum = _unless_masked(momentum.lerp(gradient.values, fresh), gradient, weight, usual)
    state.momentum.copy_(momentum.where(gradient.active, state.momentum))
    free = gradient.active & (weight != state.previous) & (momentum != 0)
    return momentum.lerp(gradient.values, fresh), free


def even_rows(
    whitened: Tensor, gradient: Gradient, gap: Tensor, state: Memory, power: float
) -> Tensor:
    """Give all rows one running length, and the whole a running norm of 1."""
    share, active = gradient.share, gradient.active
    usual = _follow(state.direction_square, _square(whitened.where(active, 0)), share)
    rows = (whitened.square().mean(2, keepdim=True) * state.entries / usual).nan_to_num(0, 0)
    rows = (1 - share) ** gap * state.row_square + share * rows
    state.row_square.copy_(rows.where(active, state.row_square))
    return whitened * (rows + c.ROW_DAMPING) ** -power / usual.sqrt()


def length(square: Tensor, gradient: Gradient, state: Memory, beta: float) -> Tensor:
    """Return the momentum's running norm, but no more than noise gives it."""
    _follow(state.momentum_square, square, gradient.share)
    return state.momentum_square.minimum((1 - beta) * state.gradient_square).sqrt()


def catch_up(fresh: Tensor, gap: Tensor, beta: float) -> Tensor:
    """Lift the bound of :func:`length` from rows that come too seldom for their steps to add up."""
    left = (1 - fresh) ** (gap - 1)
    return left + (1 - left) / math.sqrt(1 - beta)


def input_units(weight: Tensor, scales: Tensor) -> Tensor:
    """Return each entry's unit, which goes from 1 to its column's scale as the weight comes to fit.

    A small input may be noise, or wake up. So it earns larger steps only as its weight outgrows 1.
    """
    down = scales.maximum(math.sqrt(weight.shape[2]) * weight.abs()).clamp(max=1)
    return scales.minimum(weight.abs()).maximum(down).where(scales > 1, down)


def weight_decay(
    weight: Tensor, walk: Tensor, gap: Tensor, units: Tensor, state: Memory, given: Given
) -> Tensor:
    """Return what undoes a random walk of the variance ``walk``, since each row's last step.

    A rare row's walk grows with its gap only as far as :func:`even_rows` enlarges its steps.
    Weights that are too large for their input decay faster. As that may be an outlier, it is by
    no more than the clip allows a gradient. For the steps in which a table's row was idle, and so
    learnt nothing, it returns to its anchor rather than to zero.
    """
    boost = (units.clamp(max=1) / given.scales.clamp(max=1)).clamp(max=math.sqrt(c.HORIZON))
    pull = c.DECAY * given.decay * walk * gap.clamp(max=1 / c.ROW_DAMPING) * boost
    target = 0 if state.anchor is None else (1 - 1 / gap) * state.anchor
    return pull / (1 + pull) * (weight - target)


def look_ahead(weight: Tensor, gap: Tensor, state: Memory, rate: Tensor) -> Tensor:
    """Return a part of the weights' mean step, which their lead over their average shows."""
    lead = (weight - state.average).where(state.average != 0, 0)
    return c.LOOKAHEAD * _schedule(rate) * mean_share(state.row_visits) / gap * lead


def average(mean: Tensor, before: Tensor, after: Tensor, share: Tensor) -> None:
    """Add a step's weights to their running mean."""
    mean.copy_(mean.where(mean != 0, before).lerp(after, share).where(share > 0, mean))


def _schedule(rate: Tensor) -> Tensor:
    return (rate / c.BASE_RATE).clamp(max=1)


def mean_share(count: Tensor) -> Tensor:
    """Return the weight of the latest of ``count`` values in a running mean."""
    return (c.FORGETTING / (count + c.FORGETTING - 1)).clamp(1 / c.HORIZON, 1)


def _follow(mean: Tensor, value: Tensor, share: Tensor) -> Tensor:
    """Move a running square. One that is still zero takes its first value whole."""
    return mean.lerp_(value, share.where(mean > 0, share.sign()))


def _square(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2), keepdim=True)


def _unless_masked(momentum: Tensor, gradient: Gradient, weight: Tensor, usual: Tensor) -> Tensor:
    """End the momentum of a masked entry: at once if it is pruned, and else once it has faded."""
    lasts = (weight != 0) & (momentum.abs() >= c.NEGLIGIBLE * usual)
    return momentum.where((gradient.values != 0) | lasts, 0)
