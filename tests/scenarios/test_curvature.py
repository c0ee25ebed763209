"""Curvature from another loss."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC, fisher, fuse

from .. import loops
from ..loops import assert_identical, loss_of, new_model


@pytest.mark.parametrize("order", ["before", "before zero_grad", "after"])
def test_factors_come_from_one_loss_and_gradients_from_the_other(order):
    words = loops.batch(0)
    twin = new_model()
    expected = KFAC(twin, recipe="natural")
    twin(words).square().mean().backward()
    expected.step()
    twin = fuse(new_model())
    loops.backward(twin, words)

    model = new_model()
    optimizer = KFAC(model, recipe="natural")
    logits = model(words)
    if order == "after":
        loss_of(logits, words).backward(retain_graph=True)
    with optimizer.curvature():
        logits.square().mean().backward(retain_graph=True)
    if order != "after":
        assert all(parameter.grad is None for parameter in model.parameters())
        if order == "before zero_grad":
            optimizer.zero_grad()
        loss_of(logits, words).backward()
    assert_identical(*([p.grad for p in m.parameters()] for m in (model, twin)))
    optimizer.step()
    assert_identical(optimizer.factors(), expected.factors())


def test_it_says_when_the_extra_backward_is_needed():
    model, needed = new_model(), []
    optimizer = KFAC(model, factor_interval=3)

    def backward(model, words):
        logits = model(words)
        with optimizer.curvature() as gathering:
            needed.append(gathering)
            if gathering:
                fisher.cross_entropy(logits).backward(retain_graph=True)
        loss_of(logits, words).backward()

    loops.assert_learns(loops.run(model, optimizer, range(90), backward))
    assert needed == [True, False, False] * 30


def test_an_exception_restores_the_gradients():
    model = new_model()
    optimizer = KFAC(model)
    loops.backward(model, loops.batch(0))
    before = [parameter.grad.clone() for parameter in model.parameters()]
    with pytest.raises(ZeroDivisionError), optimizer.curvature():
        _ = loops.backward(model, loops.batch(1)), 1 / 0
    assert_identical([parameter.grad for parameter in model.parameters()], before)


@pytest.mark.parametrize(
    ("sampled", "real"),
    [
        (fisher.cross_entropy, lambda z: F.cross_entropy(z, torch.tensor([0]))),
        (
            fisher.binary_cross_entropy,
            lambda z: F.binary_cross_entropy_with_logits(z, z.detach() * 0),
        ),
        (fisher.squared_error, lambda z: F.mse_loss(z, z.detach() * 0)),
    ],
)
def test_sampled_labels_give_the_hessian_of_the_loss(sampled, real):
    layer, x = nn.Linear(2, 3).double(), torch.tensor([[1.0, -2.0]]).double()
    hessian = torch.autograd.functional.hessian(real, layer(x).detach()).view(3, 3)
    optimizer = KFAC(layer, recipe="natural")
    with optimizer.curvature():
        sampled(layer(x.expand(200_000, 2)), torch.Generator().manual_seed(0)).backward()
    real(layer(x)).backward()
    optimizer.step()
    assert (optimizer.factors()[""].G - hessian).norm() < 0.01 * hessian.norm()
