"""What steps cost, from runs that take short turns so that a drifting machine slows all alike."""

import gc
import math
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ._task import Task
from ._train import Build, Conditions, Run

_TURN, _WARM_UP_STEPS, _FEWEST_STEPS = 10, 20, 200


@dataclass(frozen=True)
class Cost:
    """The seconds that a run had trained for after each number of `steps`, from zero on.

    Attributes:
        bytes, messages: The payload and the collectives of a mean step, if they were counted.
    """

    steps: Sequence[int]
    seconds: Sequence[float]
    bytes: float = 0
    messages: float = 0

    def __call__(self, steps: int) -> float:
        """The seconds for a run's first `steps`.

        First steps can be dearer than the rest, so they count as they were measured. Steps beyond
        the measurement cost the mean of its second half.
        """
        last, middle = self.steps[-1], (len(self.steps) - 1) // 2
        steady = (self.seconds[-1] - self.seconds[middle]) / (last - self.steps[middle])
        return float(np.interp(steps, self.steps, self.seconds)) + max(steps - last, 0) * steady

    def on_link(self, steps: int, ranks: int, gigabits: float, latency: float) -> float:
        """Add a sum by halving and doubling, with no overlap and no rank that lags."""
        sending = 2 * (ranks - 1) / ranks * self.bytes * 8e-9 / gigabits
        waiting = 2 * math.ceil(math.log2(ranks)) * self.messages * latency
        return self(steps) + steps * (sending + waiting)


def in_turns(
    contenders: Sequence[Callable[[int], Iterable[Callable[[], object]]]],
    turns: Iterable[int],
    wait: Callable[[], object] = tuple,
) -> list[list[float]]:
    """Return the seconds of each contender in each turn. Every benchmark is timed by this.

    Args:
        contenders: Each takes a turn's number, and gives the functions to time. Whatever it does
            itself, such as making a batch, is off the clock.
        turns: The numbers.
        wait: Returns once the device, or the other ranks, have finished.
    """

    def seconds(work: Callable[[], object]) -> float:
        wait()
        start = time.perf_counter()
        work()
        wait()
        return time.perf_counter() - start

    rounds = [[sum(map(seconds, own(turn)), 0.0) for own in contenders] for turn in turns]
    return [list(own) for own in zip(*rounds, strict=True)]


def measure(task: Task, field: Sequence[tuple[Build, Conditions]]) -> list[Cost]:
    """Time the first fifth of a run, and at least 200 steps, for each of `field` in turns.

    Each result maps a number of steps to their seconds.
    """

    def start() -> list[Run]:
        return [Run(task, build, conditions, 0, task.steps) for build, conditions in field]

    for discarded in start():  # Pays for lazy imports, compilation and first allocations.
        discarded.advance(min(task.steps, _WARM_UP_STEPS))
    runs, total = start(), min(task.steps, max(_FEWEST_STEPS, task.steps // 5))
    gc.collect()  # A full collection that is due would cost one run as much as a hundred steps.
    stops = [*range(_TURN, total, _TURN), total]
    times = in_turns([run.turns for run in runs], stops, field[0][1].ranks.synchronize)
    steps = ([0, *(stop for stop in stops if stop <= run.step)] for run in runs)
    pairs = zip(steps, times, strict=True)
    return [Cost(own, np.cumsum([0, *turns])[: len(own)].tolist()) for own, turns in pairs]
