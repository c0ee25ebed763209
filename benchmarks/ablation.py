"""The default recipe with identity factors, at its own best rate, on the comparison's tasks."""

import argparse
from pathlib import Path

import torch

from kfac_gru import KFAC
from kfac_gru.compare import _tasks, compare

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("tasks", nargs="*", default=list(_tasks.HIDDEN))
parser.add_argument("--data", type=Path)
parser.add_argument("--out", type=Path, default=Path("out/compare"))
args = parser.parse_args()

torch.set_num_threads(1)
tasks = [_tasks.load(name, args.data) for name in args.tasks]
identity = {"identity": lambda model, lr: KFAC(model, lr, input_power=0, gradient_power=0)}
print(compare(tasks, ["kfac"], tuned=identity, out=args.out, progress=True))
