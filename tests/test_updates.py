"""The update rules against dense linear algebra, and LBANN's controls."""

import copy
import logging

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, Preconditioner, Ramp, Recipe

from . import loops
from .cases import Case, assert_near


def joined(layer, name):
    """Return the gradient of one GRU matrix with its bias as a last column."""
    site, matrix = name.split(".")
    side = "ih" if matrix[0] == "W" else "hh"
    tensors = [getattr(layer, f"{kind}_{side}_{site}", None) for kind in ("weight", "bias")]
    return torch.column_stack([t.grad for t in tensors if t is not None]).chunk(3)[
        "rih".index(matrix[1])
    ]


def damped(matrix, amount):
    return matrix + amount * torch.eye(len(matrix), dtype=matrix.dtype)


def dense_solve(a, g, gradient):
    return torch.linalg.solve(torch.kron(g, a), gradient.flatten()).view(gradient.shape)


def precondition(case, **settings):
    preconditioner = Preconditioner(case.layer, **settings)
    case.loss(*case.forward()).backward()
    assert preconditioner.step()
    return preconditioner


@pytest.mark.parametrize("method", ["cholesky", "eigh", "products"])
@pytest.mark.parametrize("pi_damping", [False, True])
@pytest.mark.parametrize("seed", range(6))
def test_natural_is_a_solve_with_the_kronecker_product(method, pi_damping, seed):
    case = Case("gru", seed)
    twin, _, tape = case.oracle()
    damping = {"input_damping": 0.02, "gradient_damping": 0.05, "pi_damping": pi_damping}
    precondition(case, recipe="natural", method=method, **damping)
    for name, (a, g) in tape.factors().items():
        pi = (a.diag().mean() / g.diag().mean()).sqrt() if pi_damping and a.any() and g.any() else 1
        expected = dense_solve(damped(a, 0.02 * pi), damped(g, 0.05 / pi), joined(twin, name))
        assert_near(joined(case.layer, name), expected, 1e-9, name)


def test_lbann_leaves_biases_alone_and_scales_gru_blocks():
    case = Case("gru", 0)
    case.layer = nn.GRU(3, 4).double()
    case.initial = [case.initial[0][:1]]
    twin = case.oracle()[0]
    factors = case.oracle(through_time=False)[2].factors()
    precondition(case, recipe="lbann", recurrent_rate=3.0)
    for name, (a, g) in factors.items():
        plain, actual = joined(twin, name), joined(case.layer, name)
        expected = dense_solve(damped(a[:-1, :-1], 0.03), damped(g, 0.03), plain[:, :-1])
        assert_near(actual, 3 * torch.column_stack([expected, plain[:, -1]]), 1e-9, name)


def test_natural_clips_the_kl_change_and_then_adds_momentum():
    model = nn.Sequential(nn.Linear(3, 4), nn.Tanh(), nn.Linear(4, 2)).double()
    twin = copy.deepcopy(model)
    optimizer = KFAC(model, 0.5, recipe="natural", kl_clip=0.02)
    unclipped = Preconditioner(twin, recipe="natural")
    sgd, clips = torch.optim.SGD(twin.parameters(), 0.5, momentum=0.9), []
    for _ in range(12):
        x = torch.randn(9, 3).double()
        for network in (model, twin):
            network.zero_grad()
            (network(x) - x[:, :2]).square().mean().backward()
        optimizer.step()
        unclipped.step()
        pairs = list(zip(model.parameters(), twin.parameters(), strict=True))
        change = 0.5**2 * sum((plain.grad * natural.grad).sum() for plain, natural in pairs)
        clips.append(min(1, (0.02 / change).sqrt()))
        for parameter in twin.parameters():
            parameter.grad *= clips[-1]
        sgd.step()
    assert min(clips) < 1
    loops.assert_same(model, twin)


def test_a_preconditioner_before_sgd_equals_kfac():
    model, twin = (loops.new_model() for _ in range(2))
    for network in (model, twin):
        network.norm.requires_grad_(False)
    sgd = torch.optim.SGD(twin.parameters(), 0.1, momentum=0.9)
    preconditioner = Preconditioner(twin, recipe="natural", optimizer=sgd)
    loops.run(
        twin, sgd, backward=lambda m, words: (loops.backward(m, words), preconditioner.step())
    )
    loops.assert_same(loops.run(model, KFAC(model, 0.1, recipe="natural")), twin)


def test_the_default_preconditioner_keeps_norms_and_storage():
    model = loops.new_model()
    preconditioner = Preconditioner(model)
    loops.backward(model, loops.batch(0))
    grads = {name: (p.grad, p.grad.clone()) for name, p in model.named_parameters()}
    preconditioner.step()
    assert all(p.grad is grads[name][0] for name, p in model.named_parameters())
    assert torch.equal(*grads["norm.weight"])
    after, before = map(
        torch.column_stack, zip(grads["head.weight"], grads["head.bias"], strict=True)
    )
    assert after.norm() == pytest.approx(before.norm())
    assert 0 < torch.cosine_similarity(after.flatten(), before.flatten(), 0) < 0.99


def test_a_preconditioner_withholds_bad_gradients():
    layer = nn.Linear(2, 2)
    preconditioner = Preconditioner(layer)
    layer(torch.full((1, 2), torch.nan)).sum().backward()
    with pytest.warns(match="skipped"):
        assert not preconditioner.step()
    assert layer.weight.grad is None


def test_decay_and_intervals():
    layer = nn.Linear(1, 1, bias=False).double()
    settings = {"factor_decay": 0.5, "factor_interval": 2, "inverse_interval": Ramp(1, 4, 3)}
    preconditioner = Preconditioner(layer, recipe=Recipe.preset("lbann", **settings))
    averages, roots = [], []
    for step in range(8):
        layer.zero_grad()
        layer(torch.tensor([[step + 1.0]]).double()).sum().backward()
        preconditioner.step()
        averages.append(preconditioner.factors()[""].A.item())
        roots.append((step + 1) / layer.weight.grad.item() / 1.03 - 0.03)
    assert averages == [1, 1, 5, 5, 15, 15, 32, 32]
    assert roots == pytest.approx([1, 1, 1, 5, 5, 5, 5, 32])  # Taken at steps 0, 1, 3 and 7.


def test_damping_warms_up():
    layer = nn.Linear(1, 1, bias=False).double()
    preconditioner = Preconditioner(layer, recipe="lbann", gradient_damping=Ramp(3, 1, 2))
    for damping in (3, 2, 1, 1):
        layer.zero_grad()
        layer(torch.ones(1, 1).double()).sum().backward()
        preconditioner.step()
        assert layer.weight.grad.item() == pytest.approx(1 / 1.03 / (1 + damping))


def test_diagonal_factors_are_the_diagonals():
    dense, diagonal = (Case("gru", 1).capture(max_dense=size)[0].factors() for size in (99, 0))
    expected = {name: (a.diag(), g.diag()) for name, (a, g) in dense.items()}
    torch.testing.assert_close(diagonal, expected)


def test_timing_and_statistics_are_logged(caplog):
    with caplog.at_level(logging.DEBUG, "kfac_gru"):
        loops.trained(steps=1)
    assert "s on roots" in caplog.text
    assert "gru.l0.h diagonal min" in caplog.text
