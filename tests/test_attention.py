"""Factors of nn.MultiheadAttention against attention written out by hand."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounterWithBackend
from torch.nn import functional as F

from kfac_gru import KFAC

from .cases import assert_near


def by_hand(layer, inputs, dy):
    """Return each projection's input and output gradient, for ``[length, batch, width]``."""
    apart = layer.in_proj_weight is None
    weights = [getattr(layer, f"{p}_proj_weight") for p in "qkv"] if apart else None
    weights = weights or layer.in_proj_weight.chunk(3)
    parts = list(map(F.linear, inputs, weights, layer.in_proj_bias.chunk(3)))
    q, k, v = (part.unflatten(2, (2, 3)) for part in parts)
    chances = (torch.einsum("tbhd,sbhd->tbhs", q, k) / 3**0.5).softmax(-1)
    mixed = torch.einsum("tbhs,sbhd->tbhd", chances, v).flatten(2)
    grads = torch.autograd.grad(layer.out_proj(mixed), parts, dy)
    pairs = zip([*inputs, mixed.detach()], [*grads, dy], strict=True)
    return dict(zip(["q", "k", "v", "out_proj"], pairs, strict=True))


@pytest.mark.parametrize(("keys", "width"), [(None, 6), (8, 6), (2, 6), (4, 5)])
def test_its_factors_are_those_of_four_linear_layers(keys, width):
    layer = nn.MultiheadAttention(6, 2, kdim=width, vdim=width).double()
    nn.init.normal_(layer.in_proj_bias)
    query, dy = torch.randn(2, 4, 3, 6).double()
    inputs = [query, *([query] * 2 if keys is None else torch.randn(2, keys, 3, width).double())]
    expected, optimizer = by_hand(layer, inputs, dy), KFAC(layer, 0.0)
    layer(*inputs)[0].backward(dy)
    optimizer.step()
    assert optimizer.factors().keys() == expected.keys()
    for name, (a, g) in optimizer.factors().items():
        x, grad = (rows.flatten(0, 1) for rows in expected[name])
        x = F.pad(x, (0, int(width == 6 or name == "out_proj")), value=1.0)
        assert_near(a, x.T @ x / len(x), 1e-12)
        assert_near(g, grad.T @ grad / grad.square().sum(0).mean(), 1e-12)


@pytest.mark.parametrize("shape", [(5, 6), (3, 5, 6)])
@pytest.mark.parametrize("need_weights", [True, False])
@pytest.mark.parametrize(
    "options", [{"bias": False}, {"dropout": 0.5}, {"add_bias_kv": True, "add_zero_attn": True}]
)
def test_a_watched_call_gives_torchs_results(shape, need_weights, options):
    layer = nn.MultiheadAttention(6, 2, batch_first=True, **options).double()
    stock, x = copy.deepcopy(layer), torch.randn(shape).double()
    optimizer, results = KFAC(layer), []
    masks = {
        "attn_mask": torch.ones(5, 5, dtype=torch.bool).triu(1),
        "key_padding_mask": (torch.arange(5) > 3).expand(shape[:-1]),
    }
    for own in (layer, stock):
        torch.manual_seed(0)
        y, weights = own(x, x, x, need_weights=need_weights, **masks)
        y.square().sum().backward()
        results.append([y, weights, *(p.grad for p in own.parameters())])
    torch.testing.assert_close(*results, rtol=0, atol=1e-12)
    optimizer.step()
    assert len(optimizer.factors()) == 4


def test_a_replaced_output_weight_gets_a_block():
    layer, x = nn.MultiheadAttention(6, 2), torch.randn(4, 3, 6)
    optimizer = KFAC(layer)
    layer.out_proj.weight = optimizer.param_groups[0]["params"][2] = nn.Parameter(torch.eye(6))
    for _ in range(2):
        layer(x, x, x)[0].square().sum().backward()
        optimizer.step()
    assert "out_proj" in optimizer.factors()
    assert "Adam-style" not in optimizer.summary()


def test_the_textbook_rule_leaves_it_to_adam():
    optimizer = KFAC(nn.MultiheadAttention(6, 2), recipe="natural")
    assert optimizer.summary().count("Adam-style") == 4
    assert "this rule has no block for attention" in optimizer.summary()


@pytest.mark.parametrize("options", [{"batch_first": True}, {"kdim": 5, "add_bias_kv": True}])
def test_a_compiled_layer_takes_the_same_steps_in_two_graphs(options):
    def attend(layer, x, key):
        return layer(x, key, value=x, attn_mask=torch.ones(4, 4, dtype=torch.bool).triu(1))[0]

    torch._dynamo.reset()
    counter, results = CompileCounterWithBackend("aot_eager"), []
    for wrap in (lambda layer: layer, torch.compile(backend=counter, fullgraph=True)):
        torch.manual_seed(0)
        layer = nn.MultiheadAttention(6, 2, **options).double()
        x, key = torch.randn(4, 4, 6).double(), torch.randn(4, 4, layer.kdim).double()
        optimizer, call = (
            KFAC(layer, factor_interval=2, sample_rows=7),
            wrap(partial(attend, layer)),
        )
        for _ in range(5):
            (call(x, key) - 1).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        results.append((optimizer.factors(), layer.out_proj.weight))
    assert (counter.frame_count, len(results[1][0])) == (2, 4)
    torch.testing.assert_close(*results, rtol=0, atol=1e-9)


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_inference_keeps_the_path_that_takes_nested_tensors():
    layer = nn.MultiheadAttention(6, 2, batch_first=True).eval()
    stock, x = copy.deepcopy(layer), torch.nested.nested_tensor([torch.randn(n, 6) for n in (2, 4)])
    optimizer = KFAC(layer)
    assert optimizer._engine.watcher.on
    with torch.no_grad():
        torch.testing.assert_close(*(own(x, x, x)[0].unbind() for own in (layer, stock)))


def test_a_subclass_with_its_own_forward_keeps_its_linear_layers():
    class Own(nn.MultiheadAttention):
        def forward(self, x):
            parts = F.linear(x, self.in_proj_weight, self.in_proj_bias).chunk(3, -1)
            return self.out_proj(F.scaled_dot_product_attention(*parts))

    layer = Own(6, 2)
    layer.out_proj = nn.Linear(6, 6)
    optimizer = KFAC(layer)
    layer(torch.randn(3, 4, 6)).square().sum().backward()
    optimizer.step()
    assert list(optimizer.factors()) == ["out_proj", "in_proj_weight"]
    assert "Adam-style" not in optimizer.summary()


def test_a_frozen_query_leaves_key_and_value_their_curvature():
    layer, key = nn.MultiheadAttention(6, 2, bias=False, kdim=4, vdim=4), torch.randn(5, 3, 4)
    layer.q_proj_weight.requires_grad_(False)
    optimizer = KFAC(layer)
    layer(torch.randn(2, 3, 6), key, key)[0].square().sum().backward()
    optimizer.step()
    assert_near(optimizer.factors()["k"][0], key.flatten(0, 1).T @ key.flatten(0, 1) / 15, 1e-5)


def test_a_call_with_no_keys_adds_no_rows():
    layer, x = nn.MultiheadAttention(6, 2, add_bias_kv=True), torch.randn(4, 3, 6)
    optimizer = KFAC(layer)
    (layer(2 * x, x[:0], x[:0])[0] + layer(x, x, x)[0]).square().sum().backward()
    optimizer.step()
    rows = F.pad(x.flatten(0, 1), (0, 1), value=1.0)
    assert_near(optimizer.factors()["q"][0], rows.T @ rows / 12, 1e-5)
