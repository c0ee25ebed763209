"""Cells and layers that are called one time step at a time, on the kernels."""

import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kfac_gru import KFAC, fuse

from ..cases import CELLS, Case, assert_factors, assert_near, paths

pytestmark = [pytest.mark.native, pytest.mark.usefixtures("small_steps_on_kernels")]


@pytest.mark.parametrize("kind", CELLS)
def test_values_gradients_and_factors_equal_the_oracle(instruction_set, kind):
    for seed, (hidden, batch) in enumerate([(3, 1), (17, 7), (70, 26)]):
        case = Case(kind, seed, hidden=hidden, batch=batch)
        optimizer, outputs = case.capture()
        twin, expected, tape = case.oracle()
        assert paths(optimizer) == {"fused"}
        grads = ([p.grad for p in layer.parameters()] for layer in (case.layer, twin))
        for actual, wanted in [*zip(outputs, expected, strict=True), *zip(*grads, strict=True)]:
            assert_near(actual, wanted, 1e-11, f"seed {seed}")
        assert_factors(optimizer, tape)


def unrolled(cell, xs, call=lambda cell, *arguments: cell(*arguments)):
    h = xs.new_zeros(xs.shape[1], cell.hidden_size)
    return torch.stack([h := call(cell, x, h) for x in xs]).square().sum()


def twice(cell, xs):
    loss = unrolled(cell, xs)
    torch.autograd.grad(loss, xs, retain_graph=True)
    loss.backward(retain_graph=True)
    loss.backward()


def edited_between_graphs(cell, xs):
    first = unrolled(cell, xs)
    first.backward()
    cell.weight_hh.data.mul_(0.5)
    cell.bias_ih.data = cell.bias_ih.data + 1
    unrolled(cell, xs).backward()


def penalty(cell, xs):
    (slope,) = torch.autograd.grad(loss := unrolled(cell, xs), xs, create_graph=True)
    (loss + slope.square().sum()).backward()


def saving(reentrant):
    def call(cell, x, h):
        return checkpoint(cell, x, h, use_reentrant=reentrant)

    return lambda cell, xs: (unrolled(cell, xs, call) + unrolled(cell, xs)).backward()


def hooked(cell, xs):
    cell.weight_hh.register_hook(lambda grad: grad.clamp(-0.1, 0.1))
    cell.weight_ih.requires_grad_(False)
    unrolled(cell, xs.repeat(8, 6, 1)).backward()


@pytest.mark.parametrize(
    "use", [twice, edited_between_graphs, penalty, saving(True), saving(False), hooked]
)
def test_gradients_that_are_put_off_arrive_as_the_stock_cells_do(use):
    stock, xs = nn.GRUCell(3, 5).double(), torch.randn(6, 4, 3).double().requires_grad_()
    cell = fuse(copy.deepcopy(stock))
    for own in (cell, stock):
        use(own, xs)
    torch.testing.assert_close(*([p.grad for p in own.parameters()] for own in (cell, stock)))


@pytest.mark.parametrize("bidirectional", [False, True])
def test_long_inference_on_a_small_batch(bidirectional):
    stock, x = nn.LSTM(3, 5, bidirectional=bidirectional).double(), torch.randn(700, 7, 3).double()
    x = nn.utils.rnn.pack_padded_sequence(x, [700, 650, 400, 300, 292, 20, 1])
    with torch.no_grad():
        (y, states), (expected, finals) = fuse(copy.deepcopy(stock))(x), stock(x)
    torch.testing.assert_close((y.data, states), (expected.data, finals))


@pytest.mark.parametrize("batch", [4, 16])
def test_inference_keeps_no_reserve(batch):
    layer, x = fuse(nn.LSTM(3, 8)), torch.randn(5000, batch, 3)

    def largest_over_output(training):
        with torch.set_grad_enabled(training), torch.profiler.profile(profile_memory=True) as log:
            y, _ = layer(x)
        return max(event.self_cpu_memory_usage for event in log.events()) / y.nbytes

    assert largest_over_output(training=True) > 4
    assert largest_over_output(training=False) == 1


def test_a_wide_layers_state_is_not_padded():
    layer = nn.LSTM(4, 200)
    optimizer = KFAC(layer)
    layer(torch.randn(4, 4, 4))[0].sum().backward()
    optimizer.step()
    entry = optimizer.state[layer.weight_hh_l0]
    assert (entry["A_root"].shape, entry["G_root"].shape) == ((1, 8, 201), (4, 0, 200))
