"""The README's table: K-FAC's steps and seconds to tuned AdamW's loss on the ordinary tasks.

python -m benchmarks.headline --data DIR [--no-scheduler] [TASK ...]

It uses one seed of each task, and the private training loop of `kfac_gru.compare`, as the score
does. `benchmarks/README.md` has the method.
"""

import math
from argparse import ArgumentParser
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

import torch

from kfac_gru import KFAC
from kfac_gru.compare import Task
from kfac_gru.compare._curve import Curve
from kfac_gru.compare._optimizers import built_in
from kfac_gru.compare._runner import Runner
from kfac_gru.compare._search import Point, best_point, tune
from kfac_gru.compare._timing import measure
from kfac_gru.compare._train import Conditions, train

from .long import CHOOSE, CONFIRM, load
from .score import last_losses, summarize

RIVALS, ADAMW = Path(__file__).with_name("long") / "rivals.jsonl", built_in("adamw")
BUDGETS = (1 / 8, 1 / 4, 1 / 2, 0.7, 1, 1.5)


def tuned(task: Task) -> tuple[Point, Curve]:
    """Return AdamW's best settings under the linear schedule, and that run."""
    runner = Runner(Conditions(), None, RIVALS, False)
    run = partial(runner.run, task, ADAMW, seed=0, steps=task.steps)
    return (point := best_point(tune(run, Point(task.rate, task.weight_decay)))), run(point)


def with_decay(task: Task) -> list[float]:
    """Return the part of AdamW's steps and seconds that K-FAC needs."""
    point, rival = tuned(task)
    reached = rival.reach(target := rival.best)

    @cache
    def excess(part: float) -> float:
        (loss,) = last_losses(task, KFAC, round(part * task.steps), 0, "linear")
        print(f"  {task.name} at {part}: {loss!r}", flush=True)
        return loss - target

    high = next((part for part in BUDGETS[1:] if excess(part) <= 0), BUDGETS[-1])
    low = BUDGETS[BUDGETS.index(high) - 1]
    # Between a miss and a hit, the loss is taken as linear in the logarithm of the steps.
    share = 0 if excess(low) <= 0 else excess(low) / (excess(low) - min(0, excess(high)))
    steps = round(task.steps * low * (high / low) ** share)
    field = [(KFAC, Conditions()), (ADAMW.at(point), Conditions())]
    ours, theirs = measure(replace(task, steps=min(task.steps, 1500)), field)
    return [steps / reached, ours(steps) / theirs(reached)]


def with_none(task: Task) -> list[float]:
    """Return the part of AdamW's steps that K-FAC needs, both at their averaged weights."""
    point, _ = tuned(task)
    task, conditions = replace(task, steps=task.steps // 3), Conditions("averaged")
    runner = Runner(conditions, None, RIVALS, False)

    def run(own: Point) -> Curve:
        return runner.run(task, ADAMW, point._replace(rate=own.rate), 0, task.steps)

    rival = run(best_point(tune(run, Point(point.rate), most=3)))
    steps, losses = [], []

    def stop_at_target(step: int, loss: float) -> None:
        steps.append(step), losses.append(loss)
        if max(losses[-2:]) <= rival.best and losses[1:]:
            raise StopIteration

    try:
        train(task, KFAC, conditions, steps=2 * task.steps, progress=stop_at_target)
    except StopIteration:
        steps.pop()
    return [steps[-1] / rival.reach(rival.best)]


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
