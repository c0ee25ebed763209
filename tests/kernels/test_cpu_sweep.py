"""The native sweeps, on each instruction set that runs here, against float64 autograd."""

import copy
import ctypes
import io
import warnings

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, fuse
from kfac_gru.kernels import _cell
from kfac_gru.kernels.cpu import library, sweep

from ..cases import KINDS, Case, assert_factors, assert_near, paths

pytestmark = pytest.mark.native


def is_fused(output):
    pending, names = [output.grad_fn], set()
    while pending:
        names.add(type(node := pending.pop()).__name__)
        pending += [child for child, _ in node.next_functions if child is not None]
    return "_SweepBackward" in names


def results(layer, x, *state):
    x = x.detach().requires_grad_()
    y = layer(x, *state)[0]
    loss = (y * torch.arange(y.numel()).view(y.shape).cos()).sum()
    return [y, *torch.autograd.grad(loss, [x, *layer.parameters()])]


@pytest.mark.parametrize("kind", KINDS)
def test_values_gradients_and_factors_equal_the_oracle(instruction_set, kind):
    for seed, (hidden, batch) in enumerate([(3, 1), (4, 5), (17, 7), (33, 13), (70, 26)]):
        case = Case(kind, seed, hidden=hidden, batch=batch)
        optimizer, outputs = case.capture()
        twin, expected, tape = case.oracle()
        one_step = len(case.x) == 1 and "sorted" not in case.form and "variant" not in kind
        assert paths(optimizer) == {"recompute" if one_step else "fused"}
        assert f"recurrent layers: native {instruction_set}" in optimizer.summary()
        grads = ([p.grad for p in layer.parameters()] for layer in (case.layer, twin))
        for actual, wanted in [*zip(outputs, expected, strict=True), *zip(*grads, strict=True)]:
            assert_near(actual, wanted, 1e-11, f"seed {seed}")
        assert_factors(optimizer, tape)


@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
@pytest.mark.parametrize("shape", [(2000, 2, 5, 19), (3, 200, 300, 35), (4, 3, 7, 270)])
def test_float32_is_about_as_exact_as_the_stock_layer(instruction_set, layer, shape):
    stock, x = layer(*shape[2:]), torch.randn(shape[:3])
    exact = results(fuse(copy.deepcopy(stock).double()), x.double())  # Checked just above.
    ours, theirs = results(fuse(copy.deepcopy(stock)), x), results(stock, x)
    for wanted, *both in zip(exact, ours, theirs, strict=True):
        error, allowed = ((value - wanted).norm() for value in both)
        assert error <= 3 * allowed


def test_without_gradients_the_values_are_the_same(instruction_set):
    for batch in (2, 9):
        layer, x = fuse(nn.GRU(3, 20, 2, bidirectional=True)), torch.randn(6, batch, 3)
        with torch.inference_mode():
            unrecorded = layer(x)
        torch.testing.assert_close(unrecorded, layer(x))


def test_threads_repeat_bit_for_bit(instruction_set):
    layer, x = fuse(nn.GRU(40, 70)), torch.randn(12, 37, 40)
    alone = results(layer, x)
    torch.set_num_threads(3)
    try:
        first, second = results(layer, x), results(layer, x)
    finally:
        torch.set_num_threads(1)
    torch.testing.assert_close(first, second, rtol=0, atol=0)
    torch.testing.assert_close(first, alone, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 1e30])
@pytest.mark.parametrize("layer", [nn.GRU, nn.LSTM, nn.RNN])
def test_bad_numbers_pass_through_as_in_torch(instruction_set, layer, value):
    stock, x = layer(3, 18).double(), torch.randn(5, 4, 3).double()
    x[2, 1, 0] = value
    ours, theirs = results(fuse(copy.deepcopy(stock)), x), results(stock, x)
    torch.testing.assert_close(ours[0], theirs[0], equal_nan=True)
    assert [t.isfinite().all() for t in ours] == [t.isfinite().all() for t in theirs]


