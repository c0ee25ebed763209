"""Autocast and 16-bit weights on the CPU kernels, beside the stock layer and the float64 oracle."""

import copy
import itertools

import pytest
import torch
from torch import nn
from torch._subclasses import FakeTensorMode

from kfac_gru import KFAC, fuse
from kfac_gru import nn as variants
from kfac_gru.kernels.cpu import library

from ..cases import CELLS, KINDS, Case, assert_factors, paths
from .test_cpu_sweep import is_fused

pytestmark = [pytest.mark.native, pytest.mark.filterwarnings("ignore:LSTM with projections")]
SINGLE, BRAIN, HALF = torch.float32, torch.bfloat16, torch.float16


@pytest.fixture
def no_onednn(monkeypatch):
    """On a CPU with no instructions for bfloat16, torch's own LSTM fails on oneDNN."""
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)


def draw(kind, seed, dtype, hidden=19):
    case = Case(kind, seed, hidden=hidden, dropout=False, form=["padded", "unsorted"][seed % 2])
    case.x = torch.randn(6, *case.x.shape[1:]) * case.x.std()
    case.lengths, case.loss_on = case.lengths + 6 - case.lengths.max(), "both"
    return case.to("cpu", dtype)


def error(tensors, exact):
    return sum((t - e).norm() / e.norm() for t, e in zip(tensors, exact, strict=True))


def under(autocast, forward):
    return torch.autocast("cpu", enabled=autocast)(forward)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [*itertools.product(KINDS, [SINGLE, BRAIN, HALF]), *itertools.product(CELLS, [SINGLE])],
)
def test_types_errors_and_factors(no_onednn, kind, dtype):
    assert_like_stock(kind, dtype, hidden=19)


def assert_like_stock(kind, dtype, hidden):
    """Weights in float32 run under autocast."""
    for seed in (0, 2 if kind in CELLS else 1):
        case = draw(kind, seed, dtype, hidden)
        case.forward = under(dtype == SINGLE, case.forward)
        twin, exact, tape = case.oracle()
        exact += [p.grad for p in twin.parameters()]
        theirs = case.capture(kernels=False)[1] + [p.grad for p in case.layer.parameters()]
        optimizer, ours = case.capture()
        ours += [p.grad for p in case.layer.parameters()]
        assert paths(optimizer) == {"fused"}
        assert [t.dtype for t in ours] == [t.dtype for t in theirs]
        values = 1 + len(case.initial)
        for part in (slice(values), slice(values, None)):
            assert error(ours[part], exact[part]) <= error(theirs[part], exact[part])
        assert_factors(optimizer, tape, 2 * torch.finfo(BRAIN if dtype == SINGLE else dtype).eps)


@pytest.mark.parametrize("dtype", [SINGLE, BRAIN])
@pytest.mark.parametrize("kind", ["gru", "lstm", "lstm_proj", "rnn_tanh", "gru_variant"])
def test_the_same_where_products_round_their_factors(no_onednn, kind, dtype):
    """At a ReLU's kink either side's error is chance: any rounding may switch a unit."""
    assert_like_stock(kind, dtype, hidden=129)


