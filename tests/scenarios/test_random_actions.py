"""Random sequences of what users do to a model, under K-FAC and on a stock twin."""

import copy
import io
import random

import pytest
import torch
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.utils.parametrizations import weight_norm
from torch.utils.checkpoint import checkpoint

from kfac_gru import KFAC

from .test_copies import by_attributes
from .test_models import interrupted


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second, self.head = (nn.Linear(4, 4) for _ in range(3))
        self.rnn, self.own = nn.GRU(4, 4), nn.Parameter(torch.randn(4, 4) / 2)
        self.saving = None

    def middle(self, x):
        return self.second(self.rnn(x)[0]).tanh() @ self.own

    def forward(self, x):
        x = self.first(x)
        if self.saving is None or not torch.is_grad_enabled():
            return self.head(self.middle(x))
        return self.head(checkpoint(self.middle, x, use_reentrant=False, early_stop=self.saving))


class Wrapper:
    def __init__(self, inner):
        self.inner = inner

    def __call__(self, *args):
        return self.inner(*args)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


class World:
    LAYERS = ("first", "rnn", "second", "head")

    def __init__(self, seed):
        self.rng, self.model = random.Random(seed), Net().double()
        self.twin, self.optimizer = copy.deepcopy(self.model), self.build(self.model)
        self.is_normed = False

    def build(self, model):
        return KFAC(model, factor_interval=1)

    @property
    def both(self):
        return self.model, self.twin

    def layers(self, names=LAYERS):
        name = self.rng.choice(names)
        return name, [getattr(model, name) for model in self.both]

    def regroup(self):
        self.optimizer.param_groups[0]["params"] = list(self.model.parameters())
        self.optimizer.state_dict()

    def train(self, edit=False, interrupt=False):
        x = torch.randn(3, 5, 4).double().requires_grad_()
        self.optimizer.zero_grad()
        self.twin.zero_grad()
        outputs = [model(x) for model in self.both]
        for model, y in zip(self.both, outputs, strict=True):
            if edit and model.saving is None:
                with torch.no_grad():
                    model.rnn.bias_hh_l0.mul_(0.9)
                    model.head.bias.add_(0.1)
            y.square().sum().backward()
        torch.testing.assert_close(*outputs)
        torch.testing.assert_close(
            *({n: p.grad for n, p in m.named_parameters()} for m in self.both)
        )
        if interrupt:
            interrupted(self.optimizer.step, self.rng.randrange(1, 2000))
            self.twin.load_state_dict(self.model.state_dict())
        else:
            self.step(has_rows=True)

    def step(self, has_rows):
        self.optimizer.step()
        for name, parameter in self.model.named_parameters():
            if parameter.grad is not None and parameter.dim() > 1:
                entry = self.optimizer.state[parameter]
                assert entry["A"].any(), name
                is_waiting = entry["status"][0] or entry["from_gradient"]
                assert not (has_rows and is_waiting), f"{name} is still waiting for rows"
        self.twin.load_state_dict(self.model.state_dict())

    def interrupt(self):
        self.train(interrupt=True)
        self.regroup()

    def assign(self):
        self.optimizer.zero_grad()
        self.twin.zero_grad()
        self.twin(torch.randn(3, 5, 4).double().requires_grad_()).square().sum().backward()
        theirs = dict(self.twin.named_parameters())
        for name, parameter in self.model.named_parameters():
            parameter.grad = theirs[name].grad
        self.step(has_rows=False)

    def clone(self):
        x = torch.randn(3, 5, 4).double()
        clones = [by_attributes(model, lambda p: p / 2) for model in self.both]
        torch.testing.assert_close(*(clone(x) for clone in clones))

    def script(self):
        ours, theirs = self.layers()[1]
        if "forward" not in vars(ours) and not hasattr(ours, "parametrizations"):
            x = torch.randn(3, 5, 4).double()
            torch.testing.assert_close(torch.jit.script(nn.Sequential(ours))(x), theirs(x))

    def edit(self):
        self.train(edit=True)

    def copy_both(self):
        clone = copy.deepcopy if self.is_normed or self.rng.random() < 0.5 else through_a_file
        self.forget_graphs()
        self.model, self.optimizer = clone((self.model, self.optimizer))
        self.forget_graphs()

    def copy_model(self):
        self.forget_graphs()
        state, self.model = self.optimizer.state_dict(), copy.deepcopy(self.model)
        self.optimizer = self.build(self.model)
        self.optimizer.load_state_dict(state)
        self.forget_graphs()

    def forget_graphs(self):
        """torch cannot copy a normed GRU that holds a graph, nor checkpoint a new copy."""
        with torch.no_grad():
            self.model(torch.zeros(2, 1, 4).double())

    def save_and_load(self):
        self.optimizer.load_state_dict(through_a_file(self.optimizer.state_dict()))

    def wrap(self):
        for layer in self.layers()[1]:
            layer.forward = Wrapper(layer.forward)

    def unwrap(self):
        ours, theirs = self.layers()[1]
        if "forward" in vars(theirs):
            del ours.forward, theirs.forward

    def swap(self):
        name, layers = self.layers(("first", "rnn", "second"))
        for model, old in zip(self.both, layers, strict=True):
            new = (nn.GRU if name == "rnn" else nn.Linear)(4, 4).double()
            if not hasattr(old, "parametrizations"):
                for key, parameter in old.named_parameters():
                    setattr(new, key, parameter)
                setattr(model, name, new)

    def tie(self):
        for model in self.both:
            model.second.weight = model.first.weight
        self.regroup()

    def norm(self):
        if not self.is_normed:
            for model in self.both:
                weight_norm(model.head)
                weight_norm(model.rnn, "weight_hh_l0")
            self.is_normed = True
            self.regroup()

    def freeze(self):
        is_trained = self.rng.random() < 0.5
        for layer in self.layers()[1]:
            layer.requires_grad_(is_trained)

    def recompute(self):
        self.model.saving = self.twin.saving = self.rng.choice([None, True, False])

    def trace(self):
        if self.is_normed:
            return
        x, other = torch.randn(2, 3, 5, 4).double()
        tracers = [
            lambda: make_fx(self.model)(x),
            lambda: make_fx(self.model, pre_dispatch=True)(x),
            lambda: torch.jit.trace(self.model, x, check_trace=False),
        ]
        saving, self.model.saving = self.model.saving, None
        torch.testing.assert_close(self.rng.choice(tracers)()(other), self.twin(other))
        self.model.saving = saving


ACTIONS = "edit copy_both copy_model save_and_load wrap unwrap swap tie norm freeze recompute trace"
ACTIONS += " clone script assign interrupt"


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "error:most weights have no block")
@pytest.mark.parametrize("seed", range(16))
def test_the_model_stays_its_stock_twin_and_keeps_its_curvature(seed):
    world = World(seed)
    for _ in range(7):
        for action in world.rng.sample(ACTIONS.split(), 2):
            print(action)
            getattr(world, action)()
        world.train()
