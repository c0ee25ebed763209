"""The two searches: for the best rate, and for the shortest budget that reaches a target."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ._train import Curve

MOST_RATES = 12
LADDER = (0.7, 0.5, 0.4, 0.3, 0.2)


class Hit(NamedTuple):
    """When a run with a schedule of `budget` steps first reached the target."""

    steps: int
    seconds: float
    budget: int
    curve: Curve


def tune(run: Callable[[float], Curve], first: float) -> dict[float, float]:
    """The best loss at each rate of a grid, grown by factors of 2 until its best is inside.

    A diverged run scores infinity, and ties go to the rate that was tried first.
    """
    grid: dict[float, float] = {}
    pending = [first, first / 2, first * 2]
    while pending and len(grid) < MOST_RATES:
        rate = pending.pop(0)
        curve = run(rate)
        grid[rate] = math.inf if curve.diverged else curve.best
        if not pending:
            best = best_rate(grid)
            if best == min(grid) or grid[best] == math.inf:
                pending = [min(grid) / 2]
            elif best == max(grid):
                pending = [best * 2]
    return grid


def best_rate(grid: dict[float, float]) -> float:
    return min(grid, key=grid.__getitem__)


def earliest_hit(run: Callable[[int], Curve], budgets: list[int], target: float) -> Hit | None:
    """Try falling `budgets`, and return the hit with the fewest steps.

    A miss ends the search, unless it is the best run yet: a long run can miss by overfitting.
    """
    hits, best = [], math.inf
    for budget in budgets:
        curve = run(budget)
        if reached := curve.reach(target):
            hits.append(Hit(*reached, budget, curve))
        elif curve.best >= best:
            break
        best = min(best, curve.best)
    return min(hits, key=lambda hit: hit.steps, default=None)


def budgets(steps: int, schedule: str) -> list[int]:
    """The full budget, then the shorter ones that a schedule may be fitted to."""
    fractions = () if schedule == "constant" else LADDER
    return sorted({steps, *(max(1, round(steps * f)) for f in fractions)}, reverse=True)
