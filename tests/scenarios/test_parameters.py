"""Whatever has a gradient trains, and nothing else."""

import copy

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrizations, parametrize

from kfac_gru import KFAC

from .. import loops
from ..loops import Model, assert_learns, assert_same, new_model, run, trained


def moved(model, before):
    pairs = zip(model.named_parameters(), before.parameters(), strict=True)
    return {name for (name, now), then in pairs if not torch.equal(now, then)}


def line(optimizer, parameter):
    return next(row for row in optimizer.summary().splitlines() if row.startswith(parameter + " "))


@pytest.mark.parametrize("recipe", loops.RECIPES)
def test_unused_frozen_and_unfrozen(recipe):
    model = new_model()
    model.spare = nn.GRU(2, 2).double()
    frozen = {"gru.weight_hh_l0", "head.bias", "embed.weight"}
    for name in frozen:
        model.get_parameter(name).requires_grad_(False)
    used = {name for name, _ in model.named_parameters() if "spare" not in name}
    before, optimizer = copy.deepcopy(model), KFAC(model, recipe=recipe, weight_decay=0.1)
    assert moved(run(model, optimizer), before) == used - frozen
    assert "frozen" in line(optimizer, "head.bias")
    assert "embed" not in optimizer.factors()
    model.requires_grad_(True)
    assert moved(run(model, optimizer), before) == used
    assert "embed" in optimizer.factors()


def test_groups_have_their_own_rates_and_decay():
    model = new_model()
    before = copy.deepcopy(model)
    groups = [
        {"params": [model.gru.weight_hh_l0, model.head.bias], "lr": 0.0},
        {"params": [model.gru.bias_hh_l0, model.head.weight]},
        {"params": [model.norm.weight], "lr": 0.1, "weight_decay": 0.5},
    ]
    optimizer = KFAC(model, params=groups)
    loops.backward(model, loops.batch(0))
    model.norm.weight.grad.zero_()
    optimizer.step()
    assert moved(model, before) == {"gru.bias_hh_l0", "head.weight", "norm.weight"}
    torch.testing.assert_close(model.norm.weight, before.norm.weight * 0.95)
    assert "not in a parameter group" in line(optimizer, "embed.weight")


def test_add_param_group_equals_having_the_group_from_the_start():
    model = new_model()
    head = model.head
    del model.head
    optimizer = KFAC(model, params=model.gru.parameters())
    model.head = head
    optimizer.add_param_group(
        {"params": [p for n, p in model.named_parameters() if "gru" not in n]}
    )
    assert_same(run(model, optimizer), trained())
    rebuilt = KFAC(model, params=[{"params": group["params"]} for group in optimizer.param_groups])
    rebuilt.load_state_dict(optimizer.state_dict())
    loops.assert_identical(rebuilt.factors(), optimizer.factors())


def test_a_parameter_outside_the_model():
    model, temperature = new_model(), torch.ones((), dtype=torch.float64, requires_grad=True)
    optimizer = KFAC(model, params=[*model.parameters(), temperature])
    run(model, optimizer, range(60), lambda m, w: loops.loss_of(m(w) * temperature, w).backward())
    assert temperature > 1.05
    assert "outside the model" in optimizer.summary()


def test_a_model_moved_and_cast_after_construction(device):
    model = new_model(dtype=torch.float32)
    optimizer = KFAC(model)
    run(model.to(device), optimizer, range(20))
    assert_learns(run(model.to("cpu", torch.float64), optimizer, range(20, 80)))
    assert optimizer.factors()["head"].A.dtype == torch.float64


def test_a_tied_embedding_and_head():
    def tied():
        model = Model(width=4)
        model.head.weight = model.embed.weight
        return model

    model = new_model(tied)
    optimizer = KFAC(model)
    assert_learns(run(model, optimizer, range(200)))
    assert line(optimizer, "embed.weight").split()[2] == "head"


@pytest.mark.parametrize("recipe", loops.RECIPES)
def test_padding_stays_zero_and_sparse_equals_dense(recipe):
    def with_embedding(sparse):
        model = Model()
        model.embed = nn.Embedding(loops.WORDS, 4, padding_idx=-2, sparse=sparse)
        return model

    dense, sparse = (
        trained(kind=lambda s=s: with_embedding(s), recipe=recipe) for s in (False, True)
    )
    assert_same(sparse, dense)
    assert not dense.embed.weight[-2].any()


