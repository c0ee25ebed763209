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
    #: A running square remembers one in so many of the steps so far: early gradients are large.
    haste: float = 6
    #: Weights decay by this times the square of the step, as fast as a random walk would grow them.
    decay: float = 10000
    #: Noise gives gradient and momentum a cosine near -0.1, and overshooting one near -0.7.
    bounce: float = 0.35
    #: The momentum's memory follows that cosine over so many steps, and grows so much at most.
    patience: float = 20
    #: Added to a row's running square, as a part of the usual one.
    row_damping: float = 0.05

    # The others are not fitted.
    #: Adam's ``1 / (1 - β₂)``: the most steps that a running square remembers.
    memory: float = 1000
    #: What counts as nothing beside the usual gradient, and Adam's epsilon as a part of that.
    stale: float = 1e-4
    adam_epsilon: float = 1e-6
    #: The default ``lr``, and the recipe's setting.
    base_rate: float = 0.01
    anneal_steps: float = math.inf


@dataclass
class Memory:
    """A block's state, which a step changes in place. Each number of a gate is ``[gates, 1, 1]``.

    Attributes:
        momentum, previous: for each entry, its mean gradient, and its value before the last step.
        steps: how many had a gradient.
        gradient_square, momentum_square, direction_square: running squared norms of the gradient,
            of the momentum before the roots, and of that after them.
        entries: the running count of those that have a gradient.
        warmth: the part of their full size that steps have reached.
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
    # Every norm moves slowly. So the step is linear in the gradient, and rests at its zero mean.
    moves, clip, share = _observe(own := _square(g * k.scales), s.steps, s.gradient_square, c)
    g, active = g * clip, g.any(2, keepdim=True)
    rms = (s.gradient_square / s.entries.lerp_(_square(g.sign()), share)).sqrt()

    # Steps warm up while gradients agree, and anneal with age. Bouncing adds inertia.
    cosine = _cosine(g * k.scales, s.momentum * k.scales * active)
    s.warmth.add_(moves * (cosine.relu().square() + 1 / c.memory)).clamp_(max=1)
    s.age.add_(moves * (k.rate / c.base_rate).clamp(max=1) ** 2 / c.anneal_steps)
    s.inertia.sub_(moves * (cosine + c.bounce) / c.patience).clamp_(0, -math.log(c.stale))
    size = s.warmth * (1 + s.age).rsqrt() * (c.patience / s.inertia.exp()).clamp(max=1)
    fresh = torch.maximum((1 - k.beta) / s.inertia.exp().clamp(max=c.patience), 1 / s.steps)

    # Nesterov's momentum goes through the roots, but for entries that something else holds still.
    m = s.momentum * (own >= c.stale**2 * s.gradient_square)
    m = _unless_stale(m.lerp(g, fresh), g, w, c.stale * rms / k.scales)
    ahead, free = m.lerp(g, fresh) * k.scales, active & (w != s.previous) & (m != 0)
    d, square = k.whiten(ahead.where(free, 0)), _square(ahead.where(free, 0))

    # All rows get one length: the momentum's, but no more than noise gives it.
    usual, gap = s.direction_square.lerp_(_square(d.where(active, 0)), share), s.steps - s.row_steps
    rows = (d.square().mean(2, keepdim=True) * s.entries / usual).nan_to_num(0, 0)
    rows = (1 - share) ** gap * s.row_square + share * rows
    length = s.momentum_square.lerp_(square, share).minimum((1 - k.beta) * s.gradient_square)
    d = d * (rows + c.row_damping) ** -k.row_power * (length / usual).sqrt()

    # Weights that are too large for their input take larger steps, and decay faster. As the
    # input may be an outlier, that is by no more than the clip allows a gradient.
    units = k.scales.maximum((math.sqrt(w.shape[2]) * w.abs()).clamp(max=1))
    change = k.gain * size * units * d.nan_to_num(0).where(free, ahead) / rms
    noise = (square / s.gradient_square).minimum(fresh) * gap.clamp(max=c.memory)
    boost = (units / k.scales).clamp(max=math.sqrt(c.memory))
    decay = c.decay * k.decay * (k.rate * size) ** 2 * noise * boost

    for old, new in (s.momentum, m), (s.previous, w), (s.row_square, rows), (s.row_steps, s.steps):
        old.copy_(new.where(active, old))
    return change.where(active, 0), decay.where(free, 0)


def adam_step(w: Tensor, g: Tensor, s: dict[str, Tensor], beta: float, c: Constants) -> Tensor:
    """Return Adam's step for a rate of one, with the same clip and a relative epsilon."""
    moves, clip, _ = _observe(_square(g), s["steps"], s["gradient_square"], c)
    g, steps, betas = g * clip, s["steps"], (beta, 1 - 1 / c.memory)
    fresh, share = (((1 - b) / (1 - b**steps)).where(steps > 1, 1) for b in betas)
    spread = s["square"].lerp_(g * g, share * moves).sqrt()
    spread += c.adam_epsilon * (s["gradient_square"] / g.numel()).sqrt()
    m = _unless_stale(s["momentum"].lerp(g, fresh), g, w, c.stale * spread)
    s["momentum"].copy_(m.where(moves, s["momentum"]))
    return (m / spread).where(moves, 0)


def _observe(square: Tensor, steps: Tensor, usual: Tensor, c: Constants) -> tuple[Tensor, ...]:
    """Count a gradient, and add it to the ``usual`` square.

    Returns whether it is not zero, the factor that clips it, and its share in running averages.
    An event that comes once in ``n`` steps has at most ``n`` times the mean square. So the clip
    spares all that are common enough for the memory to hold.
    """
    moves, ratio = square > 0, (c.haste * (steps + 1)).clamp(max=c.memory)
    # The very first has nothing to be clipped at. If the second shows it up, it is forgotten.
    steps.masked_fill_(moves & (steps == 1) & (ratio * square < usual), 0).add_(moves)
    kept = square.minimum(ratio * usual).where(usual > 0, square)
    share = moves * (c.haste / (steps + c.haste - 1)).clamp(1 / c.memory, 1)
    usual.lerp_(kept, share)
    return moves, (kept / square).nan_to_num(0).sqrt(), share


def _square(matrices: Tensor) -> Tensor:
    return matrices.square().sum((1, 2), keepdim=True)


def _cosine(a: Tensor, b: Tensor) -> Tensor:
    dot = (a * b).sum((1, 2), keepdim=True)
    return (dot / _square(a).sqrt() / _square(b).sqrt()).nan_to_num(0, 0, 0)


def _unless_stale(m: Tensor, g: Tensor, w: Tensor, least: Tensor) -> Tensor:
    """End the momentum of a masked entry: at once if it is pruned, and else once it has faded."""
    return m.where((g != 0) | ((w != 0) & (m.abs() >= least)), 0)
