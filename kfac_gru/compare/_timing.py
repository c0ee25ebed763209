"""What steps cost, from runs that take short turns so that a drifting machine slows all alike."""

import gc
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ._task import Task
from ._train import Build, Conditions, Run

_TURN, _WARM_UP_STEPS, _FEWEST_STEPS = 10, 20, 200


@dataclass(frozen=True)
class Cost:
    """The seconds that a run had trained for after each number of `steps`, from zero on."""

    steps: Sequence[int]
    seconds: Sequence[float]

    def __call__(self, steps: int) -> float:
        """The seconds for a run's first `steps`.

        First steps can be dearer than the rest, so they count as they were measured. Steps beyond
        the measurement cost the mean of its second half.
        """
        last, middle = self.steps[-1], (len(self.steps) - 1) // 2
        steady = (self.seconds[-1] - self.seconds[middle]) / (last - self.steps[middle])
        return float(np.interp(steps, self.steps, self.seconds)) + max(steps - last, 0) * steady


def measure(task: Task, field: Sequence[tuple[Build, Conditions]]) -> list[Cost]:
    """Time the first fifth of a run, and at least 200 steps, for each of `field` in turns."""

    def start() -> list[Run]:
        return [Run(task, build, conditions, 0, task.steps) for build, conditions in field]

    for discarded in start():  # Pays for lazy imports, compilation and first allocations.
        discarded.advance(min(task.steps, _WARM_UP_STEPS))
    runs, total = start(), min(task.steps, max(_FEWEST_STEPS, task.steps // 5))
    gc.collect()  # A full collection that is due would cost one run as much as a hundred steps.
    marks = [{0: 0.0} for _ in runs]
    for stop in [*range(_TURN, total, _TURN), total]:
        for run, mark in zip(runs, marks, strict=True):
            run.advance(stop)
            mark[run.step] = run.seconds
    return [Cost(list(mark), list(mark.values())) for mark in marks]
