"""What a comparison and a sweep share: their options, and runs that a journal remembers."""

import os
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from kfac_gru import KFAC

from .._checks import require_count
from ._curve import Curve
from ._errors import SetupError, require
from ._journal import Journal, Key
from ._optimizers import REFERENCE, Entrant, built_in, describe, rate_tuned
from ._ranks import choose_device
from ._search import MOST_RUNS, Point, tune
from ._task import Task
from ._train import Conditions, train


class Runner:
    """Takes the options of ``compare``. Rank 0 alone reads, writes and shows progress.

    Attributes:
        entrants: The optimizers, with the reference first.
    """

    def __init__(
        self,
        optimizers: Sequence[str],
        tuned: Mapping[str, Callable[[Any, float], Optimizer]] | None = None,
        fixed: Mapping[str, Callable[[Any], Optimizer]] | None = None,
        seeds: int = 3,
        schedule: str = "linear",
        device: str | torch.device | None = None,
        comm: Any = None,
        out: str | os.PathLike[str] | None = None,
        progress: bool = False,
        clip: float | None = 1.0,
        tuning_runs: int = MOST_RUNS,
        rivals: str | os.PathLike[str] | None = None,
    ) -> None:
        names = [optimizers] if isinstance(optimizers, str) else optimizers
        self.entrants = [built_in(name, comm) for name in dict.fromkeys([REFERENCE, *names])]
        self.entrants += [rate_tuned(name, build) for name, build in (tuned or {}).items()]
        self.entrants += [Entrant(name, build, None) for name, build in (fixed or {}).items()]
        check_unique("optimizer", [entrant.name for entrant in self.entrants])
        require_count("seeds", seeds)
        require_count("tuning_runs", tuning_runs)
        if progress:
            require("plot", "tqdm")
        device = choose_device(device, comm)
        self.conditions = Conditions(schedule, clip, device, comm)
        self.ranks = ranks = self.conditions.ranks
        self.seeds, self.tuning_runs, self._shown = seeds, tuning_runs, progress and ranks.rank == 0

        def opened(path: Path | None) -> Journal:
            return ranks.on_all(lambda: Journal(path if ranks.rank == 0 else None))

        self._journal = opened(None if out is None else Path(out) / "journal.jsonl")
        self._rivals = self._journal if rivals is None else opened(Path(rivals))
        self.settings: Key = {
            "schedule": schedule,
            "clip": clip,
            "device": torch.cuda.get_device_name(device) if device.type == "cuda" else str(device),
            "threads": torch.get_num_threads(),
            "ranks": ranks.size,
            "torch": str(torch.__version__),
        }

    def tune(self, task: Task, entrant: Entrant, known: Point | None) -> dict[Point, Curve]:
        """The runs of a search on the first seed, given AdamW's best point if that is `known`."""
        if entrant.first is None:
            return {}
        first = entrant.first(known or Point(task.rate, task.weight_decay))
        return tune(
            partial(self.run, task, entrant, seed=0, steps=task.steps), first, self.tuning_runs
        )

    def run(
        self, task: Task, entrant: Entrant, point: Point | None, seed: int, steps: int
    ) -> Curve:
        """One run. It holds no times, so its key leaves out what only changes speed or rounding."""
        build, ranks = entrant.at(point), self.ranks
        optimizer = build(task.model().to(ranks.device))
        key = {
            "task": task.name,
            "optimizer": entrant.name,
            "rate": None if point is None else point.rate,
            "weight_decay": None if point is None else point.decay,
            "seed": seed,
            "steps": steps,
            "task_steps": task.steps,
            "task_version": task.version,
            "optimizer_settings": describe(optimizer),
            "device": ranks.device.type,
            **{name: self.settings[name] for name in ("schedule", "clip", "ranks")},
        }
        journal = self._journal if isinstance(optimizer, KFAC) else self._rivals
        saved = ranks.share(journal.get(key))
        if saved is not None:
            return saved
        shown = ("rate", "weight_decay", "seed")
        details = " ".join(f"{name} {key[name]:g}" for name in shown if key[name] is not None)
        run = partial(train, task, build, self.conditions, seed=seed, steps=steps)
        label = f"{task.name} {entrant.name} {details}"
        curve = ranks.share(_with_progress(run, label, steps) if self._shown else run())
        ranks.on_first(lambda: journal.add(key, curve))
        return curve


def _with_progress(run: Callable[..., Curve], label: str, steps: int) -> Curve:
    """A log file gets a line a run; a terminal gets a moving bar."""
    from tqdm import tqdm

    def show(step: int, loss: float) -> None:
        bar.set_postfix_str(f"loss {loss:.4g}", refresh=False)
        bar.update(step - bar.n)

    with tqdm(desc=label, total=steps, unit="step", disable=None) as bar:
        curve = run(progress=show)
        if bar.disable:
            last = curve.steps and f"loss {curve.losses[-1]:.4g} at step {curve.steps[-1]}"
            print(f"{label}: {last or 'diverged'}", file=sys.stderr, flush=True)
    return curve


def check_unique(kind: str, names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise SetupError(f"expected one or more {kind}s with different names, got {names}")
