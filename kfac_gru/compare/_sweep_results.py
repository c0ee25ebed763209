"""The result of a sweep, in each of its formats."""

import json
import math
import os
from pathlib import Path
from typing import Any

from . import _tables
from ._outcomes import Row, finite
from ._plot import plot_scaling
from ._scaling import Scaling

_RANKS = [2**power for power in range(9)]
_LEGEND = (
    "Steps to one loss, adamw's best at the smallest batch; median (range) over seeds. "
    "Beyond its critical batch, an optimizer gains little from a larger one; "
    "a figure with ~ is above the sizes that were measured."
)


class Sweep:
    """What `sweep` returns. ``str()`` of it gives Markdown tables."""

    def __init__(
        self, settings: Row, results: list[Scaling], gigabits: float | None, latency: float
    ) -> None:
        self._settings, self._results = settings, results
        self._gigabits, self._latency = gigabits, latency

    @property
    def rows(self) -> list[dict[str, Any]]:
        """One flat summary for each task, optimizer and batch size, as in `to_csv`."""
        return [row for scaling in self._results for row in _rows(scaling)]

    @property
    def estimates(self) -> list[dict[str, Any]]:
        """The modelled ``seconds`` for each ``task``, ``optimizer`` and number of ``ranks``."""
        return [
            {
                "task": scaling.task,
                "optimizer": scaling.optimizer,
                "ranks": ranks,
                "seconds": finite(scaling.seconds(ranks, self._gigabits, self._latency)),
                "bytes_a_step": round(scaling.cost.bytes),
                "extrapolated": not scaling.is_measured(ranks * scaling.stages[0].batch),
            }
            for scaling in self._results
            if scaling.cost and self._gigabits
            for ranks in _RANKS
        ]

    def __str__(self) -> str:
        heading = ", ".join(f"{name} {value}" for name, value in self._settings.items())
        parts = [heading, _tables.scaling(self.rows), _LEGEND]
        parts += _tables.notes(self._settings, [scaling.optimizer for scaling in self._results])
        if estimates := self.estimates:
            note = (
                f"A model, not a measurement: seconds to the target at {self._gigabits:g} Gbit/s "
                f"and {self._latency * 1e6:g} µs a message, with the smallest batch on each rank. "
                "Figures with ~ lie beyond the batches that were measured."
            )
            parts += [_tables.estimates(estimates), note]
        return "\n\n".join(parts)

    def to_csv(self) -> str:
        """`rows` as CSV, with an empty cell for ``None``."""
        return _tables.as_csv(self.rows)

    def to_json(self) -> str:
        """The settings, `rows` and `estimates`."""
        report = {"settings": self._settings, "rows": self.rows, "estimates": self.estimates}
        return json.dumps(report, allow_nan=False) + "\n"

    def plot(self, folder: str | os.PathLike[str]) -> list[Path]:
        """Draw steps against batch size for all tasks in ``scaling.png``, and return that path."""
        path = Path(folder) / "scaling.png"
        plot_scaling(self._results, path)
        return [path]


def _rows(scaling: Scaling) -> list[Row]:
    fit = scaling.fit
    return [
        {
            "task": scaling.task,
            "optimizer": scaling.optimizer,
            "batch": stage.batch,
            "rate": stage.point and stage.point.rate,
            "weight_decay": stage.point and stage.point.decay,
            "target": scaling.targets[0],
            "steps": finite(stage.steps),
            "steps_min": finite(min(hit or math.inf for hit in stage.hits)),
            "steps_max": finite(max(hit or math.inf for hit in stage.hits)),
            "examples": finite(stage.steps * stage.batch),
            "critical_batch": fit and finite(fit.critical_batch),
            "critical_above": fit and fit.critical_batch > scaling.reached[-1].batch,
        }
        for stage in scaling.stages
    ]
