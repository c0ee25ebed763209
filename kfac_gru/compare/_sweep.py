"""The sweep: how the steps to one loss fall as the batch grows."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.optim import Optimizer

from . import _setup
from ._curve import Curve
from ._errors import SetupError
from ._optimizers import Entrant
from ._runner import Runner
from ._scaling import Scaling, Stage
from ._search import MOST_RUNS, Point, best_point, shortest_run, tune
from ._sweep_results import Sweep
from ._task import Task
from ._traffic import measure_ranks

_LONGEST = 4  # The longest budget, over that of the task at the smallest batch.


def sweep(
    tasks: Callable[..., Task] | Sequence[Callable[..., Task]],
    batches: Sequence[int],
    optimizers: Sequence[str] = ("kfac",),
    *,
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
    gigabits: float | None = None,
    latency: float = 5e-6,
) -> Sweep:
    """Measure the steps to one validation loss at each batch size, with rivals tuned at each.

    The loss is tuned AdamW's best at the smallest batch, within that task's budget. The arguments
    that are not listed here are those of :func:`compare`.

    Args:
        tasks: Functions that take ``batch=`` and return a :class:`Task` with batches of that size.
            Its model and its validation data must be the same at every size.
        batches: Two or more sizes. Under MPI, each is that of all ranks together.
        tuning_runs: The most runs that one round of tuning makes.
        gigabits: The speed of a link between ranks, in Gbit/s. With it, the result estimates the
            time on 1 to 256 ranks, of which each has the smallest batch.
        latency: The seconds that one message takes on that link.
    """
    sizes = sorted(set(batches))
    if len(sizes) < 2:
        raise SetupError(f"a sweep needs two or more batch sizes, got {list(batches)}")
    _setup.check_counts(batch=sizes[0], seeds=seeds, tuning_runs=tuning_runs)
    if not (gigabits is None or gigabits > 0) or not 0 <= latency < math.inf:
        raise SetupError(f"a link needs a speed above 0 and a latency, got {gigabits}, {latency}")
    entrants = _setup.field_of(optimizers, tuned, fixed, comm)
    runner = _setup.runner_for(schedule, clip, device, comm, out, None, progress)
    builders = tasks if isinstance(tasks, Sequence) else [tasks]
    families = runner.conditions.ranks.on_all(lambda: [_family(b, sizes) for b in builders])
    _setup.check_unique("task", [family[sizes[0]].name for family in families])

    results = []
    for family in families:
        own = _sweep_task(runner, family, entrants, seeds, tuning_runs)
        if gigabits is not None:
            builds = [e.at(s.stages[0].point) for e, s in zip(entrants, own, strict=True)]
            costs = measure_ranks(family[sizes[0]], builds, runner.conditions)
            own = [replace(scaling, cost=cost) for scaling, cost in zip(own, costs, strict=True)]
        results += own
    return Sweep(runner.settings, results, gigabits, latency)


def _family(build: Callable[..., Task], sizes: list[int]) -> dict[int, Task]:
    """The task at each size, under a version of its own so that the journal keeps them apart."""
    if not callable(build):
        raise TypeError("a sweep takes functions that build a Task from batch=, not the Task")
    family = {size: build(batch=size) for size in sizes}
    return {size: replace(t, version=f"{t.version} batch={size}") for size, t in family.items()}


def _sweep_task(
    runner: Runner, family: dict[int, Task], entrants: list[Entrant], seeds: int, most: int
) -> list[Scaling]:
    smallest, reference = next(iter(family.values())), entrants[0]
    full = partial(runner.run, smallest, reference, steps=smallest.steps)
    known = best_point(
        tune(partial(full, seed=0), Point(smallest.rate, smallest.weight_decay), most)
    )
    targets = [full(known, seed).best for seed in range(seeds)]
    if not all(map(math.isfinite, targets)):
        raise SetupError(f"task {smallest.name}: AdamW diverges, so there is no loss to reach")

    results, longest = [], _LONGEST * smallest.steps
    for entrant in entrants:
        point, stages = entrant.first and entrant.first(known), list[Stage]()
        guess, before = float(smallest.steps), min(family)
        for size, task in family.items():
            guess, before = guess * math.sqrt(before / size), size
            hits = []
            for seed, target in enumerate(targets):
                run = partial(_run, runner, task, entrant, seed)
                point, hit = shortest_run(run, target, guess, longest, point, 0 if seed else most)
                hits.append(hit and hit.steps)
                guess = hit.budget if hit else guess
            stages.append(Stage(size, point, hits))
        results.append(Scaling(smallest.name, entrant.name, targets, stages))
    return results


def _run(
    runner: Runner, task: Task, entrant: Entrant, seed: int, point: Point | None, steps: int
) -> Curve:
    """One run, whose evaluations are spread over its own budget under any schedule."""
    is_spread = runner.conditions.schedule == "linear"
    return runner.run(
        task if is_spread else replace(task, steps=steps), entrant, point, seed, steps
    )
