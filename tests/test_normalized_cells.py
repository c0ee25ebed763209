"""Layer normalization and recurrent dropout, against a reference that is unrolled here."""

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from kfac_gru import KFAC
from kfac_gru.nn import GRU, LSTM, GRUConfig, LSTMConfig

from .cases import assert_factors, assert_near, paths
from .oracle import Tape, gru_step, lstm_step

pytestmark = pytest.mark.native


def draw(kind, seed):
    rng = random.Random(f"{kind}{seed}")
    hidden, norm = rng.choice([4, 19, 35]), seed % 3 > 0
    skip = rng.random() < 0.2
    settings = {
        "layer_norm": norm,
        "recurrent_dropout": 0.4 * (seed % 3 != 1),
        "direction": rng.choice(["forward", "reverse"]),
        "bias": rng.choice(["both", "input", "recurrent", "none"]),
        "input_mode": "skip" if skip else "linear",
        "dtype": torch.float64,
    }
    if kind == "gru":
        settings |= {"reset_after": norm or rng.random() < 0.5, "flip_z": rng.random() < 0.5}
        settings["gate_order"] = rng.choice(["reset_first", "update_first"])
    build, config = (GRU, GRUConfig) if kind == "gru" else (LSTM, LSTMConfig)
    layer = build(config(hidden if skip else 3, hidden, **settings))
    for name, parameter in layer.named_parameters():
        parameter.data += 0.3 * torch.randn_like(parameter) * name.startswith(("norm", "bias_c"))
    steps, batch = rng.choice([(1, 3), (5, 4), (7, 18)])
    return layer, torch.tensor(
        sorted([steps, *(rng.randint(1, steps) for _ in range(batch))])[::-1]
    )


def unrolled(layer, x, lengths, mask, tape):
    config = layer.config
    site = "l0" + "_reverse" * (config.direction == "reverse")
    own = {name.removesuffix(f"_{site}"): p for name, p in layer.named_parameters()}
    is_lstm = isinstance(layer, nn.LSTM)
    gates = "ifgo" if is_lstm else "irh" if config.gate_order == "update_first" else "rih"

    def product(name, a):
        if name == "P":
            return a
        side = "ih" if name[0] == "W" else "hh"
        a, place = a * mask if side == "hh" else a, gates.index(name[1])
        weight, bias, gain = (own.get(f"{k}_{side}") for k in ("weight", "bias", "norm"))
        if gain is None:
            weight, bias = (t if t is None else t.chunk(len(gates))[place] for t in (weight, bias))
            if weight is None:
                return a + (0 if bias is None else bias)
            return tape.apply(f"{site}.{name}", a, weight, bias, live)
        if side not in normed:
            pairs = zip(gates, weight.chunk(len(gates)), strict=True)
            whole = torch.cat(
                [tape.apply(f"{site}.{name[0]}{g}", a, w, None, live) for g, w in pairs], 1
            )
            normed[side] = F.layer_norm(whole, gain.shape, gain, bias).chunk(len(gates), 1)
        return normed[side][place]

    state, ys = [x.new_zeros(len(lengths), config.hidden_size)] * (1 + is_lstm), [None] * len(x)
    for t in range(len(x))[:: -1 if config.direction == "reverse" else 1]:
        live, normed = t < lengths, {}
        new = (lstm_step if is_lstm else gru_step)(product, x[t], state, config)
        if is_lstm and config.layer_norm:
            c = F.layer_norm(new[1], own["norm_c"].shape, own["norm_c"], own["bias_c"])
            new[0] = (product("Wo", x[t]) + product("Ro", state[0])).sigmoid() * c.tanh()
        state = [torch.where(live[:, None], n, s) for n, s in zip(new, state, strict=True)]
        ys[t] = state[0] * live[:, None]
    return [torch.stack(ys), *state]


def loss(results):
    return sum((r.flatten() * torch.arange(r.numel()).cos()).sum() for r in results)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("seed", range(12))
@pytest.mark.parametrize("kind", ["gru", "lstm"])
def test_values_gradients_and_factors_equal_the_references(kind, seed, kernels):
    layer, lengths = draw(kind, seed)
    x = torch.randn(lengths[0], len(lengths), layer.input_size).double().requires_grad_()
    leaves, tape = [x, *layer.parameters()], Tape()
    torch.manual_seed(1)
    mask = F.dropout(x.new_ones(len(lengths), layer.hidden_size), layer.config.recurrent_dropout)
    expected = unrolled(layer, x, lengths, mask, tape)
    loss(expected).backward()
    grads = [leaf.grad for leaf in leaves]
    x.grad = None
    layer.zero_grad()

    def forward():
        torch.manual_seed(1)
        y, state = layer(pack_padded_sequence(x, lengths))
        return [pad_packed_sequence(y)[0], *(s[0] for s in (state if kind == "lstm" else [state]))]

    optimizer = KFAC(layer, 0.0, recipe="natural", kernels=kernels)
    loss(actual := forward()).backward()
    with torch.no_grad():
        inferred = forward()
    ours = [*actual, *inferred, *(leaf.grad for leaf in leaves)]
    for value, wanted in zip(ours, [*expected, *expected, *grads], strict=True):
        assert_near(value, wanted, 1e-9)
    optimizer.step()
    assert paths(optimizer) == {"fused" if kernels else "recompute"}
    assert_factors(optimizer, tape, 1e-8)


def test_dropout_is_off_in_evaluation():
    layer, stock = LSTM(LSTMConfig(3, 4, recurrent_dropout=0.5, num_layers=2)), nn.LSTM(3, 4, 2)
    layer.load_state_dict(stock.state_dict())
    x, state = torch.randn(5, 2, 3), (torch.randn(2, 2, 4), torch.randn(2, 2, 4))
    torch.testing.assert_close(layer.eval()(x, state), stock(x, state))
    assert not layer.train()(x, state)[0].allclose(stock(x, state)[0])


def test_norms_start_as_the_identity():
    layer = LSTM(LSTMConfig(3, 4, layer_norm=True))
    assert all(getattr(layer, f"norm_{n}_l0").eq(1).all() for n in ("ih", "hh", "c"))
    assert not layer.bias_c_l0.any()


def test_layer_norm_needs_the_reset_after_the_product():
    with pytest.raises(ValueError, match="layer_norm needs reset_after=True"):
        GRUConfig(3, 4, layer_norm=True, reset_after=False)
