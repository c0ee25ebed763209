"""Plots: of the loss against steps and seconds, and of steps against the batch size."""

import math
from pathlib import Path
from typing import Any

from ._errors import require
from ._outcomes import Outcome
from ._scaling import Scaling


def plot_outcomes(outcomes: list[Outcome], path: Path) -> None:
    """Draw the first seed of one task: each full run and, dashed, another that gave the hit."""
    require("plot", "matplotlib")
    from matplotlib.figure import Figure

    trials = [outcome.trials[0] for outcome in outcomes]
    curves = [
        [t.full, t.hit.curve] if t.hit and t.hit.curve != t.full else [t.full] for t in trials
    ]
    target = trials[0].target
    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, axis in zip(panels, ("steps", "seconds"), strict=True):
        for index, (outcome, runs) in enumerate(zip(outcomes, curves, strict=True)):
            label = outcome.optimizer + (" (diverged)" if runs[0].diverged else "")
            styles: list[dict[str, Any]] = [{"label": label}, {"ls": "--", "lw": 1}]
            for curve, style in zip(runs, styles, strict=False):
                x = curve.steps if axis == "steps" else [outcome.cost(n) for n in curve.steps]
                panel.plot(x, curve.losses, color=f"C{index}", **style)
        if any(len(runs) > 1 for runs in curves):
            panel.plot([], [], "--", color="gray", lw=1, label="another budget")
        if math.isfinite(target):
            panel.axhline(target, color="black", linestyle=":", lw=1, label="target")
        panel.set_xlabel("steps" if axis == "steps" else "seconds of training")
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)

    # The first curve sets the top, so that a run that blows up does not flatten the others.
    reference = trials[0].full.losses
    low = min(curve.best for runs in curves for curve in runs)
    high = max(reference[1:] or reference, default=low)
    if 0 < 10 * low < high:
        panels[0].set_yscale("log")
        panels[0].set_ylim(low / 1.5, high * 1.5)
    elif low < high:
        panels[0].set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    panels[0].set_ylabel("validation loss")
    panels[1].legend(loc="upper right")
    figure.suptitle(f"{outcomes[0].task}, seed 0")
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)


def plot_scaling(results: list[Scaling], path: Path) -> None:
    """Draw a panel for each task, with each optimizer's steps and its line of perfect scaling."""
    require("plot", "matplotlib")
    from matplotlib.figure import Figure

    tasks = dict.fromkeys(scaling.task for scaling in results)
    figure = Figure(figsize=(max(5, 3.6 * len(tasks)), 3.8), layout="constrained")
    panels = figure.subplots(1, len(tasks), squeeze=False)[0]
    for panel, task in zip(panels, tasks, strict=True):
        for index, scaling in enumerate(s for s in results if s.task == task):
            sizes, steps = [s.batch for s in scaling.stages], [s.steps for s in scaling.stages]
            panel.plot(sizes, steps, "o-", color=f"C{index}", label=scaling.optimizer)
            perfect = [steps[0] * sizes[0] / size for size in sizes]
            panel.plot(sizes, perfect, ":", color=f"C{index}", lw=1)
        panel.set(xscale="log", yscale="log", xlabel="batch size")
        panel.set_title(task, parse_math=False)
        panel.set_xticks(sizes, map(str, sizes))
        panel.set_xticks([], minor=True)
        panel.grid(alpha=0.3, which="both")
    panels[0].plot([], [], ":", color="gray", lw=1, label="perfect scaling")
    panels[0].set_ylabel("steps to the target")
    panels[0].legend()
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
