"""One optimizer's steps at each batch size, and what follows from them for other sizes."""

import math
from dataclasses import dataclass
from statistics import median
from typing import NamedTuple

import numpy as np

from ._search import Point
from ._timing import Cost


class Stage(NamedTuple):
    """One batch size: the tuned settings, and each seed's steps to its target, if it got there."""

    batch: int
    point: Point | None
    hits: list[int | None]

    @property
    def steps(self) -> float:
        return median(hit or math.inf for hit in self.hits)


class Fit(NamedTuple):
    """``steps = least_steps + least_examples / batch``, after McCandlish et al., 2018."""

    least_steps: float
    least_examples: float

    @property
    def critical_batch(self) -> float:
        """The size at which a run takes twice the least steps and twice the least examples."""
        return self.least_examples / self.least_steps if self.least_steps else math.inf

    def steps(self, batch: float) -> float:
        return self.least_steps + self.least_examples / batch


@dataclass(frozen=True)
class Scaling:
    """One optimizer on one task. `cost` is that of a rank with the smallest batch."""

    task: str
    optimizer: str
    targets: list[float]
    stages: list[Stage]
    cost: Cost | None = None

    @property
    def reached(self) -> list[Stage]:
        return [stage for stage in self.stages if math.isfinite(stage.steps)]

    def is_measured(self, batch: float) -> bool:
        """Whether `batch` lies within the sizes that reached the target."""
        return bool(self.reached) and self.reached[0].batch <= batch <= self.reached[-1].batch

    @property
    def fit(self) -> Fit | None:
        """The curve with the least relative error, if two or more sizes reached the target."""
        if len(reached := self.reached) < 2:
            return None
        terms = np.array([[1 / s.steps, 1 / s.batch / s.steps] for s in reached])
        best = np.linalg.lstsq(terms, np.ones(len(terms)), rcond=None)[0]
        if best.min() < 0:  # Then the other term is fitted alone.
            best = (best > 0) * terms.sum(0) / np.square(terms).sum(0)
        return Fit(*best.tolist())

    def seconds(self, ranks: int, gigabits: float, latency: float) -> float:
        """A model of the time to the target, where every rank has the smallest batch."""
        if (fit := self.fit) is None or self.cost is None:
            return math.inf
        batch = ranks * self.stages[0].batch
        if min(self.stages, key=lambda s: abs(math.log(s.batch / batch))) not in self.reached:
            return math.inf
        steps = math.ceil(fit.steps(batch))
        return self.cost.on_link(steps, ranks, gigabits, latency)
