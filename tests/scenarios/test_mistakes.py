"""A mistake gets an error that says what to write instead."""

import math
import sys

import pytest
import torch

from kfac_gru import KFAC, Preconditioner, Ramp, Recipe

from .. import loops


def test_a_preconditioner_needs_the_model():
    with pytest.raises(TypeError, match=r"write Preconditioner\(model\), not"):
        Preconditioner(loops.Model().parameters())


def test_neither_a_model_nor_parameters():
    with pytest.raises(TypeError, match=r"write KFAC\(model\) or KFAC\(model.parameters\(\)\)"):
        KFAC(lr=0.1)


def test_no_setting_is_ignored_in_silence():
    with pytest.raises(ValueError, match="'natural' has no use for shrinkage"):
        KFAC(loops.Model(), recipe="natural", shrinkage=0)
    with pytest.raises(ValueError, match="'standard' has no use for pi_damping"):
        KFAC(loops.Model(), pi_damping=True)
    for name in ("anneal_steps", "shrinkage", "fallback_rate"):
        with pytest.raises(TypeError, match=f"{name} belongs to the optimizer"):
            Preconditioner(loops.Model(), **{name: 2})


def test_the_recipe_shows_what_is_in_force():
    model = loops.Model()
    assert KFAC(model, update="natural").recipe == KFAC(model, recipe="natural").recipe
    varied = KFAC(model, recipe=Recipe(sample_rows=7), update="natural").recipe
    assert varied == Recipe.preset("natural", sample_rows=7)
    recipe = KFAC(model, lr=torch.tensor(0.5), betas=(0.25, 0.9)).recipe
    assert (recipe.lr, recipe.momentum) == (0.5, 0.25)


@pytest.mark.parametrize(("settings", "form"), [({}, "diagonal"), ({"max_dense": 2048}, "×1100")])
def test_a_limit_on_dense_factors_counts_whatever_its_value(settings, form):
    assert KFAC(torch.nn.Linear(300, 1100), **settings).summary().splitlines()[2].endswith(form)


NUMBERS = [
    *("lr", "momentum", "weight_decay", "loss_terms", "input_damping", "gradient_damping"),
    *("factor_decay", "factor_interval", "inverse_interval", "sample_rows", "max_dense"),
    *("input_power", "gradient_power", "recurrent_rate", "anneal_steps", "kl_clip", "shrinkage"),
]


@pytest.mark.parametrize("name", NUMBERS)
@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1"])
def test_impossible_numbers(name, value):
    with pytest.raises(ValueError, match=f"{name} must be"):
        KFAC(loops.Model(), **{name: value})


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"recipe": "fast"}, "one of 'default', 'natural', 'lbann', not 'fast'"),
        ({"capture": "cudnn"}, "capture must be one of"),
        ({"placement": "each"}, "placement must be one of"),
        ({"method": "cholesky"}, "with method='cholesky', input_power must be"),
        ({"kl_clip": 0.1}, "has no use for kl_clip"),
        ({"exclude": ["haed"]}, "exclude has 'haed', but the model's modules are 'embed', 'gru'"),
        ({"beta": 0.9}, "unknown setting 'beta'; a recipe has lr, momentum"),
        ({"betas": 0.9}, "betas must be two numbers"),
        ({"differentiable": True}, "differentiable must be one of False"),
        ({"recipe": "natural", "capturable": True}, "not capturable: use the default recipe"),
        ({"inverse_interval": Ramp(0.5, 3, 10)}, "inverse_interval must be"),
    ],
)
def test_impossible_settings(settings, message):
    with pytest.raises((ValueError, TypeError), match=message):
        KFAC(loops.Model(), **settings)


def test_a_bad_group():
    model = loops.Model()
    with pytest.raises(ValueError, match="lr must be"):
        KFAC(model, params=[{"params": model.parameters(), "lr": math.nan}])


def test_a_schedule_that_goes_wrong_later():
    with pytest.raises(ValueError, match="input_damping must be a finite number above 0, not 0"):
        loops.trained(recipe=Recipe(input_damping=lambda step: 3 - step, inverse_interval=1))


def test_a_missing_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[mpi\]"'):
        KFAC(loops.Model(), comm=object())
