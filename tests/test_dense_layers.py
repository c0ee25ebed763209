"""Factors of Linear, Embedding and convolutions against rows found by autograd."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC, Preconditioner

from .cases import assert_near


def capture(layer, x, **settings):
    """Return the optimizer after one step, and the gradient at the layer's output."""
    optimizer = KFAC(layer, 0.0, recipe="natural", **settings)
    y = layer(x)
    dy = torch.randn_like(y)
    y.backward(dy)
    optimizer.step()
    return optimizer, dy


def check(pair, a, g, bias):
    a = F.pad(a, (0, 1), value=1.0) if bias else a
    assert_near(pair.A, a.T @ a / len(a), 1e-12)
    assert_near(pair.G, g.T @ g * len(g), 1e-12)


@pytest.mark.parametrize("leading", [(), (5,), (2, 3, 4)])
@pytest.mark.parametrize("bias", [False, True])
def test_linear(leading, bias):
    x = torch.randn(*leading, 3).double()
    optimizer, dy = capture(nn.Linear(3, 2, bias).double(), x)
    check(optimizer.factors()[""], x.reshape(-1, 3), dy.reshape(-1, 2), bias)


def test_a_sample_stands_for_all_rows():
    x = torch.randn(200, 100, 3).double() + 1
    optimizer, dy = capture(nn.Linear(3, 2, False).double(), x, sample_rows=4000)
    a, g = x.flatten(0, 1), dy.flatten(0, 1)
    assert_near(optimizer.factors()[""].A, a.T @ a / len(a), 0.07)
    assert_near(optimizer.factors()[""].G, g.T @ g * len(g), 0.07)


@pytest.mark.parametrize("shape", [(), (9,), (4, 5)])
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_embedding_is_a_linear_layer_on_one_hot_rows(shape, dtype):
    table, linear = nn.Embedding(6, 3).double(), nn.Linear(6, 3, bias=False).double()
    words, dy = torch.randint(6, shape), torch.randn(*shape, 3).double()
    pairs = []
    for layer, x in ((table, words.to(dtype)), (linear, F.one_hot(words, 6).double())):
        preconditioner = Preconditioner(layer, recipe="natural")
        layer(x).backward(dy)
        preconditioner.step()
        pairs.append(preconditioner.factors()[""])
    assert_near(pairs[0].A.diag(), pairs[1].A, 1e-12)
    assert_near(table.weight.grad, linear.weight.grad.T, 1e-9)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("seed", range(40))
def test_convolutions(seed):
    rng = random.Random(seed)
    rank, groups, bias = rng.choice([1, 2]), rng.choice([1, 1, 2]), rng.random() < 0.7

    def sizes(*choices):
        return tuple(rng.choice(choices) for _ in range(rank))

    padding = rng.choice(["same", "valid", sizes(0, 1, 2)])
    layer = getattr(nn, f"Conv{rank}d")(
        4,
        6,
        sizes(1, 2, 3),
        stride=1 if padding == "same" else sizes(1, 2),
        padding=padding,
        dilation=sizes(1, 2),
        groups=groups,
        bias=bias,
        padding_mode=rng.choice(["zeros", "zeros", "reflect", "circular"]),
    ).double()
    batched = rng.random() < 0.8
    x = torch.randn(*[2] * batched, 4, *sizes(5, 6)).double()
    # The derivative of an output by its channel's weights is that position's patch.
    patches = torch.autograd.functional.jacobian(
        lambda w: layer._conv_forward(x, w, None).movedim(int(batched), 0),
        layer.weight,
        vectorize=True,
    ).reshape(6, -1, 6, layer.weight[0].numel())
    optimizer, dy = capture(layer, x)
    rows = dy.movedim(int(batched), -1).reshape(-1, 6).chunk(groups, 1)
    for group, g in enumerate(rows):
        channel = group * 6 // groups
        a = patches[channel, :, channel]
        check(optimizer.factors()[f"group{group}" if groups > 1 else ""], a, g, bias)
        assert_near(g.T @ a, layer.weight.grad.flatten(1).chunk(groups)[group], 1e-12)
