"""The result of a comparison, in each of its formats."""

import csv
import io
import json
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from . import _tables
from ._outcomes import Outcome, Trial, finite, geometric_means, summarize
from ._plot import plot_outcomes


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
        return f"{heading}\n\n{tables}"

    def to_csv(self) -> str:
        """`rows` as CSV, with an empty cell for ``None``."""
        rows, text = self.rows, io.StringIO()
        writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
        return text.getvalue()

    def to_json(self) -> str:
        """The settings, geometric means and `rows`, each with its rate grid and its curves."""
        rows = self.rows
        for row, outcome in zip(rows, self._outcomes, strict=True):
            row["grid"] = [{"rate": r, "loss": finite(x)} for r, x in sorted(outcome.grid.items())]
            row["trials"] = [_trial(trial) for trial in outcome.trials]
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


def _trial(trial: Trial) -> dict[str, Any]:
    hit = trial.hit
    return {
        "seed": trial.seed,
        "target": finite(trial.target),
        "curve": asdict(trial.full),
        "hit": None if hit is None else {**hit._asdict(), "curve": asdict(hit.curve)},
    }
