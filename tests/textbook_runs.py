"""Runs that reach every branch of the textbook rule.

tests/data/released-rules.json has their outcomes at commit 9373831, and is never made again.
"""

import torch
from torch import nn
from torch.nn.utils import prune

from kfac_gru import KFAC, Ramp, Recipe


def wave(*shape, phase=0.0):
    """Numbers that look random, and are the same under every torch."""
    count = torch.Size(shape).numel()
    return (torch.arange(count, dtype=torch.float64).square() * 0.37 + phase).sin().view(shape)


def prepared(**modules):
    model = nn.ModuleDict(modules).double()
    for place, parameter in enumerate(model.parameters()):
        parameter.data.copy_(0.3 * wave(*parameter.shape, phase=place))
    return model


def take(optimizer):
    optimizer.step()
    optimizer.zero_grad()


def moods(settings):
    """A reversal, a spike, a lull, a steady gradient, bouncing, and a schedule."""
    model = prepared(
        gru=nn.GRU(3, 2),
        lstm=nn.LSTM(3, 3, proj_size=2),
        rnn=nn.RNN(3, 2),
        table=nn.Embedding(4, 2),
        hidden=nn.Linear(2, 3),
        bare=nn.ParameterList([torch.zeros(2, 200), torch.zeros(3)]),
        head=nn.Linear(3, 2),
    )
    model["hidden"].weight.data[0, 0] = 0
    optimizer = KFAC(model, 1e-4, weight_decay=0.1, anneal_steps=1, **settings)
    x, dy = wave(3, 4, 3) + 1, wave(3, 4, 2, phase=1)
    dying = [(-0.8) ** n for n in range(30)]
    for step, scale in enumerate([1, -1, 100, 1, 0.01, 0, *[1] * 50, *[-1, 1] * 50, *dying, 1, 1]):
        optimizer.param_groups[0]["lr"] = 0.008 / min(1 + step, 28) if step else 1e-4
        words = torch.tensor([0, 1, 1, 2 if 3 < step < 150 else 3])  # One row idles for long.
        y = sum(model[name](x)[0] for name in ("gru", "lstm", "rnn")) + model["table"](words)
        y = model["head"](model["hidden"](y) + model["bare"][1]) + model["bare"][0] @ wave(200)
        y.backward(dy * scale)
        model["gru"].weight_hh_l0.grad[0, 0] *= step < 10
        take(optimizer)
    return model


def forms(settings):
    """Each form of a side, each kind of layer that only some rules serve, and odd rows."""
    model = prepared(
        sparse=nn.Embedding(30, 90, sparse=True),
        attention=nn.MultiheadAttention(4, 2, bias=False),  # The gradient of its bias is rounding.
        groups=nn.Conv1d(4, 4, 1, groups=2),
        pruned=nn.Linear(4, 4),
        square=nn.Linear(170, 170),
        narrowing=nn.Linear(650, 2),
        head=nn.Linear(4, 650),
    )
    prune.custom_from_mask(model["pruned"], "weight", wave(4, 4) > 0)
    optimizer = KFAC(model, **settings | {"max_dense": 600})
    for step in range(3):
        x = wave(6, 2, 4, phase=step)
        x[0, 0], x[1, 0] = 22 * x[0, 0].sign(), 14 * x[1, 0].sign()
        outputs = [
            model["sparse"](torch.tensor([0, step, 7])),
            model["attention"](x / 9, x / 9, x / 9)[0],
            model["groups"](wave(2, 4, 600, phase=step)),
            model["pruned"](x),
            model["square"](wave(200 if step else 20, 170, phase=step)),
            model["narrowing"](wave(5, 650, phase=step)),
            model["head"](wave(2100 if step else 40, 4, phase=step)),
        ]
        loss = sum((y * wave(*y.shape, phase=step)).mean() for y in outputs)
        loss.backward(retain_graph=True)
        loss.backward()
        take(optimizer)
    return model


def unseen(settings):
    """Blocks that get gradients but never rows."""
    model = prepared(table=nn.Embedding(3, 2), gru=nn.GRU(2, 2), head=nn.Linear(2, 2))
    optimizer = KFAC(model, **settings)
    for parameter in model.parameters():
        parameter.grad = wave(*parameter.shape)
    take(optimizer)
    return model


RUNS = {run.__name__: run for run in (moods, forms, unseen)}


def outcome(run, recorded):
    """Two weighted sums of each parameter at the end of a run with the recorded settings."""
    recipe = Recipe(**{n: Ramp(**v) if isinstance(v, dict) else v for n, v in recorded.items()})
    parameters = RUNS[run]({"recipe": recipe}).parameters()
    return [(p * wave(*p.shape, phase=k)).sum().item() for p in parameters for k in (0.5, 2.0)]
