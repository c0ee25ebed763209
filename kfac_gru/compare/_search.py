"""The searches: for the best settings, and for the shortest budget that reaches a target."""

import math
from collections.abc import Callable
from functools import cache, partial
from typing import NamedTuple

from ._curve import Curve

DECAYS = (0.0, 0.01, 0.03, 0.1, 0.3, 1.0, 3.0)
MOST_RUNS = 16
_TENTHS, _MOST_TENTHS = 10, 15
_COARSE_TENTHS = 3  # Up to here, a tenth is a third of the budget or more.
_RUNG, _MOST_DESCENT = 2**0.25, 10
_OVERFITS = 4  # Once so many of the longest runs have overfitted, a longer one would too.


class Point(NamedTuple):
    """A rate, and a weight decay for an optimizer that has it tuned."""

    rate: float
    decay: float | None = None


class Hit(NamedTuple):
    """After how many `steps` a run with a schedule of `budget` steps reached the target."""

    steps: int
    budget: int
    curve: Curve


def neighbours(point: Point) -> list[Point]:
    """Twice and half the rate, then the next decay up and the next down."""
    rate, decay = point
    points = [Point(rate * 2, decay), Point(rate / 2, decay)]
    if decay is not None:
        above, below = [d for d in DECAYS if d > decay], [d for d in DECAYS if d < decay]
        points += [Point(rate, d) for d in above[:1] + below[-1:]]
    return points


def tune(run: Callable[[Point], Curve], first: Point, most: int = MOST_RUNS) -> dict[Point, Curve]:
    """The run at each point tried, on a walk from `first` until no neighbour is better.

    A move that helped is repeated first. A diverged run scores infinity, and ties go to the point
    that was tried first.
    """
    grid: dict[Point, Curve] = {}
    point, came_from = first, first
    while len(grid) < most:
        before = best_point(grid) if grid else first
        grid[point] = run(point)
        best = best_point(grid)
        if best != before:
            came_from = before
        pending = [near for near in neighbours(best) if near not in grid]
        if grid[best].score == math.inf:
            pending = [Point(point.rate / 2, point.decay)]
        if not pending:
            break
        along_decay = came_from.decay != best.decay
        point = min(pending, key=lambda near: (near.decay != best.decay) != along_decay)
    return grid


def best_point(grid: dict[Point, Curve]) -> Point:
    return min(grid, key=lambda point: grid[point].score)


def earliest_hit(
    run: Callable[[int], Curve], steps: int, target: float, fitted: bool = True
) -> Hit | None:
    """The hit with the fewest steps, by bisection over 1 to 15 tenths of the budget `steps`.

    A shorter budget follows a hit, and also a miss that peaked early, since a long run can miss by
    overfitting. Unless the schedule is `fitted` to the budget, only the longest can add anything.
    """
    hits: list[Hit] = []
    curves: dict[float, Curve] = {}

    def is_enough(tenths: float) -> bool:
        budget = max(1, round(steps * tenths / _TENTHS))
        curve = curves[tenths] = run(budget)
        if reached := curve.reach(target):
            hits.append(Hit(reached, budget, curve))
        return bool(reached) or (curve.peaked_early and not hits)

    low, high = (0, _TENTHS) if is_enough(_TENTHS) else (_TENTHS, _MOST_TENTHS + 1)
    if not fitted and low:
        is_enough(_MOST_TENTHS)
    # The run that set the target has no margin, so the next budget down usually settles it.
    if fitted and curves[_TENTHS].best == target:
        low, high = (low, high - 1) if is_enough(high - 1) else (high - 1, high)
    while fitted and high - low > 1:
        middle = (low + high + 1) // 2
        low, high = (low, middle) if is_enough(middle) else (middle, high)
    if high <= _COARSE_TENTHS:
        is_enough(high - 0.5)
    return min(hits, key=lambda hit: hit.steps, default=None)


def shortest_run(
    run: Callable[..., Curve],
    target: float,
    guess: float,
    longest: int,
    point: Point | None,
    most: int,
) -> tuple[Point | None, Hit | None]:
    """The settings and the hit with the fewest steps, on a ladder of budgets below `longest`.

    `run` takes a point and ``steps``. From the rung nearest to `guess`, the search goes down while
    runs hit. At each miss it tunes, with `most` runs at most, so it ends on a rung where the target
    is missed by the best settings for that budget. Until there has been a hit, it
    then climbs, or descends from a run that overfits.
    """
    run, rung = cache(run), max(0, round(math.log(longest / guess, _RUNG)))
    best: tuple[Point | None, Hit] | None = None
    overfits: dict[int, bool] = {}  # For each rung that missed.
    deepest = rung + _MOST_DESCENT
    while rung >= 0 and (budget := round(longest / _RUNG**rung)):
        curve = run(point, steps=budget)
        # Until the first hit, tuning once for each doubling of the budget is enough.
        if point and most and not curve.reach(target) and (best or len(overfits) % 4 == 0):
            point = best_point(tune(partial(run, steps=budget), point, most))
            curve = run(point, steps=budget)
        if reached := curve.reach(target):
            if best is None or reached <= best[1].steps:
                best = point, Hit(reached, budget, curve)
            rung += 1
            continue
        overfits[rung] = curve.peaked_early and not curve.diverged
        top, bottom = min(overfits), max(overfits)
        may_climb = not all(overfits.get(top + below) for below in range(_OVERFITS))
        may_descend = (overfits[rung] or not may_climb) and bottom < deepest
        if best or not (may_climb or may_descend):
            break
        rung = bottom + 1 if may_descend else top - 1
    return best or (point, None)
