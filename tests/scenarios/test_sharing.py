"""Memory, state and modules that other code uses too."""

import copy
from collections import UserList
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

from kfac_gru import KFAC

from .. import loops
from ..loops import assert_same, new_model, run, trained


@pytest.mark.parametrize("update", ["standard", "natural"])
@pytest.mark.parametrize("alias", [torch.t, torch.detach])
def test_parameters_on_one_memory_keep_both_updates(alias, update):
    def moves(shared):
        torch.manual_seed(0)
        model, x = (
            nn.ModuleList([nn.Linear(5, 5, False), nn.Linear(5, 5, False)]),
            torch.randn(9, 5),
        )
        memory = model[0].weight.detach()
        model[1].weight = nn.Parameter(alias(memory if shared else memory.clone()))
        own = {"shrinkage": 0} if update == "standard" else {}
        optimizer, before = KFAC(model, update=update, **own), memory.clone()
        model[1](model[0](x).tanh()).square().sum().backward()
        optimizer.step()
        return model[0].weight - before, alias(model[1].weight) - before

    torch.testing.assert_close(moves(True)[0], sum(moves(False)))


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("name", ["bias_ih_l0", "bias_hh_l0", "weight_ih_l0"])
def test_what_stock_layers_let_be_edited_before_backward(name, kernels):
    stock, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    layer = copy.deepcopy(stock)
    optimizer = KFAC(layer, kernels=kernels)
    for own in (layer, stock):
        y = own(x)[0]
        with torch.no_grad():
            getattr(own, name).mul_(2)
        y.sum().backward()
    torch.testing.assert_close(*([p.grad for p in own.parameters()] for own in (layer, stock)))
    optimizer.step()


def test_entries_of_others_survive_loading_and_new_groups():
    model = new_model()
    optimizer = KFAC(model, params=model.head.parameters())
    run(model, optimizer, range(2))
    optimizer.state["tuner"] = {"scale": torch.tensor(0.25), "calls": 3}
    optimizer.state["count"] = 7
    optimizer.state[model.head.weight]["visits"] = torch.tensor(2**40 + 1)
    optimizer.param_groups[0]["note"] = "theirs"
    resumed = KFAC(model, params=model.head.parameters())
    resumed.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    resumed.add_param_group({"params": model.gru.parameters()})
    run(model, resumed, range(2))
    assert resumed.state["tuner"] == {"scale": 0.25, "calls": 3}
    assert (resumed.state["count"], resumed.param_groups[0]["note"]) == (7, "theirs")
    assert resumed.state[model.head.weight]["visits"].item() == 2**40 + 1


@pytest.mark.parametrize("kind", [UserList, np.array, lambda pair: torch.tensor(pair).double()])
def test_any_pair_of_numbers_serves_as_betas(kind):
    assert_same(trained(betas=kind([0.5, 0.75]), steps=5), trained(momentum=0.5, steps=5), 0)


def test_groups_show_adams_keys_and_follow_edits_of_either_name():
    model = new_model()
    optimizer = KFAC(model, betas=(0.8, 0.99))
    (group,) = optimizer.param_groups
    assert group.keys() >= torch.optim.Adam(model.parameters()).param_groups[0].keys()
    assert group["betas"] == (0.8, 0.99)
    group["betas"] = (0.5, 0.99)
    assert_same(run(model, optimizer, range(5)), trained(momentum=0.5, steps=5), 0)
    group["momentum"] = 0.25
    run(model, optimizer, range(1))
    assert group["betas"] == (0.25, 0.99)


def test_a_forward_that_is_replaced_on_the_class_runs():
    class Layer(nn.GRU):
        pass

    optimizer = KFAC(layer := Layer(3, 4))
    Layer.forward = lambda self, x: "new"
    assert layer(torch.zeros(2, 1, 3)) == "new"
    assert optimizer.factors() == {}


def test_a_deleted_wrapper_or_a_swapped_layer_changes_no_step():
    model = new_model()
    optimizer = KFAC(model)
    inner = model.gru.forward
    model.gru.forward = lambda x: inner(x)
    run(model, optimizer, range(3))
    del model.gru.forward
    old, model.head = model.head, nn.Linear(8, loops.WORDS)
    model.head.weight, model.head.bias = old.weight, old.bias
    optimizer.zero_grad()
    assert_same(run(model, optimizer, range(3, 30)), trained(), 0)


@pytest.mark.filterwarnings("error")
def test_a_layer_whose_rows_stop_is_found_again():
    layer, x = nn.Linear(3, 2), torch.randn(8, 3)
    optimizer = KFAC(layer.parameters(), factor_interval=1)
    run(layer, optimizer, range(2), lambda own, _: own(x).sum().backward())
    other = nn.Linear(3, 2)
    other.weight, other.bias = layer.weight, layer.bias
    run(other, optimizer, range(12), lambda own, _: own(3 * x).sum().backward())
    assert optimizer.state[layer.weight]["A"][0, 0, 0] > 5 * x[:, 0].square().mean()


def test_a_trace_before_dispatch_and_a_function_mode_see_the_stock_operation():
    class Seen(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.add(func)
            return func(*args, **(kwargs or {}))

    layer, (x, other), seen = nn.GRU(3, 4), torch.randn(2, 5, 2, 3), set()
    optimizer = KFAC(layer)
    torch.testing.assert_close(make_fx(layer, pre_dispatch=True)(x)(other), layer(other))
    with Seen():
        layer(x)[0].sum().backward()
    optimizer.step()
    assert torch.gru in seen
    assert len(optimizer.factors()) == 6


@pytest.mark.parametrize("counted", ["forward", "backward"])
def test_recomputation_with_a_mode_around_one_pass(counted):
    stock, x = nn.GRU(3, 4), torch.randn(5, 2, 3)
    optimizer = KFAC(layer := copy.deepcopy(stock))
    with FlopCounterMode(display=False) if counted == "forward" else torch.enable_grad():
        y = checkpoint(layer, x, use_reentrant=False)[0]
    with FlopCounterMode(display=False) if counted == "backward" else torch.enable_grad():
        y.sum().backward()
    stock(x)[0].sum().backward()
    torch.testing.assert_close(layer.weight_hh_l0.grad, stock.weight_hh_l0.grad)
    optimizer.step()


@pytest.mark.filterwarnings("error")
def test_recomputation_with_a_step_between_the_passes():
    model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
    optimizer, inputs = KFAC(model, factor_interval=3), torch.randn(8, 5, 4)
    loss = checkpoint(model, inputs[0], use_reentrant=False).sum()
    for before, x in pairwise(inputs):
        ahead, stock = checkpoint(model, x, use_reentrant=False).sum(), copy.deepcopy(model)
        optimizer.zero_grad()
        loss.backward()
        (expected,) = torch.autograd.grad(stock(before).sum(), stock[0].weight)
        torch.testing.assert_close(model[0].weight.grad, expected)
        optimizer.step()
        loss = ahead


def test_a_step_on_the_meta_device():
    model = new_model().to("meta")
    optimizer = KFAC(model)
    run(model, optimizer, range(2))
    assert model.head.weight.is_meta


@pytest.mark.filterwarnings("ignore")
def test_a_compiled_step_takes_the_same_steps():
    model = new_model()
    optimizer = KFAC(model)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    assert_same(run(model, optimizer, range(5)), trained(steps=5), 0)
