"""A model holds nothing of the optimizer, and no other model notices it."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, fuse
from kfac_gru._capture import binding

from .. import loops
from ..loops import assert_same, new_model, run, trained


class Own(loops.Model):
    """With a matrix of its own, so that its own ``forward`` is watched too."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.eye(loops.WORDS))

    def forward(self, words):
        return super().forward(words) @ self.mix


def by_attributes(module, weight_of):
    """Clone a module as meta-learning libraries do."""
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    twin._parameters = {name: weight_of(p) for name, p in module._parameters.items()}
    twin._modules = {name: by_attributes(own, weight_of) for name, own in module._modules.items()}
    return twin


def test_no_attribute_of_a_model_changes():
    def attributes():
        return [{name: id(value) for name, value in vars(m).items()} for m in model.modules()]

    model = new_model(Own)
    before = attributes()
    run(fuse(model), optimizer := KFAC(model, factor_interval=1), range(2))
    assert attributes() == before
    assert {"mix", "gru.l0.Rh"} <= optimizer.factors().keys()


def test_a_learner_that_is_cloned_by_its_attributes_adapts_its_own_weights():
    def meta_gradients(model):
        learner, words = by_attributes(model, torch.clone), loops.batch(0)
        weights = list(learner.parameters())
        grads = torch.autograd.grad(
            loops.loss_of(learner(words), words), weights, create_graph=True
        )
        steps = dict(zip(weights, grads, strict=True))
        loops.backward(by_attributes(learner, lambda p: p - steps[p]), words)
        return [p.grad for p in model.parameters()]

    expected, optimizer = meta_gradients(new_model(Own)), KFAC(model := new_model(Own))
    loops.assert_identical(meta_gradients(model), expected)
    optimizer.step()


def test_a_direct_call_of_forward_counts():
    def direct(model, words):
        loops.loss_of(model.forward(words), words).backward()

    assert_same(trained(direct, Own, steps=5), trained(kind=Own, steps=5), 0)


def test_a_forward_that_was_wrapped_before_the_optimizer_came_is_watched():
    model = new_model(Own)
    for module in model.modules():
        module.forward = lambda *args, inner=module.forward: inner(*args)
    assert_same(run(model, KFAC(model), range(5)), trained(kind=Own, steps=5), 0)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("how", ["export", "strict export", "script", "fx"])
def test_tools_take_a_copy_of_a_watched_class(how):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer, self.mix = nn.Linear(3, 3), nn.Parameter(torch.randn(3, 3))

        def forward(self, x, scale: float = 2.0):
            return scale * nn.functional.relu(self.layer(x)) @ self.mix

    optimizer, x = KFAC(model := Mixed()), torch.randn(2, 3)
    tool = {
        "export": lambda m: torch.export.export(m, (x,)).module(),
        "strict export": lambda m: torch.export.export(m, (x,), strict=True).module(),
        "script": torch.jit.script,
        "fx": torch.fx.symbolic_trace,
    }[how]
    torch.testing.assert_close(tool(copy.deepcopy(model))(x), model(x))
    assert optimizer._engine.watcher.on


def test_like_blocks_share_their_graphs_and_those_of_another_model_read_no_rows():
    torch._dynamo.reset()
    graphs = []

    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x).tanh()

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def build():
        blocks = [Block(nn.Linear(3, 3)) for _ in range(10)]
        for block in blocks:
            block.compile(backend=backend, fullgraph=True)
        return nn.Sequential(*blocks)

    model, other, x = build(), build(), torch.randn(4, 3, requires_grad=True)
    optimizer = KFAC(model, factor_interval=2)
    for _ in range(3):
        (model(x) + other(x)).sum().backward()
        optimizer.step()
    assert len(graphs) == 2
    assert {int(optimizer.state[block[0].weight]["status"][1]) for block in model} == {4}


def test_a_fused_model_is_freed():
    layer = weakref.ref(fuse(nn.GRU(2, 2)))
    gc.collect()
    assert layer() is None


def test_a_class_is_stock_again_once_the_last_optimizer_is_gone(monkeypatch):
    class Layer(nn.Linear):
        def forward(self, x):
            return nn.functional.linear(x, self.weight, self.bias)

    gc.collect()
    for name in ("USERS", "_ROUTES", "_PLACES"):  # Other tests may have left optimizers alive.
        monkeypatch.setattr(binding, name, type(getattr(binding, name))())
    stock, optimizer = Layer.forward, KFAC(Layer(2, 2))
    assert Layer.forward is not stock
    del optimizer
    assert Layer.forward is stock
