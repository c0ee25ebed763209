"""Autocast, loss scaling, 16-bit weights, and factorizations that fail."""

import pytest
import torch

from kfac_gru import KFAC
from kfac_gru._curvature import roots as _roots
from kfac_gru._step import gradients

from .. import loops
from ..loops import assert_same, loss_of


def train_scaled(device, recipe, enabled, overflow=(), clip=False, clear="", autocast=None):
    model = loops.new_model(dtype=torch.float32 if autocast else torch.float64).to(device)
    scaler = torch.amp.GradScaler(device, init_scale=256.0, growth_interval=7, enabled=enabled)
    # A GPU masks an overflow, which then counts as a step, unless roots make it wait.
    waits = {} if gradients._is_free_to_read(model.head.bias) else {"inverse_interval": 1}
    optimizer = KFAC(model, recipe=recipe, scaler=scaler if recipe == "natural" else None, **waits)
    for step in range(80 if autocast else 30):
        for factor in [torch.inf] * (step in overflow) + [1]:
            words = loops.batch(step).to(device)
            with torch.autocast(device, autocast, enabled=autocast is not None):
                loss = loss_of(model(words), words)
            scaler.scale(loss * factor).backward()
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.3)
            scaler.step(optimizer)
            scaler.update()
            (model if clear.startswith("model") else optimizer).zero_grad("in place" not in clear)
    return model, optimizer


@pytest.mark.parametrize("recipe", ["default", "natural"])
@pytest.mark.parametrize("clip", [False, True])
@pytest.mark.parametrize("clear", ["optimizer", "model", "model, in place"])
def test_a_changing_scale_with_overflows_equals_no_scaling(device, recipe, clip, clear):
    scaled, _ = train_scaled(device, recipe, True, (0, 3, 20), clip, clear)
    assert_same(scaled, train_scaled(device, recipe, False, clip=clip)[0])


def test_the_same_where_the_host_does_not_read_the_overflow(monkeypatch):
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda _: False)
    scaled, _ = train_scaled("cpu", "natural", True, (0, 3, 20))
    assert_same(scaled, train_scaled("cpu", "natural", False)[0])


@pytest.mark.parametrize("recipe", ["default", "natural"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(device, recipe, dtype):
    model, optimizer = train_scaled(device, recipe, True, autocast=dtype)
    loops.assert_learns(model)
    assert {m.dtype for pair in optimizer.factors().values() for m in pair} == {torch.float32}


def test_a_step_inside_autocast_keeps_its_precision():
    models = [loops.new_model(dtype=torch.float32) for _ in range(2)]
    for model, enabled in zip(models, (False, True), strict=True):
        optimizer = KFAC(model)
        loops.backward(model, loops.batch(0))
        with torch.autocast("cpu", enabled=enabled):
            optimizer.step()
    assert_same(*models, tolerance=0)


def test_bfloat16_weights_have_float32_state_also_after_loading(device):
    model = loops.new_model(dtype=torch.bfloat16).to(device)
    optimizer = KFAC(model)
    loops.assert_learns(loops.run(model, optimizer, range(80)))
    resumed = KFAC(model)
    resumed.load_state_dict(optimizer.state_dict())
    loops.assert_identical(loops.snapshot(model, resumed), loops.snapshot(model, optimizer))
    dtypes = {tensor.dtype for tensor in loops.tensors_in(resumed.state_dict())}
    assert dtypes == {torch.float32, torch.bool, torch.int64}


def test_a_failed_factorization_is_retried_in_float64(monkeypatch):
    expected = loops.trained(dtype=torch.float32, steps=3)
    eigh = torch.linalg.eigh

    def fragile(matrices):
        if matrices.dtype != torch.float64:
            raise torch.linalg.LinAlgError("no convergence")
        return eigh(matrices)

    monkeypatch.setattr(torch.linalg, "eigh", fragile)
    assert_same(loops.trained(dtype=torch.float32, steps=3, kernels=False), expected, 1e-4)


@pytest.mark.parametrize("method", ["cholesky", "products"])
def test_an_indefinite_matrix_gets_more_damping(method):
    matrix = torch.diag(torch.tensor([1.0, -1e-4]))[None]
    root = _roots.inverse_roots(matrix, torch.tensor([1e-9]), 1.0, method)
    torch.testing.assert_close(root[0].diag(), 1 / (matrix[0].diag() + 1e-3), rtol=1e-3, atol=0)


def test_a_hopeless_factorization_keeps_the_last_roots(monkeypatch):
    def hopeless(matrices):
        raise torch.linalg.LinAlgError("no convergence")

    model = loops.new_model()
    optimizer = KFAC(model, inverse_interval=5, kernels=False)
    loops.run(model, optimizer, range(10))
    before = optimizer.state[model.gru.weight_hh_l0]["G_root"].clone()
    monkeypatch.setattr(torch.linalg, "eigh", hopeless)
    with pytest.warns(match="the last one stays"):
        loops.assert_learns(loops.run(model, optimizer, range(10, 80)))
    assert torch.equal(optimizer.state[model.gru.weight_hh_l0]["G_root"], before)
