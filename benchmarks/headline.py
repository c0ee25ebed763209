"""The README's table: K-FAC's steps and seconds to tuned AdamW's loss on the ordinary tasks.

python -m benchmarks.headline --data DIR [--no-scheduler] [TASK ...]

It uses one seed of each task. `benchmarks/README.md` has the method.
"""

import json
import math
from argparse import ArgumentParser
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch

from kfac_gru import KFAC
from kfac_gru.compare import Conditions, Task, compare, measure, train
from kfac_gru.compare._optimizers import built_in
from kfac_gru.compare._search import Point

from .long import CHOOSE, CONFIRM, load
from .score import summarize

RIVALS = Path(__file__).with_name("long") / "rivals.jsonl"
BUDGETS = (1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.5)


def tuned(task: Task, **options: object) -> dict[str, float]:
    """Return AdamW's best `rate` and `weight_decay`, with that run's `loss` and `steps` to it."""
    result = compare(task, [], device="cpu", rivals=RIVALS, tune_only=True, **options)
    (row,) = json.loads(result.to_json())["rows"]
    best = row["rate"], row["weight_decay"]
    return next(own for own in row["grid"] if (own["rate"], own["weight_decay"]) == best)


def with_decay(task: Task) -> list[float]:
    """Return the part of AdamW's steps and seconds that K-FAC needs."""
    rival = tuned(task)

    @cache
    def excess(part: float) -> float:
        loss = train(task, KFAC, steps=round(part * task.steps), evaluations=1).best
        print(f"  {task.name} at {part}: {loss!r}", flush=True)
        return loss - rival["loss"]

    adamw = built_in("adamw", None).at(Point(rival["rate"], rival["weight_decay"]))
    high = next((part for part in BUDGETS[1:] if excess(part) <= 0), BUDGETS[-1])
    low = BUDGETS[BUDGETS.index(high) - 1]
    # Between a miss and a hit, the loss is taken as linear in the logarithm of the steps.
    share = 0 if excess(low) <= 0 else excess(low) / (excess(low) - min(0, excess(high)))
    steps = round(task.steps * low * (high / low) ** share)
    field = [(KFAC, Conditions()), (adamw, Conditions())]
    ours, theirs = measure(replace(task, steps=min(task.steps, 1500)), field)
    return [steps / rival["steps"], ours(steps) / theirs(rival["steps"])]


def with_none(task: Task) -> list[float]:
    """Return the part of AdamW's steps that K-FAC needs, both at their averaged weights."""
    known = tuned(task)
    task = replace(
        task, steps=task.steps // 3, rate=known["rate"], weight_decay=known["weight_decay"]
    )
    rival = tuned(task, schedule="averaged", tuning_runs=3)  # The first three differ only in rate.
    steps, losses = [], []

    def stop_at_target(step: int, loss: float) -> None:
        steps.append(step), losses.append(loss)
        if max(losses[-2:]) <= rival["loss"] and losses[1:]:
            raise StopIteration

    try:
        train(task, KFAC, Conditions("averaged"), steps=2 * task.steps, progress=stop_at_target)
    except StopIteration:
        steps.pop()
    return [steps[-1] / rival["steps"]]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*CHOOSE, *CONFIRM], metavar="TASK")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--no-scheduler", action="store_true")
    args, table = parser.parse_args(), {}
    torch.set_num_threads(1)
    for task in (load(name, args.data) for name in args.tasks):
        table[task.name] = with_none(task) if args.no_scheduler else with_decay(task)
        print(f"| `{task.name}` | {' | '.join(f'{r:.2f}' for r in table[task.name])} |", flush=True)
    for label, names in ("All", table.keys()), ("To confirm on", table.keys() & set(CONFIRM)):
        columns = zip(*(map(math.log2, table[name]) for name in names), strict=True)
        print(f"| {label} | {' | '.join(summarize(list(own)) for own in columns)} |")
