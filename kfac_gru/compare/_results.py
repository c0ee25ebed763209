"""The result of a comparison, in each of its formats."""

import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import _tables
from ._curve import Curve
from ._outcomes import Outcome, Trial, finite, geometric_means, summarize
from ._plot import plot_outcomes
from ._timing import Cost


class Comparison:
    """What `compare` returns. ``str()`` of it gives Markdown tables."""

    def __init__(self, settings: dict[str, Any], outcomes: list[Outcome]) -> None:
        self._settings, self._outcomes = settings, outcomes

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One flat summary for each task and optimizer, with the columns of `to_csv`."""
        return summarize(self._outcomes)

    def __str__(self) -> str:
        heading = ", ".join(f"{name} {value}" for name, value in self._settings.items())
        measured = any(outcome.trials for outcome in self._outcomes)
        tables = _tables.results(self.rows) if measured else _tables.grids(self._outcomes)
        notes = _tables.notes(self._settings, [o.optimizer for o in self._outcomes])
        return "\n\n".join([heading, tables, *notes])

    def to_csv(self) -> str:
        """`rows` as CSV, with an empty cell for ``None``."""
        return _tables.as_csv(self.rows)

    def to_json(self) -> str:
        """The settings, geometric means and `rows`, each with its grid and its curves."""
        rows = self.rows
        for row, outcome in zip(rows, self._outcomes, strict=True):
            row["grid"] = [
                {
                    "rate": p.rate,
                    "weight_decay": p.decay,
                    "loss": finite(c.score),
                    "steps": c.reach(c.best),
                }
                for p, c in sorted(outcome.grid.items())
            ]
            row["trials"] = [_trial(trial, outcome.cost) for trial in outcome.trials]
        report = {
            "settings": self._settings,
            "geometric_means": geometric_means(rows),
            "rows": rows,
        }
        return json.dumps(report, allow_nan=False) + "\n"

    def plot(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Draw loss against steps and seconds in ``TASK.png`` for each task; return the paths."""
        paths = []
        for task in dict.fromkeys(outcome.task for outcome in self._outcomes if outcome.trials):
            paths.append(Path(folder) / f"{task}.png")
            plot_outcomes([o for o in self._outcomes if o.task == task], paths[-1])
        return paths


def _trial(trial: Trial, cost: Cost) -> dict[str, Any]:
    def timed(curve: Curve) -> dict[str, Any]:
        return {**asdict(curve), "seconds": [cost(step) for step in curve.steps]}

    hit = trial.hit
    return {
        "seed": trial.seed,
        "target": finite(trial.target),
        "curve": timed(trial.full),
        "hit": hit and {**hit._asdict(), "seconds": cost(hit.steps), "curve": timed(hit.curve)},
    }
