"""What the terms of the default update are for."""

import dataclasses

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, Preconditioner, Recipe, _constants

from . import loops


@pytest.mark.parametrize("kernels", [True, False])
def test_endless_overshooting_shrinks_the_steps_but_never_stops_them(kernels):
    layer, x = nn.Linear(3, 2, bias=False).double(), torch.randn(8, 3).double()
    optimizer, sizes = KFAC(layer, anneal_steps=None, shrinkage=0, kernels=kernels), []
    for step in range(600):
        before = layer.weight.detach().clone()
        layer(x).backward(x[:, :2] * (-1) ** (step * (step > 3)))  # The first few warm it up.
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(float((layer.weight.detach() - before).norm()))
    assert sizes[-1] > 0.99 * sizes[-101]
    assert 0 < sizes[-1] < sizes[69] / 500


def test_noise_alone_brings_full_steps_only_slowly():
    def warmth(signal):
        layer = nn.Linear(20, 20)
        optimizer = KFAC(layer)
        for _ in range(45):
            x = torch.randn(64, 20)
            target = layer(x).detach() + torch.randn(64, 20) + signal * x
            nn.functional.mse_loss(layer(x), target).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.state[layer.weight]["warmup"]

    assert warmth(0) < 0.2
    assert warmth(1) == 1


def test_directions_that_few_rows_have_not_shown_are_not_amplified():
    def largest_root(rows):
        torch.manual_seed(0)
        layer = nn.Linear(64, 2, bias=False)
        optimizer = Preconditioner(layer)
        for _ in range(5):
            layer(torch.randn(rows, 64) * (torch.arange(64) < 32)).sum().backward()
            optimizer.step()
            layer.zero_grad()
        values = torch.linalg.eigvalsh(optimizer.state[layer.weight]["A_root"][0])
        return float(values.max())

    assert largest_root(2) < largest_root(64) / 10


def mean_step(model, weight, loss, steps=40):
    """The RMS of a weight's late steps, at so low a rate that the model stays as it is."""
    optimizer, total = KFAC(model, 1e-9, shrinkage=0), 0
    for step in range(steps):
        before = weight.detach().clone()
        torch.manual_seed(step)
        loss().backward()
        optimizer.step()
        optimizer.zero_grad()
        total += (weight - before).square().mean().sqrt() * (step >= steps / 2)
    return float(total.detach())


def test_a_loss_on_fewer_outputs_gets_shorter_steps():
    rnn, head = model = nn.ModuleList([nn.GRU(3, 4), nn.Linear(4, 2)]).double()

    def step(outputs):
        x = torch.randn(32, 8, 3).double()
        return mean_step(model, rnn.weight_ih_l0, lambda: head(rnn(x)[0][outputs]).sum())

    assert step(-1) < step(slice(None)) / 2


@pytest.mark.parametrize("kind", [nn.RNN, nn.Linear])
def test_a_layer_whose_changes_are_amplified_gets_shorter_steps(kind):
    first, head = model = nn.ModuleList([kind(3, 8), nn.Linear(8, 4)]).double()
    x = torch.randn(1, 2000, 3).double()

    def step(boost):
        return mean_step(model, next(first.parameters()), lambda: head(boost * first(x)[0]).sum())

    assert step(2) == pytest.approx(step(1), rel=0.01)
    assert step(200) < step(1) / 10


def test_a_new_model_learns_the_strong_directions_first_and_sooner_with_many_rows():
    def condition(rows, steps):
        layer, mixing = nn.Linear(2, 1, bias=False), torch.tensor([[1, 1], [0.03, -0.03]])
        optimizer = KFAC(layer, 1e-9, inverse_interval=1)
        for x in torch.randn(steps, rows, 2):
            (layer(x @ mixing) - x @ torch.ones(2, 1) * 9).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.diagnostics()["A_condition/model"]

    assert condition(64, 40) < 3 / _constants.EARLY_DAMPING
    assert condition(2**15, 40) > 100


@pytest.mark.parametrize("kernels", [True, False])
def test_outputs_that_the_loss_leaves_out_do_not_count(kernels):
    def sizes(predict):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.GRU(3, 4), nn.Linear(4, 2)])
        optimizer = KFAC(model, kernels=kernels)
        predict(model[1], model[0](torch.randn(8, 5, 3))[0]).square().sum().backward()
        optimizer.step()
        recurrent, head = (optimizer.state[w] for w in (model[0].weight_ih_l0, model[1].weight))
        return recurrent["gain"], head["decay"]

    torch.testing.assert_close(sizes(lambda f, h: f(h)[-1]), sizes(lambda f, h: f(h[-1])))


@pytest.mark.parametrize("fill", [0, 1])
def test_a_layer_trains_if_no_gradient_comes_through_a_head(fill):
    rnn, head = layers = nn.ModuleList([nn.RNN(3, 5), nn.Linear(5, 2)])
    nn.init.constant_(head.weight, fill).requires_grad_(bool(fill))
    optimizer, x, losses = KFAC(layers), torch.randn(4, 30, 3), []
    for _ in range(60):
        losses.append((states := rnn(x)[0]).square().mean())
        ((1 - fill) * head(states).sum() + 0 * head(states).sum() + losses[-1]).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert losses[-1] < losses[0] / 3


