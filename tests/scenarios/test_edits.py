"""Loops that edit gradients, weights or the model: each trains as with Adam, or stops."""

import copy
import random

import pytest
import torch
from torch import nn
from torch.nn.utils import prune

from kfac_gru import KFAC, Preconditioner

from .. import loops
from ..kinds import LAYERS, builder
from ..loops import new_model, run


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


@pytest.mark.parametrize("recipe", [*loops.RECIPES, "preconditioner"])
@pytest.mark.parametrize("start", [0, 10])
def test_pruned_entries_stay_at_zero(recipe, start):
    model = new_model()
    weight, keep = model.gru.weight_hh_l0, torch.rand(24, 8) < 0.5
    before = Preconditioner(model) if recipe == "preconditioner" else None
    optimizer = torch.optim.SGD(model.parameters(), 0.1) if before else KFAC(model, recipe=recipe)

    def backward(model, words, mask=keep):
        loops.backward(model, words)
        weight.grad *= mask
        assert before is None or before.step()

    run(model, optimizer, range(start), lambda m, words: backward(m, words, 1))
    weight.data *= keep
    run(model, optimizer, range(20), backward)
    assert torch.equal(weight != 0, keep)


@pytest.mark.parametrize("how", ["gradient", "weights", "torch"])
def test_the_rest_of_a_pruned_layer_trains_as_well_as_with_adam(how):
    def final_loss(build):
        torch.manual_seed(0)
        teacher, layer, keep = nn.Linear(16, 16), nn.Linear(16, 16), torch.rand(16, 16) < 0.5
        mixing = torch.eye(16) + 0.4 * torch.randn(16, 16)  # Correlated inputs mix the entries.
        layer.weight.data *= keep
        if how == "torch":
            prune.custom_from_mask(layer, "weight", keep)
        optimizer = build(layer)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, 300)

        def loss(rows):
            x = torch.randn(rows, 16) @ mixing
            return nn.functional.mse_loss(layer(x), teacher(x).detach())

        for _ in range(300):
            loss(64).backward()
            if how == "gradient":
                layer.weight.grad *= keep
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
            if how == "weights":  # As a masked convolution does, whose gradient stays whole.
                layer.weight.data *= keep
        return loss(4096).item()

    assert final_loss(KFAC) < 1.03 * final_loss(adam)


def test_pruning_that_starts_in_the_middle_of_a_run():
    model = new_model()
    optimizer = KFAC(model)
    run(model, optimizer, range(20))
    prune.l1_unstructured(model.head, "weight", 0.3)
    loops.assert_learns(run(model, optimizer, range(20, 80)))
    prune.remove(model.head, "weight")
    assert (model.head.weight == 0).sum() == 17
    run(model, optimizer, range(3))
    assert "head" in optimizer.factors()


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("phase", range(0, 13, 4))
def test_a_layer_that_statistics_steps_always_miss_gets_curvature(phase):
    layers = nn.ModuleList([nn.Linear(2, 1), nn.Linear(2, 1)])
    optimizer = KFAC(layers, factor_interval=13)
    for step in range(60):
        x = torch.randn(4, 2) * (1 + 9 * (step > 30))
        sum(layer(x).sum() for layer in layers[: 1 + (step % 13 == phase)]).backward()
        optimizer.step()
        optimizer.zero_grad(set_to_none=phase != 4)
    assert optimizer.factors()["1"].A[0, 0] > 5


def test_a_few_wild_inputs_leave_the_factors_as_they_were():
    def factor(value):
        torch.manual_seed(0)
        layer, x = nn.Linear(8, 2), torch.randn(500, 8)
        x[::100, 3] = value
        optimizer = KFAC(layer)
        layer(x).tanh().sum().backward()
        optimizer.step()
        return optimizer.factors()[""].A

    torch.testing.assert_close(factor(-9999), factor(0), rtol=0, atol=0.1)


