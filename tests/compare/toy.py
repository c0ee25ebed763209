"""A linear regression that trains in milliseconds."""

import torch
from torch import nn

from kfac_gru.compare import Task


def draw(generator):
    x = torch.randn(8, 3, generator=generator)
    return x, x @ torch.tensor([[1.0], [-2.0], [0.5]])


def squared_error(model, batch):
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def regression(name="line", **changes):
    settings = {
        "model": lambda: nn.Linear(3, 1),
        "batches": lambda generator: [draw(generator)],
        "validation": [draw(torch.Generator().manual_seed(99))],
        "loss": squared_error,
        "steps": 10,
    }
    return Task(name, **settings | changes)


def sgd(rate):
    return lambda model: torch.optim.SGD(model.parameters(), rate)
