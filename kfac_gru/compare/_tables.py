"""Markdown tables that also read well in a terminal."""

from tabulate import tabulate

from ._outcomes import RATIOS, Outcome, Row, geometric_means
from ._search import Point

_COLUMNS = {
    "loss": ("best loss", "#.4g"),
    "steps": ("steps", ".0f"),
    "steps_ratio": ("steps / adamw", ".2f"),
    "seconds": ("seconds", ".2f"),
    "seconds_ratio": ("seconds / adamw", ".2f"),
    "stock_ratio": ("seconds / stock adamw", ".2f"),
    "step_ms": ("ms a step", ".1f"),
}
_MISSING = "none"


def results(rows: list[Row]) -> str:
    """A table for each task and, for several tasks, one of geometric means."""
    header = ["rate", "decay", *(title for title, _ in _COLUMNS.values()), "notes"]
    tasks = dict.fromkeys(row["task"] for row in rows)
    tables = [
        table([task, *header], [_cells(row) for row in rows if row["task"] == task])
        for task in tasks
    ]
    if len(tasks) > 1:
        means = [
            [mean["optimizer"], *(_number(mean[ratio], ".2f") for ratio in RATIOS)]
            for mean in geometric_means(rows)
        ]
        tables.append(table(["geometric mean", *(_COLUMNS[r][0] for r in RATIOS)], means))
    legend = (
        "Steps and seconds to adamw's best loss; median (range) over seeds. "
        "Stock adamw runs without the kernels."
    )
    return "\n\n".join([*tables, legend])


def grids(outcomes: list[Outcome]) -> str:
    """The best settings of each tuned optimizer, and the loss at all that were tried."""
    lines = [
        [
            outcome.task,
            outcome.optimizer,
            _point(outcome.point),
            ", ".join(f"{_point(p)}: {loss:#.4g}" for p, loss in sorted(outcome.grid.items())),
        ]
        for outcome in outcomes
        if outcome.point
    ]
    return table(["task", "optimizer", "best rate/decay", "best loss by rate/decay"], lines)


def table(header: list[str], lines: list[list[str]]) -> str:
    return tabulate(lines, header, tablefmt="github", disable_numparse=True)


def _point(point: Point) -> str:
    return "/".join(f"{value:g}" for value in point if value is not None)


def _cells(row: Row) -> list[str]:
    cells = [row["optimizer"], "untuned" if row["rate"] is None else f"{row['rate']:g}"]
    cells.append("" if row["weight_decay"] is None else f"{row['weight_decay']:g}")
    for measure, (_, spec) in _COLUMNS.items():
        middle, low, high = (_number(row[measure + end], spec) for end in ("", "_min", "_max"))
        cells.append(middle if low == high else f"{middle} ({low}-{high})")
    counts = {"missed": row["seeds"] - row["reached"], "diverged": row["diverged"]}
    notes = [f"{word} {count}/{row['seeds']}" for word, count in counts.items() if count]
    notes += [f"{axis} at the grid's edge" for axis in ("rate", "decay") if row[f"{axis}_at_edge"]]
    return [*cells, ", ".join(notes)]


def _number(value: float | None, spec: str) -> str:
    return _MISSING if value is None else format(value, spec)
