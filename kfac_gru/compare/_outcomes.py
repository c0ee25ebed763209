"""What one optimizer did on one task, and its summary over seeds."""

import math
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

from ._curve import Curve
from ._optimizers import REFERENCE
from ._search import Hit, Point, best_point, neighbours
from ._timing import Cost

Row = dict[str, Any]
MEASURES = ("loss", "steps", "steps_ratio", "seconds", "seconds_ratio", "step_ms", "stock_ratio")
RATIOS = ("steps_ratio", "seconds_ratio", "stock_ratio")


@dataclass(frozen=True)
class Trial:
    """One seed: the run with the full budget, and the earliest hit of the target, if any."""

    seed: int
    target: float
    full: Curve
    hit: Hit | None


@dataclass
class Outcome:
    """The tuning, the trials and the cost of one optimizer on one task."""

    task: str
    optimizer: str
    grid: dict[Point, Curve]
    trials: list[Trial] = field(default_factory=list)
    cost: Cost = field(init=False)
    stock_cost: Cost = field(init=False)  # Only the reference is timed without the kernels.

    @property
    def point(self) -> Point | None:
        return best_point(self.grid) if self.grid else None


def summarize(outcomes: list[Outcome]) -> list[Row]:
    """A row for each outcome. A missed target counts as infinite, and is reported as ``None``."""
    references = {o.task: o for o in outcomes if o.optimizer == REFERENCE}
    return [_row(outcome, references[outcome.task]) for outcome in outcomes]


def geometric_means(rows: list[Row]) -> list[Row]:
    """Each optimizer's median ratios averaged over tasks; ``None`` if one of them is missing."""
    means = []
    for optimizer in dict.fromkeys(row["optimizer"] for row in rows):
        mean = {"optimizer": optimizer}
        for measure in RATIOS:
            ratios = [row[measure] for row in rows if row["optimizer"] == optimizer]
            mean[measure] = None if None in ratios else geometric_mean(ratios)
        means.append(mean)
    return means


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _row(outcome: Outcome, reference: Outcome) -> Row:
    trials, point = outcome.trials, outcome.point
    untried = [near for near in neighbours(point) if near not in outcome.grid] if point else []
    row: Row = {
        "task": outcome.task,
        "optimizer": outcome.optimizer,
        "rate": point.rate if point else None,
        "rate_at_edge": any(point and near.rate != point.rate for near in untried),
        "seeds": len(trials),
        "reached": sum(trial.hit is not None for trial in trials),
        "diverged": sum(trial.full.diverged for trial in trials),
    }
    seeds = [_measures(outcome, reference, seed) for seed in range(len(trials))]
    for measure in MEASURES:
        values = [seed.get(measure, math.inf) for seed in seeds] or [math.inf]
        row[measure] = finite(median(values))
        row[f"{measure}_min"] = finite(min(values))
        row[f"{measure}_max"] = finite(max(values))
    # After the released columns, which keep their places in the CSV.
    row["weight_decay"] = point.decay if point else None
    row["decay_at_edge"] = any(point and near.decay != point.decay for near in untried)
    return row


def _measures(outcome: Outcome, reference: Outcome, seed: int) -> dict[str, float]:
    trial, theirs = outcome.trials[seed], reference.trials[seed].hit
    values = {"loss": trial.full.best}
    if trial.full.steps:
        values["step_ms"] = 1000 * outcome.cost(trial.full.steps[-1]) / trial.full.steps[-1]
    if trial.hit is not None and theirs is not None:
        values["steps"] = trial.hit.steps
        values["seconds"] = seconds = outcome.cost(trial.hit.steps)
        values["steps_ratio"] = trial.hit.steps / theirs.steps
        values["seconds_ratio"] = seconds / reference.cost(theirs.steps)
        values["stock_ratio"] = seconds / reference.stock_cost(theirs.steps)
    return values
