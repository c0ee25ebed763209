"""The default update rule, as plain torch. ``kernels/step.h`` is its fast form.

``docs/update.md`` explains the rule, and shows what each constant is worth.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor


class Constants(NamedTuple):
    #: Steps that the running squares remember: long against the gaps between rare events.
    memory: float = 100
    #: A young run remembers one step in so many, or its first large gradients would stall it.
    haste: float = 6
    #: A gradient is clipped at this many times its running norm, which no rare event reaches.
    spike: float = 20
    #: The default ``lr``. A lower rate anneals and decays less, by the square of the ratio.
    base_rate: float = 0.01
    #: The recipe's.
    anneal_steps: float = math.inf
    least_anneal: float = 0.1
    #: The first step's share of the full size...
    first_warmth: float = 0.1
    #: ...to which this many steps add a whole one, even if gradients never agree.
    warm_steps: float = 600
    #: Weights decay by this times the square of the step, as fast as a random walk would grow them.
    decay: float = 4200
    #: The most by which a weight that is too large for its input decays faster.
    most_boost: float = 30
    #: Noise gives gradient and momentum a cosine near -0.1, and overshooting one near -0.7.
    bounce: float = 0.35
    #: The momentum's memory follows that cosine over so many steps, and grows so much at most.
    patience: float = 20
    #: Added to a row's running square, as a part of the usual one.
    row_damping: float = 0.01
    #: Momentum ends once it is idle and this small against the usual gradient, or a gradient is.
    stale: float = 1e-4
    #: Adam's second beta, which the rows' squares share, and its epsilon over the usual gradient.
    adam_beta: float = 0.999
    adam_epsilon: float = 1e-6


@dataclass
class Memory:
    """A block's state, which a step changes in place. Each number of a gate is ``[gates, 1, 1]``.

    Attributes:
        momentum, previous: for each entry, its mean gradient, and its value before the last step.
        steps: how many had a gradient.
        gradient_square, momentum_square, direction_square: running squared norms of the gradient,
            of the momentum before the roots, and of that after them.
        entries: the running count of those that have a gradient.
        warmth: what has been added to ``first_warmth``.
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
    warmth: Tensor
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
    """

    scales: Tensor
    gain: Tensor
    decay: Tensor
    whiten: Callable[[Tensor], Tensor]
    row_power: float
    rate: Tensor
    beta: float


def block_step(w: Tensor, g: Tensor, s: Memory, k: Given, c: Constants) -> tuple[Tensor, Tensor]:
    """Return the step for a rate of one, and the decay, from ``[gates, rows, columns]``."""
    # Every scale moves slowly. So the step is linear in the gradient, and rests at its zero mean.
    moves, clip, share = _observe(own := _square(g * k.scales), s.steps, s.gradient_square, c)
    g, active = g * clip, g.any(2, keepdim=True)
    cosine = _cosine(g * k.scales, s.momentum * k.scales * active)
    rms = (s.gradient_square / s.entries.lerp_(_square(g.sign()), share)).sqrt()

    # Steps warm up while gradients agree and anneal with age. While they bounce, the momentum
    # lengthens, and once that is spent the steps shrink.
    s.warmth.add_(moves * (cosine.relu().square() + 1 / c.warm_steps)).clamp_(max=1)
    s.age.add_(moves * (k.rate / c.base_rate).clamp(max=1) ** 2 / c.anneal_steps)
    s.inertia.sub_(moves * (cosine + c.bounce) / c.patience).clamp_(0, -math.log(c.stale))
    size = (c.first_warmth + s.warmth).clamp(max=1) * (1 + s.age).rsqrt().clamp(min=c.least_anneal)
    size = size * (c.patience / s.inertia.exp()).clamp(max=1)
    fresh = torch.maximum((1 - k.beta) / s.inertia.exp().clamp(max=c.patience), 1 / s.steps)
    s.momentum.mul_(~active | (own >= c.stale**2 * s.gradient_square))

    # Nesterov's momentum goes through the roots, but for entries that something else holds still.
    m = _unless_stale(s.momentum.lerp(g, fresh), g, w, c.stale * rms / k.scales)
    s.momentum.copy_(m.where(active, s.momentum))
    ahead = m.lerp(g, fresh) * k.scales
    free = active & (w != s.previous) & (m != 0)
    s.previous.copy_(w.where(active, s.previous))
    direction, square = k.whiten(ahead.where(free, 0)), _square(ahead.where(free, 0))
    noise = (square / s.gradient_square).minimum(fresh)  # A longer momentum is signal.
    usual = s.direction_square.lerp_(_square(direction.where(active, 0)), share)
    root, gap = _rows(s, direction.square().mean(2, True) * s.entries / usual, active, k, c)
    # A steady gradient takes steps no longer than noise does, since they all add up.
    length = s.momentum_square.lerp_(square, share).minimum((1 - k.beta) * s.gradient_square)
    direction = direction * root * (length / usual).sqrt()
    decay = c.decay * k.decay * (k.rate * size) ** 2 * noise * gap

    # Back to the weights' units. A large input's weights start far too large: until they have
    # shrunk, their steps keep up with their size, and they decay faster.
    units = k.scales.maximum((math.sqrt(w.shape[2]) * w.abs()).clamp(max=1))
    change = k.gain * size * units * direction.nan_to_num(0).where(free, ahead) / rms
    decay = decay * (units / k.scales).clamp(max=c.most_boost)
    return change.where(active, 0), decay.where(free, 0)


def adam_step(w: Tensor, g: Tensor, s: dict[str, Tensor], beta: float, c: Constants) -> Tensor:
    """Return Adam's step for a rate of one, with the same clip and a relative epsilon."""
    moves, clip, _ = _observe(_square(g), s["steps"], s["gradient_square"], c)
    g, steps = g * clip, s["steps"]
    fresh, share = (((1 - b) / (1 - b**steps)).where(steps > 1, 1) for b in (beta, c.adam_beta))
    spread = s["square"].lerp_(g * g, share * moves).sqrt()
    spread += c.adam_epsilon * (s["gradient_square"] / g.numel()).sqrt()
    m = _unless_stale(s["momentum"].lerp(g, fresh), g, w, c.stale * spread)
    s["momentum"].copy_(m.where(moves, s["momentum"]))
    return (m / spread).where(moves, 0)


