"""What one rank of a job computes and sends, measured with no second process."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from kfac_gru import KFAC
from kfac_gru.distributed._communicator import Communicator
from kfac_gru.distributed._replicas import average_gradients

from ._task import Task
from ._timing import Cost, measure
from ._train import Build, Conditions


class _Twins(Communicator):
    """The first of two ranks that get the same batches. It counts what it would send."""

    size, owns_gradients = 2, True
    bytes = messages = steps = 0

    def gather_objects(self, value: Any) -> list[Any]:
        return [value, value]

    def _allreduce(self, purpose: str, flat: Tensor) -> None:
        self._broadcast(purpose, flat.mul_(2), 0)

    def _broadcast(self, purpose: str, flat: Tensor, root: int) -> None:
        self.bytes, self.messages = self.bytes + flat.nbytes, self.messages + 1

    def joined(self, build: Build, model: nn.Module) -> Optimizer:
        """Build an optimizer that exchanges with the twin, and start counting anew."""
        optimizer, parameters = build(model), list(model.parameters())
        self.bytes = self.messages = self.steps = 0
        if isinstance(optimizer, KFAC):
            ranks = optimizer._engine.ranks
            ranks.group, ranks.placement, ranks.settled = self, "root", True

        def before_step(*_: Any) -> None:
            self.steps += 1
            if not isinstance(optimizer, KFAC):
                average_gradients(self, parameters, weight=1.0, step=0)

        optimizer.register_step_pre_hook(before_step)
        return optimizer


def measure_ranks(task: Task, builds: Sequence[Build], conditions: Conditions) -> list[Cost]:
    """Time each optimizer on one rank with whole batches, and count its traffic. Collective.

    Each result's ``on_link(steps, ranks, gigabits, latency)`` is the model of :func:`sweep`.
    """
    alone, groups = replace(conditions, comm=None), [_Twins() for _ in builds]
    field = [(partial(g.joined, build), alone) for g, build in zip(groups, builds, strict=True)]
    pairs = zip(measure(task, field), groups, strict=True)
    costs = [replace(c, bytes=g.bytes / g.steps, messages=g.messages / g.steps) for c, g in pairs]
    return conditions.ranks.share(costs)