class Loop:
    """A model and a training loop, with features drawn from ``seed``."""

    FEATURES = ("mask", "rows", "prune", "freeze", "thaw", "clip", "noise", "clamp", "accumulate")
    MORE = ("sparse", "tied", "zeros", "idle", "cast", "perturb", "in place", "dropped batch")

    def __init__(self, seed):
        rng = random.Random(seed)
        self.seed, self.kind, self.resume = seed, rng.choice(list(LAYERS)), rng.randrange(12)
        self.features = {name for name in self.FEATURES + self.MORE if rng.random() < 0.35}
        names = [name for name, _ in self.model().named_parameters() if "embed" not in name]
        self.target = {name: rng.choice(names) for name in self.FEATURES + self.MORE}

    def model(self):
        model = new_model(builder(self.kind), torch.float32, self.seed)
        model.embed = nn.Embedding(loops.WORDS + 2, 4, 1, sparse="sparse" in self.features)
        model.spare, model.again = nn.Linear(8, 8), nn.Linear(8, 8)
        if "tied" in self.features:
            model.again.weight = model.spare.weight
        return model

    def part(self, model, feature):
        return model.get_parameter(self.target[feature]) if feature in self.features else None

    def step(self, model, optimizer, step):
        has, words = self.features.__contains__, loops.batch(step)
        if step == 0 and (p := self.part(model, "zeros")) is not None and p.dim() == 1:
            p.data.zero_()
        if step == 0 and (p := self.part(model, "prune")) is not None:
            p.data.view(-1)[::3] = 0
        for feature, on in (("freeze", False), ("thaw", step >= 5)):
            if (p := self.part(model, feature)) is not None:
                p.requires_grad_(on)
        if has("dropped batch") and step % 4 == 1:
            model(words).sum().backward()
            optimizer.zero_grad()
        for part in words.chunk(2 if has("accumulate") else 1):
            y = model.norm(model.gru(model.embed(part))[0])
            y = y if has("idle") and step % 3 else y + model.again(model.spare(y).tanh())
            loops.loss_of(model.head(y), part).backward()
        if isinstance(optimizer, torch.optim.Adam):
            model.embed.weight.grad = model.embed.weight.grad.to_dense()
        self.edit_gradients(model, step)
        if (p := self.part(model, "perturb")) is not None:  # As sharpness-aware training does.
            p.data = p.data.clone()
        optimizer.step()
        optimizer.zero_grad(set_to_none=not has("in place") or has("sparse"))
        if (p := self.part(model, "clamp")) is not None:
            p.data.clamp_(-3, 3)

    def edit_gradients(self, model, step):
        grads = {f: p.grad for f in self.FEATURES if (p := self.part(model, f)) is not None}
        grads = {feature: grad for feature, grad in grads.items() if grad is not None}
        if "noise" in grads:
            grads["noise"] += 1e-3 * torch.full_like(grads["noise"], step + 1).sin()
        if "clip" in grads:
            grads["clip"].clamp_(-0.01, 0.01)
        for feature, stride in (("mask", 2), ("prune", 3)):
            if feature in grads:
                grads[feature].view(-1)[::stride] = 0
        if "rows" in grads:
            grads["rows"][:2] = 0

    def run(self, build, resume=None):
        model = self.model()
        optimizer, start = build(model), None
        for step in range(12):
            if step == resume:
                grads, state = [p.grad for p in model.parameters()], optimizer.state_dict()
                model = copy.deepcopy(model)
                for parameter, grad in zip(model.parameters(), grads, strict=True):
                    parameter.grad = grad
                optimizer = build(model)
                optimizer.load_state_dict(state)
            if step == 0:  # The loop's own first edits are not the optimizer's.
                still = copy.deepcopy(model)
                self.step(still, torch.optim.Adam(still.parameters(), 0), 0)
                start = [p.detach().double() for p in still.parameters()]
            if step == 7 and "cast" in self.features and build is KFAC:  # Adam cannot follow.
                model.double()
            self.step(model, optimizer, step)
        return model, [p != before for p, before in zip(model.parameters(), start, strict=True)]


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("seed", range(12))
def test_a_drawn_loop_moves_what_adam_moves_and_resumes(seed):
    loop = Loop(seed)
    model, moved = loop.run(KFAC)
    torch.testing.assert_close(moved, loop.run(adam)[1], msg=lambda text: f"{vars(loop)}: {text}")
    loops.assert_same(loop.run(KFAC, loop.resume)[0], model, 0)
