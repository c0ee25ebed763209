"""The sweep: how the steps to one loss fall as the batch grows."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from .._checks import require_count
from ._curve import Curve
from ._errors import SetupError
from ._optimizers import Entrant
from ._runner import Runner, check_unique
from ._scaling import Scaling, Stage
from ._search import Point, best_point, shortest_run
from ._sweep_results import Sweep
from ._task import Task
from ._traffic import measure_ranks

_LONGEST = 4  # The longest budget, over that of the task at the smallest batch.


def sweep(
    tasks: Callable[..., Task] | Sequence[Callable[..., Task]],
    batches: Sequence[int],
    optimizers: Sequence[str] = ("kfac",),
    *,
    gigabits: float | None = None,
    latency: float = 5e-6,
    **options: Any,
) -> Sweep:
    """Measure the steps to one validation loss at each batch size, with rivals tuned at each.

    The loss is tuned AdamW's best at the smallest batch, within that task's budget.

    Args:
        tasks: Functions that take ``batch=`` and return a :class:`Task` with batches of that size.
            Its model and its validation data must be the same at every size.
        batches: Two or more sizes. Under MPI, each is that of all ranks together.
        gigabits: The speed of a link between ranks, in Gbit/s. With it, the result estimates the
            time on 1 to 256 ranks, of which each has the smallest batch.
        latency: The seconds that one message takes on that link.
        **options: Those of :func:`compare`, but for ``tune_only``.
    """
    sizes = sorted(set(batches))
    if len(sizes) < 2:
        raise SetupError(f"a sweep needs two or more batch sizes, got {list(batches)}")
    require_count("batch", sizes[0])
    if not (gigabits is None or gigabits > 0) or not 0 <= latency < math.inf:
        raise SetupError(f"a link needs a speed above 0 and a latency, got {gigabits}, {latency}")
    runner = Runner(optimizers, **options)
    builders = tasks if isinstance(tasks, Sequence) else [tasks]
    families = runner.ranks.on_all(lambda: [_family(b, sizes) for b in builders])
    check_unique("task", [family[sizes[0]].name for family in families])

    results = []
    for family in families:
        own = _sweep_task(runner, family)
        if gigabits is not None:
            builds = [e.at(s.stages[0].point) for e, s in zip(runner.entrants, own, strict=True)]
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


def _sweep_task(runner: Runner, family: dict[int, Task]) -> list[Scaling]:
    smallest, reference = next(iter(family.values())), runner.entrants[0]
    known = best_point(runner.tune(smallest, reference, None))
    full = partial(runner.run, smallest, reference, known, steps=smallest.steps)
    targets = [full(seed).best for seed in range(runner.seeds)]
    if not all(map(math.isfinite, targets)):
        raise SetupError(f"task {smallest.name}: AdamW diverges, so there is no loss to reach")

    results, longest = [], _LONGEST * smallest.steps
    for entrant in runner.entrants:
        point, stages = entrant.first and entrant.first(known), list[Stage]()
        guess, before = float(smallest.steps), min(family)
        for size, task in family.items():
            guess, before = guess * math.sqrt(before / size), size
            hits = []
            for seed, target in enumerate(targets):
                run = partial(_run, runner, task, entrant, seed)
                most = 0 if seed else runner.tuning_runs
                point, hit = shortest_run(run, target, guess, longest, point, most)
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
