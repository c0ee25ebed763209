"""One timed training run."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR

from ._batches import place, stream
from ._optimizers import is_kfac
from ._ranks import Ranks
from ._task import Task

SCHEDULES = ("linear", "constant")
EVALUATIONS = 25
_RISE, _DECAY = 0.03, 0.7
_WARM_UP_STEPS = 20
_PREFETCH = 32  # Batches held on the device at once.
_NUMERICAL_ERRORS = (torch.linalg.LinAlgError, FloatingPointError)  # type: ignore[attr-defined]


@dataclass
class Curve:
    """The validation loss and the training time at each evaluation of a run."""

    steps: list[int] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    diverged: bool = False

    @property
    def best(self) -> float:
        return min(self.losses, default=math.inf)

    def reach(self, target: float) -> tuple[int, float] | None:
        """The steps and seconds at the first evaluation that is at or below `target`."""
        points = zip(self.steps, self.seconds, self.losses, strict=True)
        return next(((step, seconds) for step, seconds, loss in points if loss <= target), None)


def rate_factor(schedule: str, step: int, steps: int) -> float:
    """What multiplies the rate at `step`, counted from zero, in a budget of `steps`."""
    if schedule == "constant":
        return 1.0
    return min((step + 1) / (_RISE * steps), 1.0, (steps - step) / (_DECAY * steps))


def train(
    task: Task,
    build: Callable[[nn.Module], Optimizer],
    *,
    seed: int = 0,
    steps: int | None = None,
    schedule: str = "linear",
    ranks: Ranks | None = None,
    evaluations: int = EVALUATIONS,
    progress: Callable[[int, float], None] = lambda step, loss: None,
) -> Curve:
    """Train a new model, with only forward, backward and the update on the clock.

    A rival has its gradients averaged over the ranks and clipped at norm 1. K-FAC does its own
    averaging and is not clipped.
    """
    steps, ranks = steps or task.steps, ranks or Ranks()
    torch.manual_seed(seed)
    model = task.model().to(ranks.device).train()
    parameters = list(model.parameters())
    optimizer = build(model)
    rival = not is_kfac(optimizer)
    scheduler = LambdaLR(optimizer, lambda step: rate_factor(schedule, step, steps))
    batches = stream(task, seed)
    validation = [place(batch, ranks.device) for batch in task.validation]

    def update(batch: Any) -> torch.Tensor:
        optimizer.zero_grad()
        loss = task.loss(model, batch)
        loss.backward()
        if rival:
            ranks.average_gradients(parameters)
            nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        scheduler.step()
        return loss.detach()

    curve, step, seconds = Curve(), 0, 0.0
    for stop in sorted({math.ceil(steps * i / evaluations) for i in range(1, evaluations + 1)}):
        while step < stop:
            # Whatever an optimizer draws must not move the next batches or dropout masks.
            torch.manual_seed(hash((seed, step)))
            chunk = [
                place(batch, ranks.device, ranks.rank, ranks.size)
                for batch in islice(batches, min(_PREFETCH, stop - step))
            ]
            torch.manual_seed(hash((seed, step, ranks.rank)))
            ranks.synchronize()
            start = time.perf_counter()
            try:
                losses = [update(batch) for batch in chunk]
            except _NUMERICAL_ERRORS:
                # Raised from averaged quantities, so on every rank at the same step.
                losses = [torch.tensor(math.nan)]
            ranks.synchronize()
            seconds += time.perf_counter() - start
            step += len(chunk)
            if ranks.any(not torch.stack(losses).isfinite().all()):
                curve.diverged = True
                return curve
        loss = ranks.share(_evaluate(task, model, validation))
        if not math.isfinite(loss):
            curve.diverged = True
            return curve
        curve.steps.append(step)
        curve.seconds.append(seconds)
        curve.losses.append(loss)
        progress(step, loss)
    return curve


def warm_up(task: Task, build: Callable[[nn.Module], Optimizer], ranks: Ranks) -> None:
    """Pay for lazy imports, kernel compilation and first allocations in a run that is discarded."""
    train(task, build, steps=min(task.steps, _WARM_UP_STEPS), ranks=ranks, evaluations=1)


def _evaluate(task: Task, model: nn.Module, validation: list[Any]) -> float:
    model.eval()
    with torch.no_grad():
        total = sum(float(task.loss(model, batch)) for batch in validation)
    model.train()
    return total / len(validation)
