"""Losses of any scale, and batches with no signal or with bad numbers."""

import warnings

import pytest
import torch
from torch import nn

from kfac_gru import KFAC
from kfac_gru._step import gradients

from .. import loops
from ..loops import RECIPES, NoWaiting, assert_same, loss_of, trained

each_recipe = pytest.mark.parametrize("recipe", RECIPES)


def scaled(factor):
    return lambda model, words: (loss_of(model(words), words) * factor).backward()


def summed(model, words):
    loss_of(model(words), words, "sum").backward()


@pytest.mark.parametrize("backward", [scaled(1e-6), scaled(1e6), summed])
def test_default_ignores_the_scale_of_the_loss(backward):
    assert_same(trained(backward), trained())


@pytest.mark.parametrize("factor", [2.0**-20, 2.0**20])
def test_default_ignores_the_scale_in_float32_too(factor):
    assert_same(trained(scaled(factor), dtype=torch.float32), trained(dtype=torch.float32), 1e-6)


def test_natural_takes_a_summed_loss():
    assert_same(trained(summed, recipe="natural", loss_terms=60), trained(recipe="natural"))


@pytest.mark.parametrize("mask", [[0, 0, 0, 0, 1], [1, 0, 1, 1, 0]])
def test_masked_losses_learn_at_any_scale(mask):
    def masked(factor):
        def backward(model, words):
            losses = loss_of(model(words), words, "none").view(words.shape)
            ((losses * torch.tensor(mask)).mean() * factor).backward()

        return backward

    model = trained(masked(1))
    assert_same(trained(masked(1e-6)), model)
    assert loops.score(model) < loops.score(loops.new_model()) - 0.1


@each_recipe
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_trained_model_survives_zero_losses(recipe, dtype):
    model = loops.new_model(dtype=dtype)
    optimizer = KFAC(model, recipe=recipe)
    before = loops.score(loops.run(model, optimizer, range(150)))
    after = loops.score(loops.run(model, optimizer, range(100), scaled(0)))
    assert after < before + 0.05


def saturate(model, words):
    y = model.gru(model.embed(words) * 1e6)[0]
    loss_of(model.head(model.norm(y)), words).backward()


DEGENERATE = {
    "zero loss": scaled(0),
    "constant input": lambda model, words: loops.backward(model, words * 0),
    "batch of one": lambda model, words: loops.backward(model, words[:1]),
    "one step": lambda model, words: loops.backward(model, words[:, :1]),
    "one row": lambda model, words: loops.backward(model, words[:1, :1]),
    "saturated": saturate,
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("recipe", ["default", "natural"])
@pytest.mark.parametrize("backward", DEGENERATE.values(), ids=DEGENERATE)
def test_it_learns_when_the_signal_returns(recipe, backward):
    model = loops.new_model(dtype=torch.float32)
    optimizer = KFAC(model, recipe=recipe)
    loops.run(model, optimizer, range(25), backward)
    loops.assert_learns(loops.run(model, optimizer, range(150)))


def poison(value):
    def backward(model, words):
        x = model.embed(words)
        x = x + torch.zeros_like(x).index_fill(0, torch.tensor(0, device=x.device), value)
        loss_of(model.head(model.norm(model.gru(x)[0])), words).backward()

    return backward


@each_recipe
@pytest.mark.parametrize("bad", [poison(torch.nan), poison(torch.inf), scaled(torch.inf)])
def test_bad_batches_are_skipped_counted_and_leave_no_trace(recipe, bad):
    model = loops.new_model()
    optimizer = KFAC(model, recipe=recipe)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for step in range(30):
            if step in (0, 1, 17):
                loops.run(model, optimizer, [step], bad)
            loops.run(model, optimizer, [step])
    assert len(caught) == 1
    assert "skipped: 3" in optimizer.summary()
    assert_same(model, trained(recipe=recipe), tolerance=0)


@pytest.fixture
def deferred(monkeypatch):
    """Make the CPU behave as a GPU does: a step that takes no roots never reads a value."""
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda flag: False)


@each_recipe
def test_an_unread_bad_step_is_masked_and_reported_later(recipe, deferred, device):
    model = loops.new_model().to(device)
    optimizer = KFAC(model, recipe=recipe, weight_decay=0.1, factor_interval=1, inverse_interval=9)
    loops.run(model, optimizer, range(3))
    before = loops.snapshot(model, optimizer)
    poison(torch.nan)(model, loops.batch(3).to(device))
    with NoWaiting():
        optimizer.step()
    with pytest.warns(match="skipped"):
        assert "skipped: 1" in optimizer.summary()
    loops.assert_identical(loops.snapshot(model, optimizer), before)


@each_recipe
def test_unread_good_steps_are_the_same_steps(recipe, request):
    expected = trained(recipe=recipe, weight_decay=0.1, inverse_interval=9)
    request.getfixturevalue("deferred")
    assert_same(trained(recipe=recipe, weight_decay=0.1, inverse_interval=9), expected)


def test_bad_rows_under_a_good_gradient_stay_out_of_the_factors():
    layer = nn.Linear(3, 2)
    optimizer = KFAC(layer, recipe="natural")
    layer(torch.randn(5, 3)).square().mean().backward()
    optimizer.step()
    before = optimizer.factors()
    layer(torch.full((5, 3), torch.nan)).square().mean().backward()
    for parameter in layer.parameters():
        parameter.grad.nan_to_num_()
    optimizer.step()
    loops.assert_identical(optimizer.factors(), before)


def test_a_trained_model_survives_losses_that_are_nearly_zero():
    model = loops.new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    before = loops.score(loops.run(model, optimizer, range(150)))
    assert loops.score(loops.run(model, optimizer, range(100), scaled(1e-12))) < before + 0.05


def test_a_block_whose_gradient_stops_stops_too():
    def without_gru(model, words):
        loops.backward(model, words)
        model.gru.zero_grad(set_to_none=False)

    model = loops.new_model()
    optimizer = KFAC(model)
    before = loops.run(model, optimizer).gru.weight_hh_l0.clone()
    assert torch.equal(loops.run(model, optimizer, backward=without_gru).gru.weight_hh_l0, before)
