"""Checkpoints of every released format and rule open into today's rules."""

import copy
import json
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from kfac_gru import KFAC, Preconditioner, Recipe
from kfac_gru._state.header import VERSION

from . import loops, rich, textbook_runs
from .loops import new_model, run, score

DATA = Path(__file__).parent / "data"
VERSIONS = range(1, VERSION + 1)
RULES = ["normalized", "adaptive", "whitened", "tempered", "balanced", "standard"]


def stored(version, name):
    return torch.load(DATA / f"checkpoint-v{version}.pt", weights_only=True)[name]


def resumed(saved, model=None, groups=lambda model: None):
    model = new_model() if model is None else model
    model.load_state_dict(saved["model"])
    optimizer = KFAC(model, params=groups(model))
    optimizer.load_state_dict(saved["optimizer"])
    return model, optimizer


def resumed_rich(saved):
    return resumed(saved, new_model(rich.Rich, torch.float32), rich.groups)


@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("recipe", ["natural", "lbann"])
def test_the_textbook_rule_goes_on_along_its_recorded_path(recipe, version):
    model, optimizer = resumed(saved := stored(version, recipe))
    assert optimizer.recipe == Recipe.preset(recipe)
    again = KFAC(model.parameters())  # Through today's format.
    again.load_state_dict(optimizer.state_dict())
    del optimizer
    run(model, again, range(13, 30))
    torch.testing.assert_close(model.state_dict(), saved["model at step 30"], rtol=0, atol=1e-8)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("rule", ["natural", "the natural preset", "the lbann preset"])
@pytest.mark.parametrize("name", textbook_runs.RUNS)
def test_the_textbook_rule_gives_what_it_gave(name, rule):
    recorded = json.loads((DATA / "released-rules.json").read_text())[rule]
    found = textbook_runs.outcome(name, recorded["defaults"])
    assert found == pytest.approx(recorded[name], rel=1e-9, abs=1e-9)


@pytest.mark.parametrize("version", VERSIONS)
def test_each_release_s_default_becomes_today_s_with_its_factors(version):
    model, optimizer = resumed(saved := stored(version, "default"))
    fresh, old = KFAC(new_model()), saved["optimizer"]
    assert optimizer.recipe == fresh.recipe
    for key in ("lr", "momentum", "weight_decay"):
        assert optimizer.param_groups[0][key] == fresh.param_groups[0][key]
    assert optimizer.diagnostics()["steps"] == 13
    averages = [t for t in loops.tensors_in(old) if t.dtype == torch.float64 and t.dim() > 1]
    for factor in (own for pair in optimizer.factors().values() for own in pair):
        assert any(factor.equal(matrix) for stack in averages for matrix in stack)
    before, theirs = score(model), new_model()
    theirs.load_state_dict(saved["model at step 30"])
    scores = [score(run(model, optimizer, [step])) for step in range(13, 30)]
    assert max(scores) < 1.02 * before
    assert scores[-1] < (before + score(theirs)) / 2


@pytest.mark.parametrize("rule", RULES)
def test_what_each_rule_carries_over(rule):
    saved = stored("6-rules", rule)
    model, optimizer = resumed_rich(saved)
    assert optimizer.recipe == Recipe(gradient_damping=0.07)
    settings = [[g[k] for k in ("lr", "momentum", "weight_decay")] for g in optimizer.param_groups]
    assert settings == [[0.01, Recipe.momentum, 0], [0.005, 0.5, 0.02]]
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    old = {p: saved["optimizer"]["state"][place] for place, p in enumerate(parameters)}
    weight, bias, new = model.gru.weight_hh_l0, model.gru.bias_hh_l0, optimizer.state
    for name in ("A", "A_seen", "G", "G_seen"):
        assert new[weight][name].equal(old[weight][name])
    assert new[weight]["steps"].flatten().tolist() == [60, 60, 60]
    assert (new[weight]["row_age"] > 0).all()
    joined = torch.column_stack([new[weight]["momentum"], new[bias]["momentum"]])
    if rule in RULES[:2]:
        assert joined.equal(old[weight]["momentum"].flatten(0, 1))
        square = old[weight]["level" if rule == "normalized" else "trend"][:, :1] ** 2
    else:
        assert joined.equal(torch.column_stack([old[p]["momentum"] for p in (weight, bias)]))
        square = old[weight].get("gradient_square")
        square = old[weight]["trend"][:, 2, None, None] if square is None else square
    torch.testing.assert_close(new[weight]["gradient_square"], square)
    # The first never has a block. The second has one only under the later rules.
    for p in (model.norm.weight, model.attention.in_proj_weight):
        mean = old[p]["mean"] / (1 - 0.78**60) if "mean" in old[p] else old[p]["momentum"]
        torch.testing.assert_close(new[p]["momentum"], mean)
    square = old[model.norm.weight]["square"] / (1 - 0.99**60 * (rule in RULES[:2]))
    torch.testing.assert_close(new[model.norm.weight]["square"], square)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("rule", RULES)
