"""Each number against a calculation of its own, and the promise that asking changes nothing."""

import copy
import logging
import math

import numpy as np
import pytest
import torch
from torch import nn

from kfac_gru import KFAC, Preconditioner, _optimizer

from . import loops


def test_the_numbers_are_flat_floats_for_every_block():
    model = loops.new_model()
    optimizer = KFAC(model)
    assert set(optimizer.diagnostics().values()) == {0}
    loops.run(model, optimizer, range(32))
    numbers = optimizer.diagnostics()
    measures = "step_size", "noise", "A_condition", "G_condition", "factor_age", "root_age"
    expected = {f"{measure}/{block}" for measure in measures for block in optimizer.factors()}
    assert numbers.keys() == expected | {"steps", "skipped_steps"}
    assert all(type(value) is float and math.isfinite(value) for value in numbers.values())


def test_the_step_size_is_the_last_change_over_the_weights():
    model = loops.new_model()
    optimizer = KFAC(model)
    loops.run(model, optimizer, range(5))
    before = copy.deepcopy(model)
    loops.run(model, optimizer, [5], lambda model, words: loops.backward(model, words % 3))
    numbers = optimizer.diagnostics()
    for block, pick in {
        "gru.l0.Ri": lambda m: m.gru.weight_hh_l0[8:16],
        "head": lambda m: m.head.weight,
        "embed": lambda m: m.embed.weight,  # Four of its rows were idle.
    }.items():
        old, new = pick(before).detach(), pick(model).detach()
        assert numbers[f"step_size/{block}"] == pytest.approx(
            (new - old).norm() / max(new.norm(), old.norm())
        )


def test_ages_conditions_and_skipped_steps():
    model = loops.new_model()
    settings = {"factor_interval": 4, "inverse_interval": 8}
    optimizer = KFAC(model, recipe="natural", **settings)
    loops.run(model, optimizer, range(15))
    model.head.bias.grad = torch.full_like(model.head.bias, math.nan)
    with pytest.warns(UserWarning, match="skipped"):
        optimizer.step()
    numbers = optimizer.diagnostics()
    assert (numbers["steps"], numbers["skipped_steps"]) == (15, 1)
    assert (numbers["factor_age/head"], numbers["root_age/head"]) == (3, 7)
    for block in ("head", "gru.l0.Rh"):
        a, g = (factor.numpy() for factor in optimizer.factors()[block])
        pi = math.sqrt(a.diagonal().mean() / g.diagonal().mean())
        for side, factor, damping in (("A", a, 0.1 * pi), ("G", g, 0.1 / pi)):
            expected = np.linalg.cond(factor + damping * np.eye(len(factor)))
            assert numbers[f"{side}_condition/{block}"] == pytest.approx(expected)


def test_ages_are_unknown_after_a_load():
    model = loops.new_model()
    early = copy.deepcopy((optimizer := KFAC(model)).state_dict())
    loops.run(model, optimizer, range(3))
    optimizer.load_state_dict(early)
    assert not any("age" in name for name in optimizer.diagnostics())


@pytest.mark.parametrize("spread", [0.3, 1.0, 3.0])
def test_the_noise_is_that_of_a_known_distribution(spread):
    torch.manual_seed(0)
    model = nn.Linear(40, 30, bias=False)
    optimizer, mean = KFAC(model), torch.randn(40, 30).sign()

    def loss():
        return (model(torch.eye(40)) * (mean + spread * torch.randn(40, 30))).sum()

    for _ in range(300):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()
    measured = optimizer.diagnostics(loss() for _ in range(16))
    assert measured["critical_batches"] == pytest.approx(spread**2, rel=0.15)
    share = spread**2 / (1 + spread**2)
    assert measured["noise/model"] == pytest.approx(share, abs=0.03)
    # Momentum averages most of it away.
    assert optimizer.diagnostics()["noise/model"] == pytest.approx(0.86 * share, abs=0.03)
    with pytest.raises(ValueError, match="two or more batches, got 1"):
        optimizer.diagnostics([loss()])


def test_the_noise_tells_apart_a_run_that_has_levelled_off_and_one_that_overshoots():
    def noise(rate):
        torch.manual_seed(0)
        optimizer = KFAC(model := nn.Linear(20, 20), rate)
        for x, y in torch.randn(300, 2, 64, 20):
            optimizer.zero_grad()
            nn.functional.mse_loss(model(x), y).backward()
            optimizer.step()
        return optimizer.diagnostics()["noise/model"]

    assert 0.8 < noise(0.01) < noise(0.1) - 0.01 < 0.98


class Restless(loops.Model):
    def __init__(self):
        super().__init__()
        self.norm = nn.Sequential(nn.Dropout(0.2), nn.BatchNorm1d(5))


@pytest.mark.parametrize(
    ("recipe", "compiled"), [("default", False), ("natural", False), ("default", True)]
)
def test_asking_at_any_moment_changes_nothing(recipe, compiled):
    def trained(is_asked):
        model = loops.new_model(Restless)
        if compiled:
            model.head = nn.Sequential(nn.GELU(), model.head)
            model.head.compile(backend="aot_eager")
        optimizer = KFAC(model, recipe=recipe, factor_interval=3, sample_rows=16)

        def ask():
            if is_asked:
                batches = map(loops.batch, (50, 51))
                optimizer.diagnostics(loops.loss_of(model(words), words) for words in batches)

        def backward(model, words):
            ask()
            loss = loops.loss_of(model(words), words)
            ask()
            loss.backward()
            with torch.inference_mode():
                ask()

        return loops.snapshot(loops.run(model, optimizer, range(7), backward), optimizer)

    loops.assert_identical(trained(True), trained(False))


def test_a_preconditioner_reports_its_factors():
    model = loops.new_model()
    preconditioner = Preconditioner(model)
    loops.backward(model, loops.batch(0))
    preconditioner.step()
    assert preconditioner.diagnostics()["A_condition/head"] > 1


def test_one_notice_comes_for_adams_rate(caplog):
    _optimizer._notice_low_rate.cache_clear()
    model = loops.new_model()
    with caplog.at_level(logging.WARNING, "kfac_gru"):
        KFAC(model, lr=0.001)  # Whoever passes the model has chosen that rate for this optimizer.
        KFAC(model.parameters(), lr=0.01)
        KFAC(model.parameters(), lr=0.001, recipe="lbann")
        assert not caplog.messages
        KFAC(params=model.parameters(), lr=0.001)
        KFAC(model.parameters(), lr=0.001)
    (message,) = caplog.messages
    assert "0.01" in message


def test_the_step_size_outlives_a_cast_to_16_bits():
    model = loops.new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    loops.run(model, optimizer, range(9))
    before = optimizer.diagnostics()["step_size/head"]
    model.bfloat16()
    assert optimizer.diagnostics()["step_size/head"] == pytest.approx(before, rel=0.01)
