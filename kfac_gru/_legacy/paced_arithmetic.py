"""The arithmetic of ``"whitened"``, ``"tempered"`` and ``"balanced"``."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.linalg import vector_norm


class Constants(NamedTuple):
    """A rule's numbers. ``balanced.py`` says what each is for."""

    base_rate: float
    memory: float
    spike: float
    fade: float
    least_anneal: float
    scheduled_age: float
    anneal_steps: float
    decay: float
    first_pace: float
    most_pace: float
    warm_steps: float
    steady: float
    bounce: float
    calming: float
    longest_gap: float
    row_damping: float
    decay_fades: bool
    decay_tapers: bool


#: A gate's state: its steps so far, its gradient's running norm and slow mean square, the highest
#: rate that it has had, its pace, its last rate, and how far it has annealed. While the model
#: bounces, the pace is stored as minus the calm, so that all rules' checkpoints have one layout.
TREND = ("count", "level", "square", "peak_rate", "pace", "rate", "age")


@dataclass(eq=False)
class Slot:
    """A weight or a bias, seen as ``[rows, columns]``, with its state and this step's inputs.

    Attributes:
        square: the running squares of a parameter that follows Adam.
        visited: for each row of a block's weight, its gate's count when it last had a gradient.
            No other slot has a built-in decay.
        scale: multiplies its step.
    """

    weight: Tensor
    mean: Tensor
    square: Tensor | None
    visited: Tensor | None
    rows: int
    scale: float
    grad: Tensor | None = None
    rate: Any = 0.0
    momentum: float = 0.0
    weight_decay: float = 0.0


