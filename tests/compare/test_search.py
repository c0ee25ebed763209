import math

import pytest

from kfac_gru.compare._search import MOST_RATES, best_rate, budgets, earliest_hit, tune
from kfac_gru.compare._train import Curve


def ending_at(loss, diverged=False):
    return Curve([1], [1.0], [loss], diverged)


@pytest.mark.parametrize(
    ("best", "rates"), [(1, [0.5, 1, 2]), (4, [0.5, 1, 2, 4, 8]), (0.5, [0.25, 0.5, 1, 2])]
)
def test_grid_grows_until_its_best_is_inside(best, rates):
    grid = tune(lambda rate: ending_at(abs(math.log(rate / best))), 1.0)
    assert sorted(grid) == rates
    assert best_rate(grid) == best


def test_grid_walks_down_out_of_divergence():
    grid = tune(lambda rate: ending_at(-rate, diverged=rate > 0.2), 1.0)
    assert best_rate(grid) == 0.125
    assert min(grid) == 0.0625


def test_grid_is_bounded():
    assert len(tune(lambda rate: ending_at(1 / rate), 1.0)) == MOST_RATES


def test_ladder_stops_at_the_first_miss_and_keeps_the_earliest_hit():
    curves = {
        100: Curve([50, 100], [5.0, 10.0], [2.0, 0.5]),
        70: Curve([35, 70], [3.5, 7.0], [1.0, 0.6]),
        50: Curve([25, 50], [2.5, 5.0], [2.0, 0.9]),
        40: Curve([20, 40], [2.0, 4.0], [2.0, 1.1]),
    }
    hit = earliest_hit(curves.__getitem__, budgets(100, "linear"), target=1.0)
    assert (hit.steps, hit.seconds, hit.budget) == (35, 3.5, 70)
    assert earliest_hit(curves.__getitem__, budgets(100, "linear"), target=0.1) is None


def test_ladder_goes_on_past_a_long_run_that_overfits():
    losses = {100: 1.2, 70: 1.1, 50: 0.9, 40: 1.3}
    curves = {steps: Curve([steps], [1.0], [loss]) for steps, loss in losses.items()}
    assert earliest_hit(curves.__getitem__, budgets(100, "linear"), target=1.0).steps == 50


def test_budgets():
    assert budgets(100, "linear") == [100, 70, 50, 40, 30, 20]
    assert budgets(2, "linear") == [2, 1]
    assert budgets(100, "constant") == [100]
