"""Score a change to the default: its steps over the released default's, as one mean over tasks.

python -m benchmarks.score --data DIR [TASK ...] [NAME=VALUE ...]

Each task runs for a quarter of AdamW's steps. `reference.json` has the released default's losses
there and at twice as many steps, which turn a loss into a factor of steps. A name in capitals is
one of `kfac_gru/_constants.py`, and any other an argument of `KFAC`.
"""

import json
import math
from argparse import ArgumentParser
from ast import literal_eval
from functools import partial
from pathlib import Path
from statistics import mean, stdev

import torch

from kfac_gru import KFAC, _constants
from kfac_gru.compare import Task
from kfac_gru.compare._train import Build, Conditions, Run

from .long import CHOOSE, CONFIRM, load

REFERENCE = Path(__file__).with_name("reference.json")
SEEDS = (0, 1)
HALVES = {"choose": CHOOSE, "confirm": CONFIRM}


def last_losses(task: Task, build: Build, steps: int, seed: int, schedule: str) -> list[float]:
    """Return the validation loss, and with no scheduler that of the averaged weights too."""
    run = Run(task, build, Conditions(schedule), seed, steps)
    run.advance(steps)
    return [run.validate(averaged) for averaged in (False, True)[: 1 + (schedule != "linear")]]


def record(task: Task, build: Build) -> dict[str, object]:
    """Measure a task's reference, on a run so short that a longer one does not yet overfit."""

    def losses(steps: int) -> list[float]:
        return [last_losses(task, build, steps, seed, "linear")[0] for seed in SEEDS]

    steps = round(task.steps / 4)
    own, doubled = losses(steps), losses(2 * steps)
    while sum(own) <= sum(doubled):
        own, doubled = losses(steps := steps // 2), own
    return {"steps": steps, "losses": own, "doubled": doubled}


def summarize(doublings: list[float]) -> str:
    """Return the geometric mean of some factors with its standard error, from their logarithms."""
    error = math.log(2) * stdev(doublings) / len(doublings) ** 0.5 if doublings[1:] else math.nan
    return f"{2 ** mean(doublings):.2f} ± {2 ** mean(doublings) * error:.2f}"


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("words", nargs="*", metavar="TASK or NAME=VALUE", help="tasks, 'choose' or 'confirm'")
    add("--data", type=Path, required=True, metavar="DIR")
    add("--schedule", choices=("linear", "constant"), default="linear")
    add("--seed", type=int, choices=SEEDS, default=0)
    add("--record", action="store_true", help="make today's default the reference")
    args, settings, names = parser.parse_intermixed_args(), {}, []
    for name, is_setting, value in (word.partition("=") for word in args.words):
        if not is_setting:
            names += HALVES.get(name, [name])
        elif name.isupper() and not hasattr(_constants, name):
            parser.error(f"kfac_gru/_constants.py has no {name}")
        else:
            (vars(_constants) if name.isupper() else settings)[name] = literal_eval(value)
    reference, build = json.loads(REFERENCE.read_text()), partial(KFAC, **settings)
    if unknown := set(names) - {*CHOOSE, *CONFIRM}:
        parser.error(f"{sorted(unknown)} are not among the ordinary tasks")
    torch.set_num_threads(1)
    table = []
    for task in (load(name, args.data) for name in names or (*CHOOSE, *CONFIRM)):
        if args.record:
            reference[task.name] = record(task, build)
            REFERENCE.write_text(json.dumps(reference, indent=1) + "\n")
            continue
        known = reference[task.name]
        doubling = mean(known["losses"]) - mean(known["doubled"])
        losses = last_losses(task, build, known["steps"], args.seed, args.schedule)
        table.append([(loss - known["losses"][args.seed]) / doubling for loss in losses])
        cells = (
            f"{loss:.5g} takes {2**own:.2f}" for loss, own in zip(losses, table[-1], strict=True)
        )
        print(f"{task.name:12}", "; averaged, ".join(cells), flush=True)
    if table:
        means = (summarize(list(column)) for column in zip(*table, strict=True))
        print(f"Steps over the reference's, on {len(table)} tasks:", "; averaged, ".join(means))


if __name__ == "__main__":
    main()
