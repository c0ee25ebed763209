"""What frameworks do to any optimizer."""

import copy
import warnings
from collections import defaultdict

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint import state_dict as generic
from torch.utils._pytree import tree_map_only

from kfac_gru import KFAC, Preconditioner

from .. import loops
from ..loops import assert_same, new_model, run, trained

BUILDERS = {
    "a generator": lambda m: KFAC(m.parameters()),
    "names": lambda m: KFAC(m.named_parameters(), lr=0.01),
    "groups": lambda m: KFAC([{"params": [p]} for p in reversed(list(m.parameters()))]),
    "by keyword": lambda m: KFAC(params=m.parameters(), eps=1e-5, amsgrad=False, foreach=None),
    "a container": lambda m: KFAC(nn.ParameterList(m.parameters())),
}


@pytest.mark.parametrize("build", BUILDERS.values(), ids=BUILDERS)
def test_parameters_take_the_same_steps_as_the_model(build):
    model = new_model()
    optimizer = build(model)
    assert_same(run(model, optimizer), trained(), 1e-12)
    assert "gru.l0.Rh" in optimizer.factors()


def test_adams_arguments():
    model = new_model()
    optimizer = KFAC(model.parameters(), 0.02, (0.5, 0.999), 1e-8, 0.1)
    assert_same(run(model, optimizer), trained(lr=0.02, momentum=0.5, weight_decay=0.1))
    model = new_model()
    optimizer = KFAC([{"params": model.parameters(), "betas": (0.5, 0.9), "weight_decay": 0.1}])
    assert_same(run(model, optimizer), trained(momentum=0.5, weight_decay=0.1))
    climbed = trained(lambda m, words: (-loops.loss_of(m(words), words)).backward(), maximize=True)
    assert_same(climbed, trained())


def through_dcp(flatten):
    options = generic.StateDictOptions(flatten_optimizer_state_dict=flatten)

    def transfer(model, old, twin, new, folder):
        dcp.save(
            generic.get_optimizer_state_dict(model, old, options=options), checkpoint_id=folder
        )
        template = generic.get_optimizer_state_dict(twin, new, options=options)
        dcp.load(template, checkpoint_id=folder)
        generic.set_optimizer_state_dict(twin, new, template, options=options)

    return transfer


def through_numpy(model, old, twin, new, folder):
    new.load_state_dict(tree_map_only(torch.Tensor, torch.Tensor.numpy, old.state_dict()))


def by_attributes(model, old, twin, new, folder):
    pairs = zip(model.parameters(), twin.parameters(), strict=True)
    new.state = defaultdict(dict, {q: copy.deepcopy(old.state[p]) for p, q in pairs})
    new.param_groups = [old.param_groups[0] | {"params": list(twin.parameters())}]


@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("recipe", ["default", "natural"])
@pytest.mark.parametrize(
    "transfer", [through_dcp(False), through_dcp(True), through_numpy, by_attributes]
)
def test_generic_code_resumes_it_bit_for_bit(transfer, recipe, tmp_path):
    model = new_model(lambda: loops.Model(nn.GRU(4, 170, batch_first=True), 170), torch.float32)
    model.embed.requires_grad_(False)
    optimizer = KFAC(model, recipe=recipe)
    twin = copy.deepcopy(run(model, optimizer, range(7)))
    resumed = KFAC(twin, recipe=recipe)
    transfer(model, optimizer, twin, resumed, tmp_path)
    assert_same(run(twin, resumed, range(7, 12)), run(model, optimizer, range(7, 12)), 0)


@pytest.mark.parametrize("in_place", [False, True])
def test_state_that_is_moved_between_backward_and_step(in_place):
    def move(model, words):
        loops.backward(model, words)
        for parameter, entry in optimizer.state.items():
            copies = {name: value.clone() for name, value in entry.items() if name != "note"}
            for name, value in copies.items() if in_place else ():
                entry[name].data = value
            optimizer.state[parameter] = entry if in_place else copies | {"note": "a wrapper's"}

    model = new_model()
    optimizer = KFAC(model)
    assert_same(run(model, optimizer, backward=move), trained(), 0)


def test_state_that_is_cleared_starts_anew():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(20))
    optimizer.state.clear()
    run(model, optimizer, range(3))
    assert optimizer.state[model.head.weight]["steps"][0] == 3
    assert "head" in optimizer.factors()


def test_groups_that_the_framework_restores_itself():
    def start(model):
        return KFAC([*model.head.parameters(), *model.norm.parameters()])

    model = new_model()
    optimizer = start(model)
    run(model, optimizer, range(5), lambda m, words: (m.zero_grad(), loops.backward(m, words)))
    optimizer.add_param_group(
        {"params": [*model.gru.parameters(), model.embed.weight], "lr": 0.005}
    )
    model.zero_grad()
    twin = copy.deepcopy(run(model, optimizer, range(5, 12)))
    resumed, same = start(twin), dict(zip(model.parameters(), twin.parameters(), strict=True))
    resumed.param_groups = [
        group | {"params": [same[p] for p in group["params"]]} for group in optimizer.param_groups
    ]
    resumed.load_state_dict(optimizer.state_dict())
    assert_same(run(twin, resumed, range(12, 20)), run(model, optimizer, range(12, 20)), 0)
    assert len(resumed.factors()) == 8


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["head.weight", "gru.weight_hh_l0", "gru.bias_ih_l0", "norm.bias"])
def test_a_replaced_parameter_trains_with_fresh_state(name):
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(5))
    old, (path, _, leaf) = model.get_parameter(name), name.rpartition(".")
    setattr(model.get_submodule(path), leaf, new := nn.Parameter(torch.zeros_like(old)))
    (group,) = optimizer.param_groups
    group["params"] = [new if p is old else p for p in group["params"]]
    loops.assert_learns(run(model, optimizer, range(5, 80)))
    assert new.all()
    assert old not in optimizer.state
    assert leaf == "bias_ih_l0" or optimizer.state[new]["steps"][0] == 75
    assert len(optimizer.factors()) == 8


def test_a_preconditioner_resumes_from_its_own_state_and_from_an_optimizers():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(5))
    first, second = Preconditioner(model), Preconditioner(model)
    first.load_state_dict(optimizer.state_dict())
    second.load_state_dict(first.state_dict())
    loops.assert_identical(second.factors(), optimizer.factors())
    assert second.factors()


def test_compiled_code_runs_at_every_step_in_two_graphs():
    torch._dynamo.reset()
    graphs, runs = [], []

    def backend(graph, inputs):
        graphs.append(graph)
        compiled = torch._dynamo.lookup_backend("aot_eager")(graph, inputs)
        return lambda *arguments: (runs.append(1), compiled(*arguments))[1]

    def build():
        layers = nn.Embedding(7, 5), nn.Conv1d(5, 5, 3, padding=1), nn.GELU(), nn.Linear(5, 7)
        return nn.Sequential(*layers)

    model = new_model(build)
    compiled = torch.compile(model, backend=backend, fullgraph=True)
    with warnings.catch_warnings(action="ignore"):
        run(compiled, optimizer := KFAC(model))
    assert (len(graphs), len(runs), len(optimizer.factors())) == (2, 30, 3)
    assert_same(model, trained(kind=build))


def test_another_model_is_left_alone():
    model, other = new_model(), nn.Sequential(nn.Linear(8, 8), nn.GELU())
    optimizer, x = KFAC(model), torch.randn(2, 8)
    torch.testing.assert_close(torch.compile(other, backend="eager", fullgraph=True)(x), other(x))
    assert optimizer._engine.watcher.on
