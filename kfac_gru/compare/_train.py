"""One training run."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from kfac_gru import KFAC, fuse
from kfac_gru.distributed._replicas import average_gradients

from ._averaging import Averaging
from ._batches import place, stream
from ._curve import Curve
from ._errors import SetupError
from ._ranks import Ranks
from ._task import Task

Build = Callable[[nn.Module], Optimizer]

SCHEDULES = ("linear", "constant", "averaged", "plateau")
EVALUATIONS = 25
_RISE, _DECAY = 0.03, 0.7
_PREFETCH = 32  # Batches held on the device at once.
_NUMERICAL_ERRORS = (torch.linalg.LinAlgError, FloatingPointError)  # type: ignore[attr-defined]


@dataclass(frozen=True)
class Conditions:
    """What a run trains under, as in :func:`compare`. Without `kernels`, layers stay stock."""

    schedule: str = "linear"
    clip: float | None = 1.0
    device: str | torch.device = "cpu"
    comm: Any = None
    kernels: bool = True

    def __post_init__(self) -> None:
        if self.clip is not None and not self.clip > 0:
            raise SetupError(f"clip must be above 0, or None, got {self.clip}")
        if (schedule := self.schedule) not in SCHEDULES:
            raise SetupError(f"unknown schedule '{schedule}'; choose from {', '.join(SCHEDULES)}")

    @property
    def ranks(self) -> Ranks:
        return Ranks(self.device, self.comm)


def rate_factor(step: int, steps: int) -> float:
    """What the linear schedule multiplies the rate by at `step`, counted from zero, of `steps`."""
    return min((step + 1) / (_RISE * steps), 1.0, (steps - step) / (_DECAY * steps))


class Run:
    """A new model in training."""

    def __init__(
        self, task: Task, build: Build, conditions: Conditions, seed: int, budget: int
    ) -> None:
        self.step, self.diverged = 0, False
        self._task, self._conditions, self._seed = task, conditions, seed
        self._ranks = conditions.ranks  # With buffers of its own.
        torch.manual_seed(seed)
        self._model = task.model().to(conditions.device).train()
        if conditions.kernels:
            fuse(self._model)
        self._parameters = list(self._model.parameters())
        self._optimizer = build(self._model)
        lacks_mean = conditions.schedule == "averaged" and not hasattr(self._optimizer, "eval")
        self._averaging: Any = Averaging(self._optimizer) if lacks_mean else self._optimizer
        self._batches = stream(task, seed)
        self._linear = self._plateau = None
        if conditions.schedule == "linear":
            self._linear = LambdaLR(self._optimizer, lambda step: rate_factor(step, budget))
        elif conditions.schedule == "plateau":
            self._plateau = ReduceLROnPlateau(self._optimizer, factor=0.5, patience=1, threshold=0)

    def advance(self, stop: int) -> None:
        """Train until step `stop`, or until the run diverges."""
        for work in self.turns(stop):
            work()

    def turns(self, stop: int) -> Iterator[Callable[[], None]]:
        """Yield what :meth:`advance` does as pieces of work, whose batches are ready."""
        ranks = self._ranks
        while self.step < stop and not self.diverged:
            # Whatever an optimizer or another run draws must not move batches or dropout masks.
            torch.manual_seed(hash((self._seed, self.step)))
            chunk = [
                place(batch, ranks.device, ranks.rank, ranks.size)
                for batch in islice(self._batches, min(_PREFETCH, stop - self.step))
            ]
            torch.manual_seed(hash((self._seed, self.step, ranks.rank)))
            losses: list[torch.Tensor] = []
            yield partial(self._updates, chunk, losses)
            self.step += len(chunk)
            is_finite = bool(torch.stack(losses).isfinite().all())
            self.diverged = not all(ranks.group.gather_objects(is_finite))

    def validate(self, averaged: bool = False) -> float:
        """The validation loss, which the plateau schedule also reads."""
        ranks, batches = self._ranks, self._task.validation
        self._model.eval()
        if averaged:
            self._averaging.eval()
        with torch.no_grad():
            total = sum(
                float(self._task.loss(self._model, place(b, ranks.device))) for b in batches
            )
        self._model.train()
        if averaged:
            self._averaging.train()
        loss = ranks.share(total / len(batches))
        self.diverged |= not math.isfinite(loss)
        if self._plateau is not None:
            self._plateau.step(loss)
        return loss

    def _updates(self, chunk: list[Any], losses: list[torch.Tensor]) -> None:
        try:
            losses += map(self._update, chunk)
        except _NUMERICAL_ERRORS:
            # Raised from averaged quantities, so on every rank at the same step.
            losses.append(torch.tensor(math.nan))

    def _update(self, batch: Any) -> torch.Tensor:
        self._optimizer.zero_grad()
        loss = self._task.loss(self._model, batch)
        loss.backward()
        if isinstance(self._optimizer, KFAC):
            self._optimizer.average_gradients()
        elif self._ranks.size > 1:  # With the very code that K-FAC uses.
            average_gradients(self._ranks.group, self._parameters, weight=1.0, step=0)
        if self._conditions.clip is not None:
            nn.utils.clip_grad_norm_(self._parameters, self._conditions.clip)
        self._optimizer.step()
        if self._linear is not None:
            self._linear.step()
        return loss.detach()


def train(
    task: Task,
    build: Build,
    conditions: Conditions | None = None,
    *,
    seed: int = 0,
    steps: int | None = None,
    evaluations: int = EVALUATIONS,
    progress: Callable[[int, float], None] = lambda step, loss: None,
) -> Curve:
    """Train a new model for `steps`, by default the task's, and validate at even intervals.

    The result has the ``steps`` and ``losses`` of the evaluations, and the ``best`` loss that
    counts. `progress` is called with each of them.
    """
    steps, conditions = steps or task.steps, conditions or Conditions()
    run, curve = Run(task, build, conditions, seed, steps), Curve()
    # A schedule that is not fitted to the budget keeps its interval, so a longer run extends it.
    span = steps if conditions.schedule == "linear" else task.steps
    while run.step < steps:
        count = run.step * evaluations // span + 1
        run.advance(min(math.ceil(span * count / evaluations), steps))
        loss = run.validate(conditions.schedule == "averaged")
        if run.diverged:
            curve.diverged = True
            return curve
        curve.steps.append(run.step)
        curve.losses.append(loss)
        progress(run.step, loss)
    curve.annealed = conditions.schedule == "linear"
    return curve