def test_idle_rows_of_a_table_do_not_change_the_step():
    def step(idle):
        model = new_model(dtype=torch.float32)
        before = torch.cat([model.embed.weight.detach(), torch.ones(idle, 4)])
        model.embed = nn.Embedding.from_pretrained(before.clone(), freeze=False)
        return run(model, KFAC(model, shrinkage=0), range(1)).embed.weight.detach() - before

    large = step(50_000)
    torch.testing.assert_close(large[: loops.WORDS], step(0))
    assert large[: loops.WORDS].any()
    assert not large[loops.WORDS :].any()


def test_a_large_vocabulary_gets_diagonal_factors():
    model = new_model(dtype=torch.float32)
    model.embed, model.head = nn.Embedding(50_000, 4), nn.Linear(8, 50_000)
    run(model, optimizer := KFAC(model, shrinkage=0), range(1))
    assert optimizer.factors()["head"].G.shape == optimizer.factors()["embed"].A.shape == (50_000,)
    weights = sum(p.nbytes for p in model.parameters())
    # Three tensors for each weight, a table's anchor, and a few numbers for each short row.
    assert sum(t.nbytes for t in loops.tensors_in(optimizer.state_dict())) < 4.5 * weights
    assert loops.score(run(model, optimizer, range(1, 40))) < 9.0  # From ln 50,000 = 10.8.


@pytest.mark.parametrize("change", ["weight norm", "weight drop"])
def test_a_reparametrized_weight(change):
    model = new_model()
    if change == "weight norm":
        parametrizations.weight_norm(model.gru, "weight_hh_l0")
    else:
        parametrize.register_parametrization(model.gru, "weight_hh_l0", nn.Dropout(0.1))
    before, optimizer = copy.deepcopy(list(model.parameters())), KFAC(model)
    assert_learns(run(model, optimizer, range(100)))
    assert not any(map(torch.equal, model.parameters(), before))
    assert "gru.parametrizations.weight_hh_l0.original" in " ".join(optimizer.factors())
    assert "Adam-style: reparametrized weight" in KFAC(model, recipe="natural").summary()


def test_a_subclass_with_its_own_signature():
    class Residual(nn.GRU):
        def forward(self, *, signal):
            return 2 * super().forward(signal / 2)[0]

    def through_subclass(model, words):
        y = model.gru(signal=2 * model.embed(words)) / 2
        loops.loss_of(model.head(model.norm(y)), words).backward()

    def build(layer):
        return lambda: Model(layer(4, 8, batch_first=True))

    assert_same(trained(through_subclass, build(Residual)), trained(kind=build(nn.GRU)))


@pytest.mark.parametrize("how", ["path", "module", "type"])
def test_excluded_layers_follow_adam(how):
    model = new_model()
    twin = copy.deepcopy(model)
    exclude = {"path": ["embed", "gru", "head"], "module": model, "type": nn.Module}[how]
    optimizer = KFAC(model, 0.01, momentum=0.9, recipe="natural", fallback_rate=1, exclude=exclude)
    run(twin, torch.optim.Adam(twin.parameters(), 0.01, (0.9, 0.99), eps=1e-12))
    assert_same(run(model, optimizer), twin, 1e-3)
    assert "Adam-style: excluded" in line(optimizer, "gru.weight_hh_l0")


@pytest.mark.filterwarnings("error")
def test_attention_trains_whole():
    layer = nn.TransformerEncoderLayer(8, 2, 16)
    before, optimizer = copy.deepcopy(layer), KFAC(layer)
    (layer(torch.randn(5, 3, 8)) - torch.randn(5, 3, 8)).square().mean().backward()
    optimizer.step()
    assert moved(layer, before) == dict(layer.named_parameters()).keys()


def test_a_weight_that_is_frozen_between_backward_and_step_keeps_its_state():
    def backward(model, words):
        loops.backward(model.requires_grad_(True), words)
        model.gru.requires_grad_(False)

    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(5))
    run(model, optimizer, range(5, 8), backward)
    assert optimizer.state[model.gru.weight_hh_l0]["steps"].flatten().tolist() == [8] * 3
    KFAC(model).load_state_dict(optimizer.state_dict())


def test_a_vocabulary_that_grows_in_place():
    model = new_model()
    optimizer = KFAC(model)
    loops.backward(run(model, optimizer, range(5)), loops.batch(5))
    model.embed.weight.data = torch.cat([model.embed.weight.data, torch.ones(2, 4)])
    with pytest.raises(RuntimeError, match="resize parameters between steps"):
        optimizer.step()
    optimizer.zero_grad()
    assert_learns(run(model, optimizer, range(5, 80)))
    assert optimizer.factors()["embed"].A.shape == (loops.WORDS + 2,)
