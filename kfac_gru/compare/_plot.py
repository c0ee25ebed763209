"""Plots of validation loss against steps and against seconds."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from ._errors import require
from ._outcomes import Outcome
from ._train import Curve


def plot_outcomes(outcomes: list[Outcome], path: Path) -> None:
    """Draw the first seed of one task: each full run and, if shorter, the run with the hit."""
    curves = {}
    for outcome in outcomes:
        full, hit = outcome.trials[0].full, outcome.trials[0].hit
        label = outcome.optimizer + (" (diverged)" if full.diverged else "")
        curves[label] = [full] if hit is None or hit.curve == full else [full, hit.curve]
    first = outcomes[0]
    plot_curves(f"{first.task}, seed 0", curves, first.trials[0].target, path)


def plot_curves(
    title: str, curves: Mapping[str, Sequence[Curve]], target: float, path: Path
) -> None:
    """Draw each label's first curve solid and any other dashed, in one colour."""
    require("plot", "matplotlib")
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for panel, axis in zip(panels, ("steps", "seconds"), strict=True):
        for index, (label, (full, *shorter)) in enumerate(curves.items()):
            panel.plot(getattr(full, axis), full.losses, color=f"C{index}", label=label)
            for curve in shorter:
                panel.plot(getattr(curve, axis), curve.losses, "--", color=f"C{index}", lw=1)
        if any(len(runs) > 1 for runs in curves.values()):
            panel.plot([], [], "--", color="gray", lw=1, label="shorter schedule")
        if math.isfinite(target):
            panel.axhline(target, color="black", linestyle=":", lw=1, label="target")
        panel.set_xlabel("steps" if axis == "steps" else "seconds of training")
        panel.set_xlim(left=0)
        panel.grid(alpha=0.3)

    # The first curve sets the top, so that a run that blows up does not flatten the others.
    reference = next(iter(curves.values()))[0].losses
    low = min(curve.best for runs in curves.values() for curve in runs)
    high = max(reference[1:] or reference, default=low)
    if 0 < 10 * low < high:
        panels[0].set_yscale("log")
        panels[0].set_ylim(low / 1.5, high * 1.5)
    elif low < high:
        panels[0].set_ylim(low - 0.05 * (high - low), high + 0.05 * (high - low))
    panels[0].set_ylabel("validation loss")
    panels[1].legend(loc="upper right")
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=120)
