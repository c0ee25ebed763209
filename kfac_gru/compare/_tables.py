"""Tables: in CSV, and in Markdown that also reads well in a terminal."""

import csv
import io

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
_CONSTANT = "No scheduler ran, but K-FAC's default is not at a constant rate: it anneals by itself."


def results(rows: list[Row]) -> str:
    """A table for each task and, for several tasks, one of geometric means."""
    header = ["rate", "decay", *(title for title, _ in _COLUMNS.values()), "notes"]
    tasks = _grouped(rows, "task")
    tables = [table([task, *header], [*map(_cells, own)]) for task, own in tasks.items()]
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
            ", ".join(f"{_point(p)}: {c.score:#.4g}" for p, c in sorted(outcome.grid.items())),
        ]
        for outcome in outcomes
        if outcome.point
    ]
    return table(["task", "optimizer", "best rate/decay", "best loss by rate/decay"], lines)


def scaling(rows: list[Row]) -> str:
    """A table for each task, with a line for each optimizer and batch size."""

    def cells(row: Row) -> list[str]:
        critical = _number(row["critical_batch"], ".0f")
        if row["critical_above"]:
            critical = "~" + critical.replace(_MISSING, "no limit")
        numbers = _with_range(row, "steps", ".0f"), _number(row["examples"], ".0f"), critical
        return [row["optimizer"], str(row["batch"]), *_settings(row), *numbers]

    header = ["batch", "rate", "decay", "steps", "examples", "critical batch"]
    return "\n\n".join(
        table([f"{task} to {own[0]['target']:#.4g}", *header], [*map(cells, own)])
        for task, own in _grouped(rows, "task").items()
    )


def estimates(rows: list[Row]) -> str:
    """A table for each task, with a line for each optimizer and a column for each size of job."""

    def cell(row: Row) -> str:
        return ("~" if row["extrapolated"] and row["seconds"] else "") + _number(
            row["seconds"], ".3g"
        )

    header = ["bytes a step", *(f"{ranks} ranks" for ranks in _grouped(rows, "ranks"))]
    tables = []
    for task, own in _grouped(rows, "task").items():
        lines = _grouped(own, "optimizer").items()
        body = [[name, str(line[0]["bytes_a_step"]), *map(cell, line)] for name, line in lines]
        tables.append(table([task, *header], body))
    return "\n\n".join(tables)


def notes(settings: Row, optimizers: list[str]) -> list[str]:
    return [_CONSTANT] if "kfac" in optimizers and settings.get("schedule") == "constant" else []


def as_csv(rows: list[Row]) -> str:
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), lineterminator="\n")
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def _grouped(rows: list[Row], key: str) -> dict[str, list[Row]]:
    return {row[key]: [other for other in rows if other[key] == row[key]] for row in rows}


def table(header: list[str], lines: list[list[str]]) -> str:
    return tabulate(lines, header, tablefmt="github", disable_numparse=True)


def _point(point: Point) -> str:
    return "/".join(f"{value:g}" for value in point if value is not None)


def _settings(row: Row) -> list[str]:
    rate, decay = row["rate"], row["weight_decay"]
    return ["untuned" if rate is None else f"{rate:g}", "" if decay is None else f"{decay:g}"]


def _with_range(row: Row, measure: str, spec: str) -> str:
    middle, low, high = (_number(row[measure + end], spec) for end in ("", "_min", "_max"))
    return middle if low == high else f"{middle} ({low}-{high})"


def _cells(row: Row) -> list[str]:
    cells = [row["optimizer"], *_settings(row)]
    cells += [_with_range(row, measure, spec) for measure, (_, spec) in _COLUMNS.items()]
    counts = {"missed": row["seeds"] - row["reached"], "diverged": row["diverged"]}
    notes = [f"{word} {count}/{row['seeds']}" for word, count in counts.items() if count]
    notes += [f"{axis} at the grid's edge" for axis in ("rate", "decay") if row[f"{axis}_at_edge"]]
    return [*cells, ", ".join(notes)]


def _number(value: float | None, spec: str) -> str:
    return _MISSING if value is None else format(value, spec)
