"""Two systems whose outputs have no noise. Mean squared error."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Generator, Tensor
from torch.nn import functional as F

from kfac_gru.compare import Task

from .models import EveryStep

_TRAINING, _HELD_OUT, _BATCH = 19_000, 1000, 32


def _identify(name: str, system: Callable[[Tensor], Tensor], length: int, inputs: int) -> Task:
    x = torch.randn(_TRAINING + _HELD_OUT, length, inputs, generator=Generator().manual_seed(0))
    y = system(x)

    def batches(generator: Generator) -> Iterator[tuple[Tensor, Tensor]]:
        rows = torch.randint(_TRAINING, (100, _BATCH), generator=generator)
        return zip(x[rows], y[rows], strict=True)

    return Task(
        name,
        model=partial(EveryStep, inputs, 32, y.shape[2]),
        batches=batches,
        validation=[(x[_TRAINING:], y[_TRAINING:])],
        loss=lambda model, pair: F.mse_loss(model(pair[0]), pair[1]),
        steps=3000,
        version="1",
    )


def teacher() -> Task:
    """Imitate a smaller GRU that has large weights."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(5)
        system = EveryStep(4, 12, 2).requires_grad_(False)
    for weight in system.parameters():
        weight *= 3
    return _identify("teacher", system, 16, 4)


def _swing(pushes: Tensor, tick: float = 0.3) -> Tensor:
    angle = speed = torch.zeros_like(pushes[:, 0])
    states = []
    for push in pushes.unbind(1):
        speed = speed + tick * (push - 0.5 * speed - 2 * angle.sin())
        angle = angle + tick * speed
        states.append(torch.cat([angle, speed], 1))
    return torch.stack(states, 1)


def pendulum() -> Task:
    """Follow the angle and the speed of a damped pendulum from its pushes."""
    return _identify("pendulum", _swing, 24, 1)
