"""The diagnostics' estimate of the critical batch: python benchmarks/critical_batch.py DIR"""

import sys
from itertools import chain, islice, repeat
from statistics import median

import torch

from kfac_gru import KFAC
from kfac_gru.compare import Task, load_task


def estimate(task: Task, batch: int) -> float:
    """Return the median of eight readings in the first half of a run."""
    torch.manual_seed(0)
    model, generator, readings = task.model(), torch.Generator().manual_seed(0), []
    optimizer, batches = KFAC(model), chain.from_iterable(map(task.batches, repeat(generator)))
    for _ in range(8):
        for own in islice(batches, task.steps // 16):
            optimizer.zero_grad()
            task.loss(model, own).backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
            optimizer.step()
        losses = (task.loss(model, own) for own in islice(batches, 16))
        readings.append(batch * optimizer.diagnostics(losses)["critical_batches"])
    return median(readings)


if __name__ == "__main__":
    for name in ("text", "etth1", "adding"):
        print(name, round(estimate(load_task(name, sys.argv[1], batch=16, steps=1500), 16)))
