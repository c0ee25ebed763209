"""The factors of every recurrent kind equal those of the unrolled oracle."""

import pytest
import torch

from kfac_gru import KFAC
from kfac_gru._curvature.site import Site

from .cases import CELLS, KINDS, Case, assert_factors, assert_near


def draws(gru, others):
    return [(k, seed) for k in KINDS + CELLS for seed in range(gru if "gru" in k else others)]


@pytest.mark.parametrize(("kind", "seed"), draws(40, 15))
def test_factors_outputs_and_gradients_equal_the_oracles(kind, seed):
    case = Case(kind, seed)
    twin, expected, tape = case.oracle()
    optimizer, outputs = case.capture(kernels=False)
    assert_factors(optimizer, tape)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert_near(actual, wanted, 1e-12)
    for ours, theirs in zip(case.layer.parameters(), twin.parameters(), strict=True):
        assert_near(ours.grad, theirs.grad, 1e-10)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("kind", "seed"), draws(8, 4))
def test_watched_layer_computes_what_the_stock_one_does(kind, seed, dtype):
    case = Case(kind, seed).to("cpu", dtype)
    y, finals = case.forward()
    stock = torch.autograd.grad(case.loss(y, finals), list(case.layer.parameters()))
    optimizer, outputs = case.capture(kernels=False)
    grads = [p.grad for p in case.layer.parameters()]
    for actual, wanted in zip([*outputs, *grads], [y, *finals, *stock], strict=True):
        assert_near(actual, wanted, 30 * torch.finfo(dtype).eps)
    assert_factors(optimizer, case.oracle()[2], 1e-4)


@pytest.fixture
def delivered(monkeypatch):
    """The rows that captures hand to each site."""
    rows, add = {}, Site.add

    def spy(site, new, total, path, chosen=None):
        joined = {k: torch.cat(v, 1) if isinstance(v, tuple) else v for k, v in new.items()}
        read = {k: v if chosen is None else v[chosen] for k, v in joined.items()}
        rows.setdefault(site, []).append(read)
        add(site, new, total, path, chosen)

    monkeypatch.setattr(Site, "add", spy)
    return rows


@pytest.mark.parametrize(("kind", "seed"), draws(6, 6))
def test_rows_multiply_out_to_autograds_gradient(kind, seed, delivered):
    Case(kind, seed).capture()
    assert delivered
    for site, calls in delivered.items():
        rows = {f: torch.cat([call[key] for call in calls]) for key, f in site.factors.items()}
        for block in site.blocks:
            a, g = (rows[s.factor][:, list(s.index)] for s in (block.inputs, block.gradients))
            assert_near(torch.einsum("nko,nki->koi", g, a).flatten(0, 1), block.weight.grad, 1e-10)
            if block.bias is not None:
                assert_near(g.sum(0).flatten(), block.bias.grad, 1e-10)


@pytest.mark.parametrize("seed", range(8))
def test_saturated_gates(seed):
    case = Case("gru", seed)
    with torch.no_grad():
        for name, parameter in case.layer.named_parameters():
            if "weight_ih" in name:
                parameter[[0, 4, 5, 9]] *= 1e4  # One unit or two of each gate reach exactly 0 or 1.
    assert_factors(case.capture()[0], case.oracle()[2])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(6))
def test_lbann_drops_the_gradient_through_time(kind, seed):
    case = Case(kind, seed)
    _, _, tape = case.oracle(through_time=False)
    actual = case.capture(recipe="lbann")[0].factors()
    top = f"l{case.layer.num_layers - 1}"  # Below it, dy itself has been through time.
    for name, (_, g) in tape.factors().items():
        if name.startswith(top):
            assert_near(actual[name].G, g, 1e-9, name)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["padded", "unsorted"])
@pytest.mark.parametrize("seed", range(3))
def test_sampled_rows_are_true_rows(kind, form, seed, delivered):
    case = Case(kind, seed, batch=12, form=form)
    tape = case.oracle()[2]
    case.capture(sample_rows=7)
    for site, (rows,) in delivered.items():
        by_factor = {factor: rows[key] for key, factor in site.factors.items()}
        block = site.blocks[-1]
        a, g = (by_factor[s.factor][:, s.index[-1]] for s in (block.inputs, block.gradients))
        all_a, all_g = tape.rows(block.names[-1])
        truth = torch.cat([all_a[:, : a.shape[1]], all_g], 1)
        distances = (torch.cat([a, g], 1)[:, None] - truth).abs().amax(2).amin(1)
        assert len(a) < len(truth)
        assert distances.max() < 1e-10 * truth.abs().max()


@pytest.mark.gpu
@pytest.mark.parametrize("layer", [torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN])
@pytest.mark.parametrize("bias", [False, True])
def test_a_watched_stack_on_cudnn_computes_what_the_stock_one_does(layer, bias):
    layer, x = layer(8, 8, 3, bias=bias).double().cuda(), torch.randn(5, 2, 8).double().cuda()
    stock = layer(x)
    optimizer = KFAC(layer)
    torch.testing.assert_close(layer(x), stock)
    assert "recurrent layers: torch" in optimizer.summary()


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "seed"), draws(4, 4))
def test_factors_on_a_gpu(kind, seed):
    case = Case(kind, seed, dropout=False).to("cuda", torch.float64)
    assert_factors(case.capture()[0], case.oracle()[2])
