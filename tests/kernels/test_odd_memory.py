"""Odd strides, offsets, overlaps and short storages give torch's result or a Python error."""

import copy
import random

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, fuse
from kfac_gru.kernels import _moments

pytestmark = pytest.mark.native


def odd(tensor, rng, may_overlap=False):
    """Return the same values, or with an overlap some of them, in a storage that ends with them."""
    strides, size = [0] * tensor.dim(), 1
    for dim in rng.sample(range(tensor.dim()), tensor.dim()):
        strides[dim] = size * rng.choice([1, 1, 2, 3])
        size = strides[dim] * tensor.shape[dim]
    if rng.random() < 0.4:
        strides = list(tensor.contiguous().stride())
    offset = rng.choice([0, 1, 5])
    end = (
        offset + 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, strides, strict=True))
    )
    own = tensor.new_zeros(end).as_strided(tensor.shape, strides, offset).copy_(tensor.detach())
    if may_overlap and rng.random() < 0.3:
        own = own.as_strided(tensor.shape, [rng.choice([0, 1]) for _ in strides], offset)
    return own


def shorten(tensor, rng):
    storage = tensor.untyped_storage()
    storage.resize_(rng.choice([0, storage.nbytes() - 8]))


def draw_layer(rng):
    kind = rng.choice([nn.GRU, nn.LSTM, nn.RNN, nn.GRUCell, nn.LSTMCell, nn.RNNCell])
    layer = kind(rng.choice([1, 5, 17]), rng.choice([1, 6, 19])).double()
    steps = () if isinstance(layer, nn.RNNCellBase) else (rng.choice([1, 2, 9]),)
    return layer, torch.randn(*steps, rng.choice([1, 3, 7]), layer.input_size).double()


def first(result):
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("seed", range(40))
def test_a_sweep_on_odd_tensors(seed, small_steps_on_kernels):
    rng = random.Random(seed)
    stock, x = draw_layer(rng)
    layer, x = fuse(copy.deepcopy(stock)), odd(x, rng, True).requires_grad_()
    for ours, theirs in zip(layer.parameters(), stock.parameters(), strict=True):
        ours.data = odd(ours, rng, True)
        theirs.data = ours.data.contiguous()
    ys = [first(own(x)) for own in (layer, stock)]
    dy = odd(torch.randn_like(ys[0]), rng, True)
    grads = [
        torch.autograd.grad(y, [x, *m.parameters()], dy)
        for y, m in zip(ys, (layer, stock), strict=True)
    ]
    torch.testing.assert_close(*zip(ys, grads, strict=True))


@pytest.mark.parametrize("seed", range(40))
def test_a_sweep_on_a_short_storage(seed, small_steps_on_kernels):
    rng = random.Random(seed)
    layer, x = draw_layer(rng)
    optimizer, x = KFAC(layer), x.requires_grad_()
    y = first(layer(x))
    dy, is_late = torch.randn_like(y), seed % 2
    shorten(rng.choice([x, *layer.parameters(), *[dy] * is_late]), rng)
    with pytest.raises(RuntimeError, match="storage"):
        y.backward(dy) if is_late else layer(x)
    assert not optimizer.factors()


@pytest.mark.parametrize("seed", range(12))
def test_a_step_on_odd_tensors_and_then_on_a_short_storage(seed):
    rng = random.Random(seed)
    model, x = (
        nn.Sequential(nn.Linear(5, 17), nn.LayerNorm(17)).double(),
        torch.randn(9, 5).double(),
    )
    twin = copy.deepcopy(model)
    optimizer, reference = KFAC(model), KFAC(twin, kernels=False)
    for _ in range(3):
        rows = odd(x, rng, True)
        for own in (model, twin):
            own.zero_grad()
            own(rows).cos().sum().backward()
        for parameter in model.parameters():
            parameter.data, parameter.grad = odd(parameter, rng), odd(parameter.grad, rng)
            entry = optimizer.state[parameter]
            entry["momentum"] = odd(entry["momentum"], rng)
        optimizer.step()
        reference.step()
    torch.testing.assert_close(list(model.parameters()), list(twin.parameters()))
    parameter = rng.choice(list(model.parameters()))
    shorten([parameter, parameter.grad, optimizer.state[parameter]["momentum"]][seed % 3], rng)
    with pytest.raises(RuntimeError, match="storage that is too small"):
        optimizer.step()


@pytest.mark.parametrize("seed", range(12))
def test_sums_of_odd_rows(seed):
    rng = random.Random(seed)
    rows = odd(torch.randn(rng.choice([1, 9]), 2, 19).double(), rng, True)
    sums = torch.zeros(2, 19, 19).double()
    _moments.add([_moments.Rows([rows], sums)], None, 1.0, True)
    torch.testing.assert_close(sums, torch.einsum("nki,nkj->kij", rows, rows))
    shorten(rows := rows.clone(), rng)
    with pytest.raises(RuntimeError, match="storage"):
        _moments.add([_moments.Rows([rows], sums)], None, 1.0, True)
