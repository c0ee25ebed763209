"""The comparison: tune, then measure."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
from torch.optim import Optimizer

from ._optimizers import Entrant
from ._outcomes import Outcome, Trial
from ._results import Comparison
from ._runner import Runner, check_unique
from ._search import MOST_RUNS, earliest_hit
from ._task import Task
from ._timing import measure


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
    check_unique("task", [task.name for task in tasks])
    options = seeds, schedule, device, comm, out, progress, clip, tuning_runs, rivals
    runner, outcomes = Runner(optimizers, tuned, fixed, *options), list[Outcome]()
    for task in tasks:
        field: dict[Entrant, Outcome] = {}
        for entrant in runner.entrants:
            grid = runner.tune(task, entrant, field[runner.entrants[0]].point if field else None)
            field[entrant] = Outcome(task.name, entrant.name, grid)
        if not tune_only:
            _measure(runner, task, field)
        outcomes += field.values()
    return Comparison(runner.settings, outcomes)


def _measure(runner: Runner, task: Task, field: dict[Entrant, Outcome]) -> None:
    """Give each outcome its trials and its cost. The reference is first in `field`."""
    conditions, reference = runner.conditions, next(iter(field.values()))
    fitted = conditions.schedule == "linear"
    for seed, (entrant, outcome) in product(range(runner.seeds), field.items()):
        run = partial(runner.run, task, entrant, outcome.point, seed)
        full = run(task.steps)
        target = full.best if outcome is reference else reference.trials[seed].target
        hit = earliest_hit(run, task.steps, target, fitted) if math.isfinite(target) else None
        outcome.trials.append(Trial(seed, target, full, hit))
    runs = [(entrant.at(outcome.point), conditions) for entrant, outcome in field.items()]
    runs.append((runs[0][0], replace(conditions, kernels=False)))
    *costs, reference.stock_cost = runner.ranks.share(measure(task, runs))
    for outcome, cost in zip(field.values(), costs, strict=True):
        outcome.cost = cost
