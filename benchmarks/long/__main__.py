"""Compare the default with tuned rivals on the long tasks, on one thread."""

from argparse import ArgumentParser
from pathlib import Path

import torch

from kfac_gru import KFAC
from kfac_gru.compare import compare

from . import CHOOSE, CONFIRM, HANDWRITTEN, LINEAR, SPECIAL, UNSCHEDULED, load

parser = ArgumentParser(prog="python -m benchmarks.long", description=__doc__)
add = parser.add_argument
add(
    "tasks", nargs="*", default=[*CHOOSE, *CONFIRM, *SPECIAL, *HANDWRITTEN, *LINEAR], metavar="TASK"
)
add("--data", type=Path, required=True, metavar="DIR")
add("--optimizers", nargs="*", default=["kfac"], metavar="NAME")
add("--identity", action="store_true", help="add the default with identity factors")
add("--seeds", type=int, default=3)
add("--schedule", default="linear", help=f"{UNSCHEDULED} always run with a constant rate")
add("--tuning-runs", type=int, default=16, help="at most, for each optimizer and task")
add("--tune-only", action="store_true")
add("--out", type=Path, default=Path("out/long"), metavar="DIR")
add("--rivals", type=Path, default=Path(__file__).with_name("rivals.jsonl"), metavar="FILE")
args = parser.parse_args()

torch.set_num_threads(1)
identity = {"identity": lambda model: KFAC(model, input_power=0, gradient_power=0)}
schedules = {name: "constant" if name in UNSCHEDULED else args.schedule for name in args.tasks}
for schedule in dict.fromkeys(schedules.values()):
    result = compare(
        [load(name, args.data) for name, own in schedules.items() if own == schedule],
        args.optimizers,
        fixed=identity if args.identity else None,
        seeds=args.seeds,
        schedule=schedule,
        device="cpu",
        out=args.out,
        rivals=args.rivals,
        tuning_runs=args.tuning_runs,
        tune_only=args.tune_only,
        progress=True,
    )
    print(result)
    if not args.tune_only:
        (args.out / f"results-{schedule}.json").write_text(result.to_json())
        result.plot(args.out)