def test_each_rule_trains_on_with_no_jump(rule):
    model, optimizer = resumed_rich(saved := stored("6-rules", rule))
    before = score(model)
    scores = [score(run(model, optimizer, [step])) for step in range(60, 100)]
    assert max(scores) < max(before, *saved["scores"]) + 0.02  # Guessing gives 1.95.
    assert scores[-1] < before
    assert {"attention.q", "pruned", "bare"} <= optimizer.factors().keys()


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("rule", RULES)
def test_an_old_distributed_checkpoint_opens_as_a_file(rule, tmp_path):
    direct = resumed_rich(saved := stored("6-rules", rule))
    # torch's get_state_dict puts names in the place of the parameters' numbers.
    by_parameter, old = {p: n for n, p in direct[0].named_parameters()}, saved["optimizer"]
    names = [by_parameter[p] for group in direct[1].param_groups for p in group["params"]]
    named = {
        "state": {names[place]: entry for place, entry in old["state"].items()},
        "param_groups": [
            g | {"params": [names[i] for i in g["params"]]} for g in old["param_groups"]
        ],
    }
    dcp.save({"model": saved["model"], "optimizer": named}, checkpoint_id=tmp_path / "run")
    dcp_to_torch_save(tmp_path / "run", tmp_path / "run.pt")
    converted = resumed_rich(torch.load(tmp_path / "run.pt"))
    loops.assert_same(run(*converted, range(60, 65)), run(*direct, range(60, 65)), 0)


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("frozen", ["head", "head.weight"])
def test_a_layer_that_has_been_frozen_since_keeps_its_state(frozen, rule):
    model = new_model(rich.Rich, torch.float32)
    (model.head if frozen == "head" else model.head.weight).requires_grad_(False)
    _, optimizer = resumed(stored("6-rules", rule), model, rich.groups)
    assert optimizer.state[model.head.weight]["momentum"].any()
    before = score(model)
    assert score(run(model, optimizer, range(60, 80))) < before


def test_a_factor_that_is_now_diagonal_keeps_its_diagonal():
    saved = stored("6-rules", "adaptive")
    header = saved["optimizer"]["param_groups"][0]["kfac"]
    header["recipe"] = json.dumps(json.loads(header["recipe"]) | {"max_dense": 6})
    model, optimizer = resumed_rich(saved)
    old = saved["optimizer"]["state"][max(saved["optimizer"]["state"]) - 1]
    assert optimizer.factors()["head"].G.equal(old["G"][0].diag())
    assert score(run(model, optimizer, range(60, 70))) < 0.5


def test_a_preconditioner_s_state_migrates_too():
    old = stored("6-rules", "preconditioner")
    preconditioner = Preconditioner(model := new_model())
    preconditioner.load_state_dict(old)
    assert preconditioner.recipe == Recipe()
    assert preconditioner.factors()["gru.l0.Wr"].A.equal(old["state"][1]["A"][0])
    loops.backward(model, loops.batch(3))
    assert preconditioner.step()


@pytest.mark.parametrize("version", [2, 5])
def test_loading_leaves_the_old_state_alone_and_keeps_what_others_put_there(version):
    saved = stored(version, "default")
    saved["optimizer"]["state"][1]["visits"] = torch.tensor(2**40 + 1)
    before = copy.deepcopy(loops.tensors_in(saved))
    model, optimizer = resumed(saved)
    run(model, optimizer, range(3))
    assert optimizer.state[model.gru.weight_ih_l0]["visits"] == 2**40 + 1
    loops.assert_identical(loops.tensors_in(saved), before)


@pytest.mark.parametrize("version", [1, 3, 6])
def test_the_old_state_of_another_model_is_refused(version):
    with pytest.raises(ValueError, match=r"another model|other blocks"):
        KFAC(loops.Model(width=9)).load_state_dict(stored(version, "default")["optimizer"])


def test_format_2_of_a_container_gains_the_blocks_that_it_lacked():
    old = stored(2, "default")["optimizer"]
    empty = {"factors": {}, "roots": {}, "gains": {}, "rooted": [], "step": 0}
    optimizer = KFAC(nn.ParameterList((model := new_model()).parameters()))
    optimizer.load_state_dict(old | {"state": {}, "kfac": old["kfac"] | empty})
    loops.assert_same(run(model, optimizer), loops.trained())


@pytest.mark.parametrize("rule", RULES[:-1])
def test_an_old_rule_s_name_points_to_the_changelog(rule):
    with pytest.raises(ValueError, match=rf"not '{rule}'.*CHANGELOG\.md"):
        KFAC(new_model(), update=rule)