def test_any_strides_are_read_rightly():
    stock = nn.GRU(4, 6).double()
    stock.weight_hh_l0.data = stock.weight_hh_l0.data.T.contiguous().T
    x, h0 = torch.randn(8, 3, 5).double()[::2].permute(2, 1, 0), torch.randn(6).double()
    arguments = x, h0.expand(1, 3, 6)
    ours = results(fuse(copy.deepcopy(stock)), *arguments)
    torch.testing.assert_close(ours, results(stock, *arguments))


@pytest.mark.parametrize("name", ["weight_ih", "weight_hh", "bias_ih", "bias_hh"])
def test_a_weight_of_the_wrong_shape_never_reaches_the_kernel(name):
    layer = fuse(nn.GRU(4, 6))
    parameter = getattr(layer, f"{name}_l0")
    parameter.data = parameter.data[:-3]
    with pytest.raises((ValueError, RuntimeError), match="shape"):
        layer(torch.randn(2, 3, 4))


def test_bad_batch_sizes_and_a_weight_that_changes_before_backward():
    layer, x = fuse(nn.GRU(4, 6)), torch.randn(5, 4)
    weights = _cell.Weights(*layer.parameters())
    with pytest.raises(ValueError, match="never grow"):
        sweep.sweep(_cell.STOCK["gru"], x, [2, 3], [torch.zeros(1, 2, 6)], weights, False)
    loss = layer(x)[0].sum()
    layer.weight_hh_l0.data = torch.zeros(3, 2)
    with pytest.raises(RuntimeError, match="changed its shape"):
        loss.backward()


def second_derivative(layer, x):
    x = x.requires_grad_()
    (slope,) = torch.autograd.grad(layer(x)[0].square().sum(), x, create_graph=True)
    return torch.autograd.grad(slope.square().sum(), list(layer.parameters()))


UNCOVERED = {
    "double backward": second_derivative,
    "torch.func": lambda layer, x: torch.func.jacrev(lambda x: layer(x)[0])(x),
    "batched gradients": lambda layer, x: torch.autograd.functional.jacobian(
        lambda x: layer(x)[0], x, vectorize=True
    ),
    "one time step in bfloat16": lambda layer, x: layer.bfloat16()(x[:1].bfloat16())[0],
    "an empty batch": lambda layer, x: layer(x[:, :0])[0],
    "another device": lambda layer, x: layer.to("meta")(x.to("meta"))[0].shape,
}


@pytest.mark.parametrize("use", UNCOVERED.values(), ids=UNCOVERED)
def test_what_the_kernels_do_not_cover_gives_torchs_result(use):
    stock, x = nn.GRU(3, 4), torch.randn(3, 2, 3)
    torch.testing.assert_close(use(fuse(copy.deepcopy(stock)), x.clone()), use(stock, x.clone()))


def test_only_that_model_is_affected_and_only_while_the_optimizer_lives():
    layer, other, x = nn.GRU(3, 4), nn.GRU(3, 4), torch.randn(3, 2, 3)
    keys, optimizer = list(layer.state_dict()), KFAC(layer)
    assert is_fused(layer(x)[0])
    assert (type(layer), list(layer.state_dict())) == (nn.GRU, keys)
    torch.save(layer, file := io.BytesIO())
    assert b"kfac_gru" not in file.getvalue()
    assert not any(is_fused(stock(x)[0]) for stock in (other, copy.deepcopy(layer)))
    del optimizer
    assert not is_fused(layer(x)[0])
    optimizer = KFAC(layer, kernels=False)
    assert not is_fused(layer(x)[0])
    assert "recurrent layers: torch" in optimizer.summary()


def test_with_no_library_there_is_one_warning_and_the_same_training(monkeypatch):
    def train():
        torch.manual_seed(0)
        layer, x = nn.GRU(3, 4).double(), torch.randn(3, 2, 3).double()
        optimizer = KFAC(layer)
        for _ in range(3):
            layer(x)[0].square().mean().backward()
            optimizer.step()
        return list(layer.parameters())

    def missing(path):
        raise OSError("no such file")

    expected = train()
    with monkeypatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(ctypes, "CDLL", missing)
        library.load.cache_clear()
        try:
            torch.testing.assert_close(train(), expected)
        finally:
            library.load.cache_clear()
    assert ["install GCC or Clang" in str(warning.message) for warning in caught] == [True]
