"""The comparison: tune, then measure."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from . import _setup
from ._optimizers import REFERENCE, Entrant
from ._outcomes import Outcome, Trial
from ._results import Comparison
from ._runner import Runner
from ._search import MOST_RUNS, Point, best_point, earliest_hit, tune
from ._task import Task
from ._timing import measure
from ._train import Conditions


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
    clip: float | None = 1.0,
    tuning_runs: int = MOST_RUNS,
    rivals: str | os.PathLike[str] | None = None,
) -> Comparison:
    """Measure how soon each optimizer reaches tuned AdamW's best validation loss.

    Args:
        tasks: What to train.
        optimizers: Any of kfac, kfac-natural, kfac-lbann, sgd, muon and soap. adamw always runs.
        tuned: More optimizers by name, each built from the model and a rate, which is tuned.
        fixed: More optimizers by name, each built from the model alone.
        seeds: How many seeds to measure. Optimizers are tuned on the first.
        schedule: "linear" for a warm-up and a decay, "constant", "averaged" for a constant rate
            with validation at a running mean of the weights, or "plateau".
        device: Where to train; by default a GPU if there is one.
        comm: An mpi4py communicator whose ranks share each batch. All must make this call.
        out: A folder for the journal of finished runs, from which a later call resumes.
        tune_only: Stop after the tuning.
        progress: Show progress bars, which need the ``plot`` extra.
        clip: The norm at which every optimizer's gradients are clipped, if any.
        tuning_runs: The most runs that tuning makes for one optimizer on one task.
        rivals: A journal file of their own for the optimizers that are not a ``KFAC``.
    """
    tasks = [tasks] if isinstance(tasks, Task) else list(tasks)
    entrants = _setup.field_of(optimizers, tuned, fixed, comm)
    _setup.check_unique("task", [task.name for task in tasks])
    _setup.check_counts(seeds=seeds, tuning_runs=tuning_runs)
    runner = _setup.runner_for(schedule, clip, device, comm, out, rivals, progress)
    outcomes = []
    for task in tasks:
        field: list[tuple[Entrant, Outcome]] = []
        for entrant in entrants:
            known = (field and field[0][1].point) or Point(task.rate, task.weight_decay)
            field.append((entrant, _tune(runner, task, entrant, known, tuning_runs)))
        if not tune_only:
            for seed in range(seeds):
                _search(runner, task, field, seed)
            _time(runner.conditions, task, field)
        outcomes += [outcome for _, outcome in field]
    return Comparison(runner.settings, outcomes)


def _tune(runner: Runner, task: Task, entrant: Entrant, known: Point, most: int) -> Outcome:
    if entrant.first is None:
        return Outcome(task.name, entrant.name, None, {})
    run = partial(runner.run, task, entrant, seed=0, steps=task.steps)
    grid = tune(run, entrant.first(known), most)
    return Outcome(task.name, entrant.name, best_point(grid), grid)


def _search(runner: Runner, task: Task, field: list[tuple[Entrant, Outcome]], seed: int) -> None:
    """Add one seed's trial to each outcome. The reference is first in `field`."""
    target, fitted = math.inf, runner.conditions.schedule == "linear"
    for entrant, outcome in field:
        run = partial(runner.run, task, entrant, outcome.point, seed)
        full = run(task.steps)
        if entrant.name == REFERENCE:
            target = full.best
        hit = earliest_hit(run, task.steps, target, fitted) if math.isfinite(target) else None
        outcome.trials.append(Trial(seed, target, full, hit))


def _time(conditions: Conditions, task: Task, field: list[tuple[Entrant, Outcome]]) -> None:
    """Give each outcome its cost, and the reference also its cost on the stock layers."""
    runs = [(entrant.at(outcome.point), conditions) for entrant, outcome in field]
    runs.append((runs[0][0], replace(conditions, kernels=False)))
    *costs, field[0][1].stock_cost = conditions.ranks.share(measure(task, runs))
    for (_, outcome), cost in zip(field, costs, strict=True):
        outcome.cost = cost
