"""What the recurrent weights' longer reach earns: python -m benchmarks.many_rows DIR

It shows only at a large batch, so ordinary tasks take many of their batches as one.
"""

import math
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import Any
from unittest.mock import patch

import torch
from torch.utils._pytree import tree_map

from kfac_gru import KFAC
from kfac_gru._update import gains
from kfac_gru.compare import Task
from kfac_gru.compare._batches import stream
from kfac_gru.compare._train import train

from .long import load

#: How many batches go into one, and the steps.
RUNS = {"batch512": (1, 225), "epochs512": (1, 200), "words": (32, 100)}
RUNS |= {"waveform": (32, 150), "denoise": (32, 150), "spaces": (32, 150), "teacher": (32, 200)}
SEEDS = range(7, 13)


def enlarged(task: Task, times: int) -> Task:
    def batches(generator: torch.Generator) -> Iterator[Any]:
        small = stream(task, generator.initial_seed())
        while True:
            yield tree_map(lambda *parts: torch.cat(parts), *islice(small, times))

    return replace(task, batches=batches)


def last_losses(task: Task, steps: int) -> torch.Tensor:
    return torch.tensor([train(task, KFAC, seed=s, steps=steps, evaluations=1).best for s in SEEDS])


if __name__ == "__main__":
    torch.set_num_threads(1)
    reach = gains._reach
    for name, (times, steps) in RUNS.items():
        task = enlarged(load(name, sys.argv[1]), times)
        longer = last_losses(task, steps)
        with patch.object(gains, "_reach", lambda site, block, _: reach(site, block, math.inf)):
            same = last_losses(task, steps)
        lower = int((longer < same).sum())
        print(f"| `{name}` | {longer.mean():.4g} | {same.mean():.4g} | {lower} |", flush=True)
