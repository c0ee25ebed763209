"""The comparison: tune, then measure."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ._errors import SetupError, require
from ._optimizers import FIRST_RATE, REFERENCE, Entrant, built_in
from ._outcomes import Outcome, Trial
from ._ranks import Ranks, choose_device
from ._results import Comparison
from ._runner import Runner
from ._search import best_rate, budgets, earliest_hit, tune
from ._task import Task
from ._train import SCHEDULES


def compare(
    tasks: Task | Sequence[Task],
    optimizers: Sequence[str] = ("kfac",),
    *,
    tuned: Mapping[str, Callable[[Any, float], Optimizer]] | None = None,
    fixed: Mapping[str, Callable[[Any], Optimizer]] | None = None,
    seeds: int = 3,
    schedule: str = "linear",
    device: str | torch.device | None = None,
    comm: Any = None,
    out: str | os.PathLike[str] | None = None,
    tune_only: bool = False,
    progress: bool = False,
) -> Comparison:
    """Measure how soon each optimizer reaches tuned AdamW's best validation loss.

    Args:
        tasks: What to train.
        optimizers: Any of kfac, kfac-natural, kfac-lbann, sgd, muon and soap. adamw always runs.
        tuned: More optimizers by name, each built from the model and a rate, which is tuned.
        fixed: More optimizers by name, each built from the model alone.
        seeds: How many seeds to measure. Rates are tuned on the first.
        schedule: "linear" for a warm-up and a decay, or "constant".
        device: Where to train; by default a GPU if there is one.
        comm: An mpi4py communicator whose ranks share each batch. All must make this call.
        out: A folder for the journal of finished runs, from which a later call resumes.
        tune_only: Stop after the rate grids.
        progress: Show progress bars, which need the ``plot`` extra.
    """
    tasks = [tasks] if isinstance(tasks, Task) else list(tasks)
    names = [optimizers] if isinstance(optimizers, str) else optimizers
    entrants = [built_in(name, comm) for name in dict.fromkeys([REFERENCE, *names])]
    entrants += [Entrant(name, build, FIRST_RATE) for name, build in (tuned or {}).items()]
    entrants += [Entrant(name, build, None) for name, build in (fixed or {}).items()]
    _check_unique("task", [task.name for task in tasks])
    _check_unique("optimizer", [entrant.name for entrant in entrants])
    if seeds < 1:
        raise SetupError(f"seeds must be at least 1, got {seeds}")
    if schedule not in SCHEDULES:
        raise SetupError(f"unknown schedule '{schedule}'; choose from {', '.join(SCHEDULES)}")
    if progress:
        require("plot", "tqdm")

    ranks = Ranks(choose_device(device, comm), comm)
    runner = Runner(schedule, ranks, None if out is None else Path(out), progress)
    outcomes = []
    for task in tasks:
        field = [(entrant, _tune(runner, task, entrant)) for entrant in entrants]
        for seed in range(0 if tune_only else seeds):
            _measure(runner, task, field, seed, budgets(task.steps, schedule))
        outcomes += [outcome for _, outcome in field]
    return Comparison(runner.settings, outcomes)


def _check_unique(kind: str, names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise SetupError(f"expected one or more {kind}s with different names, got {names}")


def _tune(runner: Runner, task: Task, entrant: Entrant) -> Outcome:
    if entrant.first_rate is None:
        return Outcome(task.name, entrant.name, None, {})
    run = partial(runner.run, "tune", task, entrant, seed=0, steps=task.steps)
    grid = tune(run, entrant.first_rate)
    return Outcome(task.name, entrant.name, best_rate(grid), grid)


def _measure(
    runner: Runner, task: Task, field: list[tuple[Entrant, Outcome]], seed: int, ladder: list[int]
) -> None:
    """Add one seed's trial to each outcome. The reference is first in `field`."""
    target = math.inf
    for entrant, outcome in field:
        run = partial(runner.run, "measure", task, entrant, outcome.rate, seed)
        full = run(task.steps)
        if entrant.name == REFERENCE:
            target = full.best
        hit = earliest_hit(run, ladder, target) if math.isfinite(target) else None
        outcome.trials.append(Trial(seed, target, full, hit))