def _observe(square: Tensor, steps: Tensor, usual: Tensor, c: Constants) -> tuple[Tensor, ...]:
    """Count a gradient, and add it to the ``usual`` square.

    Returns whether it is not zero, the factor that clips it, and its share in running averages.
    """
    # The first steps clip sooner, since each counts for more.
    moves, ratio = square > 0, c.spike**2 * ((steps + 1) / c.memory).clamp(max=1)
    # The very first has nothing to be clipped at. If the second shows it up, it is forgotten.
    steps.masked_fill_(moves & (steps == 1) & (ratio * square < usual), 0).add_(moves)
    kept = square.minimum(ratio * usual).where(usual > 0, square)
    share = moves * _share(steps, c.memory, c)
    usual.lerp_(kept, share)
    return moves, (kept / square).nan_to_num(0).sqrt(), share


def _share(steps: Tensor, memory: float, c: Constants) -> Tensor:
    return (c.haste / (steps + c.haste - 1)).clamp(1 / memory, 1)


def _square(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2), keepdim=True)


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    dot = (a * b).sum((1, 2), keepdim=True)
    return (dot / _square(a).sqrt() / _square(b).sqrt()).nan_to_num(0, 0, 0)


def _unless_stale(m: Tensor, g: Tensor, w: Tensor, least: Tensor) -> Tensor:
    """End the momentum of a masked entry: at once if it is pruned, and else once it has faded."""
    return m.where((g != 0) | ((w != 0) & (m.abs() >= least)), 0)


def _rows(s: Memory, square: Tensor, active: Tensor, k: Given, c: Constants) -> tuple[Tensor, ...]:
    """Return what brings each row to the usual size, and how many steps of decay it is owed.

    The running squares see every batch, where a sampled factor misses most of a rare word. They
    also even out what a damped or low-rank root leaves, such as the gates in one matrix.
    """
    gap, share = s.steps - s.row_steps, _share(s.steps, 1 / (1 - c.adam_beta), c)
    blend = (1 - share) ** gap * s.row_square + share * square.nan_to_num(0, 0)
    s.row_square.copy_(blend.where(active, s.row_square))
    s.row_steps.copy_(s.steps.where(active, s.row_steps))
    return (s.row_square + c.row_damping) ** -k.row_power, gap.clamp(max=c.memory)
