"""What one optimizer did on one task, and its summary over seeds."""

import math
from dataclasses import dataclass, field
from statistics import geometric_mean, median
from typing import Any

from ._optimizers import REFERENCE
from ._search import Hit
from ._train import Curve

Row = dict[str, Any]
MEASURES = ("loss", "steps", "steps_ratio", "seconds", "seconds_ratio", "step_ms")


@dataclass(frozen=True)
class Trial:
    """One seed: the run with the full budget, and the earliest hit of the target, if any."""

    seed: int
    target: float
    full: Curve
    hit: Hit | None


@dataclass(frozen=True)
class Outcome:
    """The rate grid and the trials of one optimizer on one task."""

    task: str
    optimizer: str
    rate: float | None
    grid: dict[float, float]
    trials: list[Trial] = field(default_factory=list)


def summarize(outcomes: list[Outcome]) -> list[Row]:
    """A row for each outcome. A missed target counts as infinite, and is reported as ``None``."""
    references = {o.task: o for o in outcomes if o.optimizer == REFERENCE}
    return [_row(outcome, references[outcome.task]) for outcome in outcomes]


def geometric_means(rows: list[Row]) -> list[Row]:
    """Each optimizer's median ratios averaged over tasks; ``None`` if one of them is missing."""
    means = []
    for optimizer in dict.fromkeys(row["optimizer"] for row in rows):
        mean = {"optimizer": optimizer}
        for measure in ("steps_ratio", "seconds_ratio"):
            ratios = [row[measure] for row in rows if row["optimizer"] == optimizer]
            mean[measure] = None if None in ratios else geometric_mean(ratios)
        means.append(mean)
    return means


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _row(outcome: Outcome, reference: Outcome) -> Row:
    trials, grid = outcome.trials, outcome.grid
    row: Row = {
        "task": outcome.task,
        "optimizer": outcome.optimizer,
        "rate": outcome.rate,
        "rate_at_edge": bool(grid) and not min(grid) < (outcome.rate or 0) < max(grid),
        "seeds": len(trials),
        "reached": sum(trial.hit is not None for trial in trials),
        "diverged": sum(trial.full.diverged for trial in trials),
    }
    seeds = [_measures(*pair) for pair in zip(trials, reference.trials, strict=True)]
    for measure in MEASURES:
        values = [seed.get(measure, math.inf) for seed in seeds] or [math.inf]
        row[measure] = finite(median(values))
        row[f"{measure}_min"] = finite(min(values))
        row[f"{measure}_max"] = finite(max(values))
    return row


def _measures(trial: Trial, reference: Trial) -> dict[str, float]:
    values = {"loss": trial.full.best}
    if trial.full.steps:
        values["step_ms"] = 1000 * trial.full.seconds[-1] / trial.full.steps[-1]
    if trial.hit is not None and reference.hit is not None:
        values["steps"] = trial.hit.steps
        values["seconds"] = trial.hit.seconds
        values["steps_ratio"] = trial.hit.steps / reference.hit.steps
        values["seconds_ratio"] = trial.hit.seconds / reference.hit.seconds
    return values