@pytest.mark.parametrize(
    ("batch", "inputs", "hidden"), [(5, 1, 128), (3, 515, 133), (213, 30, 261)]
)
def test_products_round_their_factors_and_nothing_else(batch, inputs, hidden):
    """Of an odd number of terms, the last stays as it is."""
    has_them = all(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "sse4a")))
    if not has_them or library.load().instruction_set not in ("AVX512", "chosen"):
        pytest.skip("no products in bfloat16 here")

    def product(a, b):
        even = len(b) // 2 * 2
        left, right = (m.bfloat16().double() for m in (a[:, :even], b[:even]))
        return (left @ right + a[:, even:].double() @ b[even:].double()).float()

    layer = fuse(variants.RNN(variants.RNNConfig(inputs, hidden, activation="none", bias="none")))
    layer.weight_hh_l0.detach().zero_()
    x, weight = torch.randn(9, batch, inputs, requires_grad=True), layer.weight_ih_l0
    exact, y = layer(x)[0], under(True, layer)(x)[0]
    y.backward(dy := torch.randn_like(y))
    rows, g = x.flatten(0, 1), dy.flatten(0, 1).float()
    torch.testing.assert_close(exact, x @ weight.T)
    torch.testing.assert_close(
        y.flatten(0, 1), product(rows, weight.T).to(y), atol=1e-4, rtol=0.008
    )
    torch.testing.assert_close(x.grad.flatten(0, 1), product(g, weight))
    torch.testing.assert_close(weight.grad, product(g.T, rows), atol=1e-4, rtol=1e-5)


LAYERS = {
    "gru": lambda: nn.GRU(4, 4, 2),
    "lstm": lambda: nn.LSTM(4, 4, 2),
    "rnn": lambda: nn.RNN(4, 4),
    "norm": lambda: variants.LSTM(variants.LSTMConfig(4, 4, layer_norm=True)),
    "dropout": lambda: variants.GRU(variants.GRUConfig(4, 4, recurrent_dropout=0.5)),
    "skip": lambda: variants.RNN(variants.RNNConfig(4, 4, input_mode="skip")),
}


def types(layer, x, state):
    is_lstm = isinstance(layer, nn.LSTM)
    with torch.autocast("cpu"):
        y, finals = layer(x, (state, state) if is_lstm else state)
    return y, [t.dtype for t in (y, *(finals if is_lstm else [finals]))]


@pytest.mark.parametrize("name", LAYERS)
def test_autocast_takes_any_mix_of_types(no_onednn, name):
    for weights, inputs, states in itertools.product([SINGLE, BRAIN], repeat=3):
        if (name, weights, states) == ("norm", BRAIN, SINGLE):
            continue  # torch's layer_norm refuses it.
        stock = LAYERS[name]().to(weights)
        x, state = torch.randn(3, 2, 4).to(inputs), torch.randn(stock.num_layers, 2, 4).to(states)
        y, ours = types(fuse(copy.deepcopy(stock)), x, state)
        assert is_fused(y)
        assert ours == types(stock, x, state)[1], (weights, inputs, states)


def test_an_lstm_has_the_types_that_onednn_gives():
    with FakeTensorMode():  # It needs no instructions for bfloat16.
        _, expected = types(nn.LSTM(4, 4), torch.randn(3, 2, 4), torch.randn(1, 2, 4))
    assert types(fuse(nn.LSTM(4, 4)), torch.randn(3, 2, 4), torch.randn(1, 2, 4))[1] == expected


def test_autocast_leaves_float64_alone():
    stock, x = nn.RNN(3, 4).double(), torch.randn(3, 2, 3).double()
    y, _ = under(True, fuse(copy.deepcopy(stock)))(x)
    assert is_fused(y)
    torch.testing.assert_close(y, stock(x)[0])


@pytest.mark.parametrize(("weights", "inputs"), [(SINGLE, BRAIN), (BRAIN, SINGLE), (BRAIN, HALF)])
def test_without_autocast_a_mix_is_torchs_error(small_steps_on_kernels, weights, inputs):
    for layer in (nn.GRU(3, 4), nn.GRUCell(3, 4)):
        with pytest.raises((ValueError, RuntimeError), match="dtype"):
            fuse(layer.to(weights))(torch.randn(2, 3).to(inputs))


def test_the_summary_says_why_a_cell_with_16_bit_weights_stays_with_torch(small_steps_on_kernels):
    optimizer = KFAC(cell := nn.GRUCell(3, 4).bfloat16())
    assert not is_fused(cell(torch.randn(2, 3).bfloat16()))
    assert "does not repay widening" in optimizer.summary()