@dataclass(eq=False)
class Unit:
    """A block's weight and bias, or a parameter that has no block.

    Attributes:
        trend, gain: ``[gates, len(TREND)]`` and ``[gates]``.
        votes: whether its gates have a say in the first pace.
        shrinkage: multiplies the built-in decay.
        row_square: each row's running square of the gradient, if those stand in for a diagonal
            left factor. They are taken to the power ``-row_power``.
    """

    slots: list[Slot]
    trend: Tensor
    gain: Tensor
    votes: bool
    shrinkage: float
    row_square: Tensor | None = None
    row_power: float = 0.0

    @property
    def gates(self) -> int:
        return len(self.trend)

    def arrange(self, slot: Slot, values: Tensor) -> Tensor:
        """Shape a slot's values as ``[gates, rows, columns]``."""
        return values.reshape(self.gates, slot.rows // self.gates, -1)

    def join(self, read: Callable[[Slot], Tensor]) -> Tensor:
        """Put the slots' values side by side, so that a bias is the last column."""
        return torch.cat([self.arrange(slot, read(slot)) for slot in self.slots], 2)


Whiten = Callable[[dict[Unit, Tensor]], dict[Unit, Tensor]]


def _norm(matrices: Tensor) -> Tensor:
    return vector_norm(matrices, dim=(1, 2), keepdim=True)  # type: ignore[no-any-return]


class _Gates:
    """One unit on its way through a step. Each number of a gate is ``[gates, 1, 1]``."""

    def __init__(self, unit: Unit, live: float | Tensor) -> None:
        self.unit, self.live = unit, live
        grad = unit.join(lambda s: torch.zeros_like(s.mean) if s.grad is None else s.grad)
        self.grad = grad.where(live > 0, 0) if isinstance(live, Tensor) else grad
        self.weight = unit.join(lambda slot: slot.weight).to(grad)
        self.mean = unit.join(lambda slot: slot.mean)
        self.widths = [slot.mean.numel() // slot.rows for slot in unit.slots]
        self.norm = _norm(self.grad)
        self.moves = self.norm > 0
        # A row with no gradient is left alone, so that a sparse table steps as a dense one does.
        parts = self.grad.split(self.widths, 2)
        self.rows = torch.cat([g.any(2, keepdim=True).expand_as(g) for g in parts], 2) & self.moves
        self.entries = (self.grad != 0).sum((1, 2), keepdim=True).clamp_min(1).to(grad)
        dot = (self.grad * self.mean).sum((1, 2), keepdim=True)
        cosine = (dot / self.norm / _norm(self.mean * self.rows)).nan_to_num(0, 0, 0).clamp(-1, 1)
        self.cosine = cosine
        self.cosines, self.votes = (cosine * unit.votes).sum(), (self.moves * unit.votes).sum()

    def settle(self, c: Constants, common: Tensor, votes: Tensor) -> None:
        """Advance the trend, and set the size of the step and of the decay, for a rate of one."""
        unit, first, norm = self.unit, self.unit.slots[0], self.norm
        before = unit.trend.unsqueeze(2)
        count, level, square, peak, pace, last_rate, age = before.split(1, 1)
        count = count + 1
        level = level.where(level > 0, norm)
        kept = torch.minimum(norm, c.spike * level)
        level = level.lerp(kept, 0.1)
        square = square.lerp(kept * kept, (1 / count).clamp_min(1 / c.memory))
        rate = torch.zeros_like(peak) + _rate(first, peak)
        peak = torch.maximum(peak, rate)
        bold = (peak / c.base_rate).clamp_max(1)
        ages = (count > 1) & ((age < c.scheduled_age) | (rate == last_rate))
        age = age + ages * bold * bold / c.anneal_steps

        guide = self.cosine.where(self.cosine * self.cosine.abs() > c.steady, common)
        calm = (pace.abs() * (c.calming * (guide + c.bounce)).exp()).clamp(1 / c.most_pace, 1)
        calm = calm.where((pace < 0) | (pace == 1), 1)
        pace = self._follow(c, pace.where(pace >= 0, 1), count, common, votes)
        pace = pace.where(calm == 1, -calm)
        after = torch.cat([count, level, square, peak, pace, rate, age], 1).where(
            self.moves, before
        )
        unit.trend.copy_(after.squeeze(2))

        anneal = (1 + age).rsqrt().clamp_min(c.least_anneal)
        fade = (c.fade * norm / square.sqrt()).clamp_max(1)
        gain = unit.gain.view(-1, 1, 1)
        if first.square is None:
            gain = gain * (unit.trend[:, 1].mean() / level).clamp_max(50).sqrt()
        else:
            gain = (gain / bold).clamp_max(1)
        self.count, self.clip, self.rms = count, kept / norm, kept / self.entries.sqrt()
        self.usual = level * level * (1 - 0.99**count) * sum(self.widths) / self.entries
        fresh = (1 - first.momentum**calm).where(calm < 1, 1 - first.momentum)  # Not rounded twice.
        self.fresh = (1 / count).clamp_min(fresh)
        self.size = pace.where(calm == 1, calm.sqrt()) * anneal * fade * gain
        self.decay = pace.abs().clamp_max(1) * anneal * c.decay * (fade if c.decay_fades else 1)
        if c.decay_tapers:
            self.decay = self.decay * (rate / peak).nan_to_num(0)

    def _follow(
        self, c: Constants, pace: Tensor, count: Tensor, common: Tensor, votes: Tensor
    ) -> Tensor:
        """Return the next pace of a gate that is not being calmed."""
        floor = (c.first_pace + (count - 1) / c.warm_steps).clamp_max(1)
        floor = floor.where((pace < 1) & (votes > 0), 1)
        cosine = self.cosine.where(floor == 1, common)
        push = 2 * (cosine * cosine.abs() - c.steady * (floor == 1).to(floor))
        pace = pace.clamp_min(floor)
        raised = torch.where(pace < 1, (pace * (1 + 2 * push)).clamp_max(1), pace + 2 * push)
        pace = torch.where(push > 0, raised, pace / (1 - push))
        return pace.clamp_min(floor).clamp_max(c.most_pace)

    def look_ahead(self) -> Tensor:
        """Advance the momentum, and return Nesterov's, or else Adam's direction."""
        first = self.unit.slots[0]
        fresh, grad = self.fresh, self.grad * self.clip
        mean = self.mean.lerp(grad, fresh)
        mean = mean.where((self.grad != 0) | (mean.abs() >= 1e-4 * self.rms), 0)
        self.mean = mean.where(self.rows, self.mean)
        for slot, part in zip(self.unit.slots, self.mean.split(self.widths, 2), strict=True):
            slot.mean.copy_(part.reshape(slot.mean.shape))
        if (rows := self.unit.row_square) is not None and first.visited is not None:
            before, visited = (self.unit.arrange(first, t) for t in (rows, first.visited))
            energy = grad[..., : self.widths[0]].square().sum(2, keepdim=True)
            after = 0.99 ** (self.count - visited) * before + 0.01 * energy
            rows.copy_(after.where(self.rows[..., :1], before).flatten())
        if first.square is None:
            return mean.lerp(grad, fresh).where(self.rows & (self.weight != 0), 0)
        before = self.unit.arrange(first, first.square)
        square = before.lerp(grad * grad, (1 / self.count).clamp_min(0.01)).where(self.rows, before)
        first.square.copy_(square.reshape(first.square.shape))
        return mean / (square.sqrt() + 1e-6 * self.rms)

    def apply(self, c: Constants, direction: Tensor) -> None:
        """Decay the weights, and move them along ``direction``."""
        unit, pruned = self.unit, self.weight == 0
        still = ~self.rows | ((pruned | (self.mean == 0)) & (self.grad == 0))
        if unit.row_square is not None:
            squares = unit.arrange(unit.slots[0], unit.row_square) / self.usual
            direction = direction * (squares + c.row_damping).pow(-unit.row_power)
        if unit.slots[0].square is None:
            direction = direction * (self.entries.sqrt() / _norm(direction * self.rows))
            # Whatever holds a weight at zero would undo a step that others had counted on.
            direction = torch.where(pruned, self.grad.sign(), direction.nan_to_num(0, 0, 0))
        parts = (t.split(self.widths, 2) for t in (self.weight, direction, still, self.rows))
        for slot, weight, u, fixed, rows in zip(unit.slots, *parts, strict=True):
            if slot.grad is None:
                continue
            rate = _rate(slot, weight)
            start = weight
            moved = weight = weight * (1 - rate * slot.weight_decay * self.live)
            if slot.visited is not None:
                visited = unit.arrange(slot, slot.visited)
                gap = (self.count - visited).clamp(1, c.longest_gap)
                slot.visited.copy_(self.count.where(rows[..., :1], visited).flatten())
                moved = weight / (1 + rate * unit.shrinkage * self.decay * gap)
            moved = moved - rate * slot.scale * self.size * u
            # Another parameter on the same memory may have moved since this one was read.
            others = unit.arrange(slot, slot.weight).to(weight) - start
            slot.weight.copy_((weight.where(fixed, moved) + others).reshape(slot.weight.shape))


def _rate(slot: Slot, like: Tensor) -> Any:
    return slot.rate.to(like).reshape(()) if isinstance(slot.rate, Tensor) else slot.rate


def step(
    units: Sequence[Unit],
    c: Constants,
    live: float | Tensor,
    whiten: Whiten,
    poll: Tensor | None = None,
) -> Tensor:
    """Step ``units``, and return the poll: their summed cosines and votes, added to ``poll``."""
    gates = [_Gates(unit, live) for unit in units]
    polls = [torch.stack([own.cosines, own.votes.to(own.cosines)]) for own in gates]
    poll = torch.stack([part.to(polls[0]) for part in [*polls, poll] if part is not None]).sum(0)
    cosines, votes = poll
    for own in gates:
        own.settle(c, (cosines / votes.clamp_min(1)).to(own.norm), votes.to(own.norm))
    directions = {own.unit: own.look_ahead() for own in gates}
    directions |= whiten({u: d for u, d in directions.items() if u.slots[0].square is None})
    for own in gates:
        own.apply(c, directions[own.unit])
    return poll
