"""Checkpoints, copies, and what the optimizer leaves behind."""

import copy
import gc
import io
import random
import weakref

import numpy as np
import pytest
import torch
from torch import nn

from kfac_gru import KFAC, Preconditioner, Ramp

from .. import loops
from ..loops import Model, assert_identical, assert_same, new_model, run, snapshot, trained


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    file.seek(0)
    return torch.load(file, weights_only=weights_only, map_location="cpu")


@pytest.mark.parametrize("recipe", loops.RECIPES)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_resuming_at_every_step_is_bit_for_bit(recipe, dtype):
    model = new_model(dtype=dtype)
    optimizer = KFAC(model, recipe=recipe, sample_rows=np.int64(16))
    for step in range(36):
        weights, state = through_a_file((model.state_dict(), optimizer.state_dict()))
        model = new_model(dtype=dtype, seed=1)
        optimizer = KFAC(model)  # The recipe comes from the checkpoint.
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
        run(model, optimizer, [step])
    assert_same(model, trained(dtype=dtype, steps=36, recipe=recipe, sample_rows=16), tolerance=0)


def test_a_function_in_the_recipe_must_be_given_again():
    def damping(step):
        return 1 / (1 + step)

    settings = {"input_damping": damping, "gradient_damping": Ramp(1.0, 0.01, 20)}
    model = new_model()
    optimizer = KFAC(model, **settings)
    run(model, optimizer, range(10))
    state = through_a_file(optimizer.state_dict())
    with pytest.raises(ValueError, match="pass the same input_damping= again"):
        KFAC(model).load_state_dict(state)
    optimizer = KFAC(model, input_damping=damping)
    optimizer.load_state_dict(state)
    assert_same(run(model, optimizer, range(10, 30)), trained(**settings), tolerance=0)


def newer(state):
    (group,) = state["param_groups"]
    return state | {"param_groups": [group | {"kfac": group["kfac"] | {"version": 99}}]}


def edited(key, change):
    """Change one tensor of the GRU's first weight, or with ``None`` leave it out."""

    def make(state):
        entry = dict(state["state"][1])
        value = entry.pop(key)
        return state | {
            "state": state["state"] | {1: entry | ({key: change(value)} if change else {})}
        }

    return make


def regrouped(_):
    model = new_model()
    return KFAC(model, params=[{"params": [p]} for p in model.parameters()]).state_dict()


FOREIGN = {
    r"another model: its gru.weight_ih_l0 is \[27, 4\]": lambda _: KFAC(
        Model(width=9)
    ).state_dict(),
    "other blocks": lambda _: KFAC(Model(), exclude="head").state_dict(),
    "not a kfac_gru state": lambda _: torch.optim.Adam(Model().parameters()).state_dict(),
    "Preconditioner": lambda _: Preconditioner(Model()).state_dict(),
    "format version 99": newer,
    "incomplete: it has no 'G_root' for gru.weight_ih_l0": edited("G_root", None),
    "incomplete: it has no 'momentum'": edited("momentum", None),
    r"'A' of gru.weight_ih_l0 has the shape \[1, 4, 5\]": edited("A", lambda a: a[:, 1:]),
    r"'steps' of gru.weight_ih_l0 has the shape \[2, 1, 1\]": edited("steps", lambda v: v[:2]),
    "'G' of gru.weight_ih_l0 holds NaN": edited("G", lambda g: g * torch.nan),
    "'momentum' of gru.weight_ih_l0 holds NaN or infinity": edited("momentum", lambda m: m / 0),
    "impossible rank": edited("status", lambda status: status + 99),
    "number of parameter groups": regrouped,
}


@pytest.mark.parametrize(("message", "make"), FOREIGN.items())
def test_a_state_that_does_not_fit_changes_nothing(message, make):
    model = new_model()
    optimizer = KFAC(model)
    before = snapshot(run(model, optimizer, range(5)), optimizer)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(make(optimizer.state_dict()))
    assert_identical(snapshot(model, optimizer), before)
    assert_same(run(model, optimizer, range(5, 30)), trained(), tolerance=0)


def test_loading_leaves_the_loaded_state_alone():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(5))
    state = copy.deepcopy(optimizer.state_dict())
    before = copy.deepcopy(loops.tensors_in(state))
    optimizer.load_state_dict(state)
    run(model, optimizer, range(5))
    assert_identical(loops.tensors_in(state), before)


def test_the_model_carries_nothing_of_the_optimizer():
    model = new_model()
    optimizer = KFAC(model, factor_interval=1)
    run(model, optimizer, range(3))
    file = io.BytesIO()
    torch.save(model, file)
    assert b"kfac_gru" not in file.getvalue()
    loops.backward(copy.deepcopy(model), loops.batch(99))
    assert_same(run(model, optimizer, range(3, 30)), trained(factor_interval=1), tolerance=0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "trace", "script"])
def test_export_while_the_optimizer_watches(how):
    model, words = new_model(), loops.batch(0)
    optimizer = KFAC(model)
    exported = {
        "export": lambda: torch.export.export(model, (words,)).module(),
        "trace": lambda: torch.jit.trace(model, words),
        "script": lambda: torch.jit.script(model),
    }[how]()
    torch.testing.assert_close(exported(words), model(words))
    assert "Tap" not in str(exported.graph)
    assert_same(run(model, optimizer), trained(), tolerance=0)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda pair: through_a_file(pair, False)])
def test_a_model_and_its_optimizer_copy_together(clone):
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(7))
    assert_same(run(*clone((model, optimizer)), range(7, 30)), trained(), tolerance=0)


def test_dropping_the_optimizer_frees_everything():
    gc.collect()
    model = new_model()
    optimizer = KFAC(model, factor_interval=1)
    run(model, optimizer, range(3))
    held = [weakref.ref(tensor) for tensor in loops.tensors_in(optimizer.state_dict())]
    del optimizer
    assert not any(reference() is not None for reference in held)
    assert not nn.modules.module._global_forward_hooks


def test_a_second_optimizer_beside_an_idle_one():
    model = new_model()
    idle = KFAC(model)
    assert_same(run(model, KFAC(model)), trained())
    assert idle.summary().splitlines()[-1].startswith("steps: 0")


def test_the_users_random_streams_are_untouched():
    def streams():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    model = new_model()
    before = streams()
    run(model, KFAC(model, sample_rows=8))
    assert streams() == before


def test_an_optimizer_of_part_of_a_layer_resumes():
    def build(model):
        return KFAC([model.gru.weight_ih_l0, model.head.bias], factor_interval=5)

    model = new_model()
    optimizer = build(model)
    twin = copy.deepcopy(run(model, optimizer, range(7)))
    resumed = build(twin)
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(run(twin, resumed, range(7, 20)), run(model, optimizer, range(7, 20)), 0)
