import math

import pytest

from kfac_gru.compare._curve import Curve
from kfac_gru.compare._search import MOST_RUNS, Point, best_point, earliest_hit, tune


def ending_at(loss, steps=1, diverged=False):
    return Curve([steps], [loss], diverged, annealed=True)


@pytest.mark.parametrize(
    ("best", "rates"), [(1, [0.5, 1, 2]), (4, [1, 2, 4, 8]), (0.5, [0.25, 0.5, 1, 2])]
)
def test_the_search_goes_on_until_its_best_is_inside(best, rates):
    grid = tune(lambda point: ending_at(abs(math.log(point.rate / best))), Point(1.0))
    assert sorted(point.rate for point in grid) == rates
    assert best_point(grid).rate == best


def test_rate_and_decay_are_both_tuned():
    def run(point):
        return ending_at(math.log(point.rate / 0.25) ** 2 + abs(point.decay - 0.3))

    assert best_point(tune(run, Point(1.0, 0.01))) == (0.25, 0.3)


def test_the_search_walks_down_out_of_divergence():
    grid = tune(lambda point: ending_at(-point.rate, diverged=point.rate > 0.2), Point(1.0))
    assert (best_point(grid).rate, min(grid).rate) == (0.125, 0.0625)


def test_the_search_is_bounded():
    assert len(tune(lambda point: ending_at(1 / point.rate), Point(1.0))) == MOST_RUNS


def test_a_lucky_dip_counts_for_nothing():
    curve = Curve([1, 2, 3, 4, 5], [3.0, 0.5, 2.0, 1.0, 0.9])
    assert (curve.best, curve.reach(1.0), curve.reach(0.9)) == (1.0, 4, None)
    curve.annealed = True  # Nothing would move any more, so the last loss holds.
    assert (curve.best, curve.reach(0.9)) == (0.9, 5)


@pytest.mark.parametrize("needed", [5, 15, 25, *range(10, 160, 10), 999])
def test_budgets_are_tenths_or_short_halves_and_go_above_one(needed):
    hit = earliest_hit(lambda steps: ending_at(needed / steps, steps), 100, target=1.0)
    assert (hit and hit.steps) == (needed if needed <= 150 else None)


def test_a_long_run_that_overfits_leads_to_shorter_ones():
    def run(steps):
        if steps > 50:
            return Curve([steps // 2, steps * 3 // 4, steps], [1.1, 1.2, 1.3], annealed=True)
        return ending_at(39 / steps, steps)

    assert earliest_hit(run, 100, target=1.0).steps == 40