def test_every_layer_that_feeds_no_other_is_a_head():
    layers = nn.ModuleDict({name: nn.Linear(3, 3) for name in ("a", "b", "c", "d", "e")})
    optimizer, shared = KFAC(layers), layers["a"](torch.randn(4, 3))
    actor, critic = layers["c"](layers["b"](shared).tanh()), layers["e"](layers["d"](shared))
    (actor.sum() + critic.square().sum()).backward()
    optimizer.step()
    assert {n for n, own in layers.items() if optimizer.state[own.weight]["is_head"]} == {"c", "e"}


def test_an_input_is_scaled_by_its_size_and_not_by_its_rarity():
    layer, x = nn.Linear(5, 1), torch.randn(1000, 5).sign() * torch.tensor([1, 50, 0.01, 0, 0])
    x[0, 3] = 1
    optimizer = KFAC(layer)
    layer(x / 4).sum().backward()
    optimizer.step()
    expected = torch.tensor([4 / 3, 4 / 50, 100, 4 / 3, 1, 1])
    torch.testing.assert_close(optimizer.state[layer.weight]["scales"].flatten(), expected)


def test_a_target_with_no_noise_is_fitted_closer_than_by_adam_as_the_rate_decays():
    def loss(build):
        torch.manual_seed(0)
        teacher, model, x = nn.GRU(3, 4), nn.GRU(3, 12), torch.randn(8, 64, 3)
        y, optimizer, losses = teacher(x)[0].detach(), build(model), []
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 500)
        for _ in range(500):
            losses.append(nn.functional.mse_loss(model(x)[0][..., :4], y))
            losses[-1].backward()
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
        return torch.stack(losses[-100:]).median()

    adam = min(loss(lambda m, r=r: torch.optim.Adam(m.parameters(), r)) for r in (0.01, 0.03))
    assert loss(KFAC) < adam


@pytest.mark.parametrize("kernels", [True, False])
def test_gates_that_share_a_wide_matrix_get_like_steps(kernels):
    torch.manual_seed(0)
    layer, sizes = nn.Linear(16, 300), torch.tensor([0.3, 1, 1]).repeat_interleave(100)
    optimizer = KFAC(layer, shrinkage=0, kernels=kernels)
    for _ in range(100):
        before = layer.weight.detach().clone()
        layer(torch.randn(400, 16)).backward(torch.randn(400, 300) * sizes)
        optimizer.step()
        optimizer.zero_grad()
    quiet, loud, _ = (layer.weight - before).view(3, -1).norm(dim=1)
    assert quiet / loud > 0.85


@pytest.mark.parametrize("kernels", [True, False])
def test_annealing_does_not_repeat_a_schedulers_work(kernels, monkeypatch):
    monkeypatch.setattr(_constants, "LOOKAHEAD", 0)

    def last_step(rate, anneal_steps):
        torch.manual_seed(0)
        layer = nn.Linear(16, 16).double()
        optimizer = KFAC(layer, anneal_steps=anneal_steps, shrinkage=0, kernels=kernels)
        for step in range(200):
            optimizer.param_groups[0]["lr"] = rate if step == 199 else 0.01
            before = layer.weight.detach().clone()
            layer(torch.randn(64, 16).double().sign()).backward(torch.randn(64, 16).double())
            optimizer.step()
            optimizer.zero_grad()
        return (layer.weight - before).norm().item()

    for rate, expected in (0.01, (1 + 200 / 25) ** -0.5), (0.001, (1 + 2 / 25) ** -0.5):
        assert last_step(rate, 25) / last_step(rate, None) == pytest.approx(expected, rel=0.03)


def test_weights_that_follow_noise_stay_bounded():
    def spread(shrinkage):
        torch.manual_seed(0)
        layer = nn.Linear(4, 4)
        optimizer = KFAC(layer, 1.0, shrinkage=shrinkage, anneal_steps=None)
        for _ in range(300):
            layer(torch.randn(8, 4)).backward(torch.randn(8, 4))
            optimizer.step()
            optimizer.zero_grad()
        return layer.weight.std()

    assert spread(1) < spread(0) / 2


@pytest.mark.parametrize("rate", [1e-3, 3e-4])
def test_at_adams_own_rate_it_is_ahead_of_adam(rate):
    def score(build):
        model = loops.new_model(dtype=torch.float32)
        return loops.score(loops.run(model, build(model.parameters(), rate), range(100)))

    assert score(KFAC) < score(torch.optim.Adam)


def test_the_class_shows_the_default_of_every_field():
    for field in dataclasses.fields(Recipe):
        assert getattr(Recipe, field.name) == getattr(Recipe(), field.name)
