"""Markdown tables that also read well in a terminal."""

from ._outcomes import Outcome, Row, geometric_means

_COLUMNS = {
    "loss": ("best loss", "#.4g"),
    "steps": ("steps", ".0f"),
    "steps_ratio": ("steps / adamw", ".2f"),
    "seconds": ("seconds", ".2f"),
    "seconds_ratio": ("seconds / adamw", ".2f"),
    "step_ms": ("ms a step", ".1f"),
}
_MISSING = "none"


def results(rows: list[Row]) -> str:
    """A table for each task and, for several tasks, one of geometric means."""
    header = ["rate", *(title for title, _ in _COLUMNS.values()), "notes"]
    tasks = dict.fromkeys(row["task"] for row in rows)
    tables = [
        table([task, *header], [_cells(row) for row in rows if row["task"] == task])
        for task in tasks
    ]
    if len(tasks) > 1:
        ratios = ("steps_ratio", "seconds_ratio")
        means = [
            [mean["optimizer"], *(_number(mean[ratio], ".2f") for ratio in ratios)]
            for mean in geometric_means(rows)
        ]
        tables.append(table(["geometric mean", *(_COLUMNS[r][0] for r in ratios)], means))
    legend = "Steps and seconds to adamw's best loss; median (range) over seeds."
    return "\n\n".join([*tables, legend])


def grids(outcomes: list[Outcome]) -> str:
    """The best rate of each tuned optimizer, and the loss at every rate that was tried."""
    lines = [
        [
            outcome.task,
            outcome.optimizer,
            f"{outcome.rate:g}",
            ", ".join(f"{rate:g}: {loss:#.4g}" for rate, loss in sorted(outcome.grid.items())),
        ]
        for outcome in outcomes
        if outcome.grid
    ]
    return table(["task", "optimizer", "best rate", "best loss by rate"], lines)


def table(header: list[str], lines: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *lines, strict=True)]
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths)) + " |"
        for line in [header, ["-" * width for width in widths], *lines]
    )


def _cells(row: Row) -> list[str]:
    cells = [row["optimizer"], "untuned" if row["rate"] is None else f"{row['rate']:g}"]
    for measure, (_, spec) in _COLUMNS.items():
        middle, low, high = (_number(row[measure + end], spec) for end in ("", "_min", "_max"))
        cells.append(middle if low == high else f"{middle} ({low}-{high})")
    counts = {"missed": row["seeds"] - row["reached"], "diverged": row["diverged"]}
    notes = [f"{word} {count}/{row['seeds']}" for word, count in counts.items() if count]
    if row["rate_at_edge"]:
        notes.append("rate at the grid's edge")
    return [*cells, ", ".join(notes)]


def _number(value: float | None, spec: str) -> str:
    return _MISSING if value is None else format(value, spec)
