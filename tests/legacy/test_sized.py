"""The adaptive and normalized updates against their descriptions, and against Adam."""

import pytest
import scipy.linalg
import torch
from torch import nn

from kfac_gru import KFAC
from kfac_gru.nn import GRU, GRUConfig

from .. import loops
from ..cases import assert_near

SETTINGS = {
    "factor_interval": 1,
    "inverse_interval": 1,
    "input_damping": 0.003,
    "gradient_damping": 0.01,
    "anneal_steps": 100,
}


def whitener(factor, damping):
    matrix = factor / factor.diag().mean() + damping * torch.eye(len(factor), dtype=factor.dtype)
    return torch.from_numpy(scipy.linalg.inv(scipy.linalg.sqrtm(matrix.numpy())))


class Gate:
    """The adaptive update of one matrix, as docs/recipes.md words it."""

    def __init__(self, beta, bias_rate):
        self.beta, self.bias_rate = beta, bias_rate
        self.mean = self.level = None
        self.peak = self.turn = self.squares = 0
        self.paces = []

    def direction(self, grad, a, g):
        if self.mean is None:
            self.mean, self.level = torch.zeros_like(grad), grad.norm()
        cosine = torch.cosine_similarity(grad.flatten(), self.mean.flatten(), 0, eps=1e-100)
        self.turn = 0.9 * self.turn + 0.1 * cosine
        bounce = max(0, -self.turn)
        fade = min(1, 10 * grad.norm() / self.level)
        grad = grad * min(1, 1.5 * self.level / grad.norm())
        self.level = 0.9 * self.level + 0.1 * grad.norm()
        self.peak = max(0.998 * self.peak, self.level)
        brake = min(1, 3 * self.level / self.peak) ** (1.5 * bounce)
        boost = 1 + 20 * (max(0, self.turn - 0.25) / 0.75) ** 2
        self.paces.append(brake * boost)

        memory = self.beta / (1 - self.beta) * (1 + 7.5 * bounce**2)
        beta = memory / (1 + memory)
        self.mean = beta * self.mean + (1 - beta) * grad
        by_row, g = g.dim() == 1, g.diag() if g.dim() == 1 else g
        u = whitener(g, 0.01) @ (beta * self.mean + (1 - beta) * grad) @ whitener(a, 0.003)
        self.squares = 0.96 * self.squares + 0.04 * (
            (u**2).mean(1, keepdim=True) if by_row else u**2
        )
        u = u / (self.squares + 0.05 * self.squares.mean()).sqrt()
        u = u / u.square().mean().sqrt() * fade * brake * boost
        u[:, -1] *= self.bias_rate
        return u


def weakness(a):
    return 0.3 / ((a.diag() - 0.95 * a[-1] ** 2)[:-1].mean() + 0.01)


FILTER, MEMORY, CANDIDATE, PLAIN = (
    (4.6, 0.55, 1.9),
    (1.7, 0.55, 1.8),
    (0.26, 0.75, 0.85),
    (1.6, 0.7, 1),
)
GATES = {
    nn.GRU: {"r": FILTER, "i": MEMORY, "h": CANDIDATE},
    nn.LSTM: {"i": MEMORY, "f": MEMORY, "g": PLAIN, "o": FILTER},
    nn.RNN: {"": PLAIN},
}


@pytest.mark.parametrize("cell", GATES)
@pytest.mark.parametrize("outputs", [2, 6], ids=["dense head", "diagonal head"])
def test_the_adaptive_update_follows_its_description(cell, outputs):
    rnn, head = cell(3, 4).double(), nn.Linear(4, outputs).double()
    groups = [{"params": rnn.parameters()}, {"params": head.parameters(), "momentum": 0.5}]
    optimizer = KFAC(
        nn.ModuleDict({"rnn": rnn, "head": head}),
        params=groups,
        update="adaptive",
        max_dense=4,
        **SETTINGS,
    )

    def matrices(read):
        found = {"head": torch.column_stack([read(head.weight), read(head.bias)])}
        for side, weight, bias in zip(
            "WR", rnn.all_weights[0][:2], rnn.all_weights[0][2:], strict=True
        ):
            gates = torch.column_stack([read(weight), read(bias)]).split(4)
            found |= {f"rnn.l0.{side}{name}": m for name, m in zip(GATES[cell], gates, strict=True)}
        return found

    def gain(name, a):
        if name == "head":
            return 2.4 * (16 / 4) ** 0.25 * (outputs / 64) ** (1 / 3) * weakness(a) ** 0.3
        on_input, power, on_state = GATES[cell][name.removeprefix("rnn.l0.")[1:]]
        if "R" in name:
            return on_state * (64 / 4) ** 0.4
        return on_input * (16 / 3) ** 0.25 * (4 / 64) ** (1 / 3) * weakness(a) ** power

    gates = {name: Gate(0.78, 0.7) for name in matrices(torch.detach)} | {"head": Gate(0.5, 0.3)}
    x, dy = torch.randn(5, 6, 3).double() + 1, torch.randn(5, 6, outputs).double()
    # A spike, a lull, a steady gradient, and one that dies down while it reverses at every step.
    for step, scale in enumerate([1, 2, 100, 1, 0.01, *[1] * 5, *((-0.8) ** n for n in range(40))]):
        head(rnn(x)[0]).backward(dy * scale)
        before, grads = matrices(torch.detach), matrices(lambda p: p.grad)
        optimizer.step()
        optimizer.zero_grad()
        after = matrices(torch.detach)
        for name, (a, g) in optimizer.factors().items():
            rate = 0.01 * gain(name, a) / (1 + step / 100) ** 0.5
            expected = rate * gates[name].direction(grads[name], a, g)
            assert_near(before[name] - after[name], expected, 1e-9, name)
    assert all(min(gate.paces) < 0.9 and max(gate.paces) > 1.1 for gate in gates.values())


def test_a_gate_keeps_its_role_in_either_order():
    def sizes(order):
        layer = GRU(GRUConfig(3, 4, gate_order=order, bias="none")).double()
        optimizer, before = KFAC(layer, update="adaptive"), layer.weight_hh_l0.clone()
        layer(torch.randn(5, 6, 3).double())[0].square().sum().backward()
        optimizer.step()
        return (layer.weight_hh_l0 - before).view(3, -1).norm(dim=1)

    assert_near(sizes("update_first"), sizes("reset_first")[[1, 0, 2]], 1e-9)


@pytest.mark.parametrize("update", ["balanced", "adaptive"])
def test_no_state_turns_denormal_when_an_input_falls_silent(update):
    layer = nn.Linear(2, 2)
    optimizer = KFAC(layer, update=update, input_power=0, gradient_power=0)
    for step in range(1200):
        layer(torch.randn(4, 2) * torch.tensor([1, step == 0])).sum().mul(1e-10).backward()
        optimizer.step()
        optimizer.zero_grad()
    for tensor in map(
        optimizer.state[layer.weight].get,
        optimizer.recipe._rule.shapes(layer.weight, optimizer._engine.blocks[0]),
    ):
        assert ((tensor == 0) | (tensor.abs() >= torch.finfo(tensor.dtype).tiny)).all()


def test_the_normalized_update_follows_its_description():
    layer = nn.Linear(5, 3).double()
    optimizer = KFAC(layer, update="normalized", momentum=0.83, **SETTINGS)
    a_mean = g_mean = level = None
    momentum = rows = 0

    for step, scale in enumerate([1, 2, 100, 1, 0.01, 1]):  # One spike, and one lull.
        x, g = torch.randn(9, 5).double() + 1, torch.randn(9, 3).double() * scale
        before = torch.column_stack([layer.weight, layer.bias]).detach()
        layer(x).backward(g)
        optimizer.step()
        optimizer.zero_grad()

        a = torch.column_stack([x, torch.ones(9)])
        new_a, new_g, grad = a.T @ a / 9, g.T @ g / g.square().sum() * 3, g.T @ a
        a_mean, g_mean = (
            (a_mean.lerp(new_a, 0.25), g_mean.lerp(new_g, 0.25)) if step else (new_a, new_g)
        )
        level = level or grad.norm()
        fade, grad = min(1, 10 * grad.norm() / level), grad * min(1, 3 * level / grad.norm())
        level = 0.9 * level + 0.1 * grad.norm()
        momentum = 0.83 * momentum + 0.17 * grad
        u = whitener(g_mean, 0.01) @ (0.83 * momentum + 0.17 * grad) @ whitener(a_mean, 0.003)
        rows = 0.9 * rows + 0.1 * u.square().sum(1, keepdim=True)
        u = u / (rows + 1e-3 * rows.mean()).sqrt()
        variance = (a_mean.diag() - 0.95 * a_mean[-1] ** 2)[:-1].mean()
        gain = 1.2 * (16 / 5) ** 0.25 * (3 / 64) ** (1 / 3) * (0.3 / (variance + 0.01)) ** 0.2
        expected = u / u.square().mean().sqrt() * 0.01 * gain * fade / (1 + step / 100) ** 0.5
        assert_near(before - torch.column_stack([layer.weight, layer.bias]), expected, 1e-9)


def test_default_beats_tuned_adam_at_equal_steps():
    def loss_after(steps, build):
        model = loops.new_model(
            lambda: loops.Model(nn.GRU(4, 24, batch_first=True), 24), torch.float32
        )
        optimizer = build(model)
        schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.0, steps)

        def recall(words):  # Repeat the word from three steps back.
            return nn.functional.cross_entropy(model(words)[:, 3:].mT, words[:, :-3])

        for step in range(steps):
            recall(loops.batch(step, 32, 12)).backward()
            optimizer.step()
            optimizer.zero_grad()
            schedule.step()
        return recall(loops.batch(10_000, 256, 12)).item()

    rates = [0.01, 0.02, 0.04, 0.08, 0.16]
    adam = [loss_after(100, lambda m, lr=lr: torch.optim.Adam(m.parameters(), lr)) for lr in rates]
    assert min(adam) < min(adam[0], adam[-1])
    assert loss_after(100, KFAC) < min(adam)


@pytest.mark.parametrize("update", ["balanced", "standard"])
def test_it_settles_on_a_noise_free_task_with_no_schedule(update):
    def final_loss(rule, seed):
        torch.manual_seed(seed)
        teacher, model = nn.Linear(8, 4), nn.Linear(8, 4)
        optimizer, losses = KFAC(model, update=rule), []
        for _ in range(400):
            x = torch.randn(64, 8)
            losses.append(nn.functional.mse_loss(model(x), teacher(x).detach()))
            losses[-1].backward()
            optimizer.step()
            optimizer.zero_grad()
        return torch.stack(losses[-20:]).mean()

    for seed in range(5):
        assert final_loss(update, seed) < final_loss("normalized", seed) / 10


def test_balanced_travels_to_targets_that_are_far_from_zero():
    torch.manual_seed(0)
    gru, head = nn.GRU(1, 8), nn.Linear(8, 1)
    optimizer = KFAC(nn.ModuleList([gru, head]), update="balanced")
    for _ in range(100):
        x = torch.randn(5, 32, 1)
        loss = nn.functional.mse_loss(head(gru(x)[0][-1]), 40 + x[-1])
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loss < 2  # Predicting the mean gives 1.


def test_the_boost_keeps_its_bound_when_norms_underflow():
    torch.manual_seed(0)
    layer, x = nn.Linear(256, 256), torch.randn(8, 256)
    optimizer = KFAC(layer, update="adaptive", input_power=0, gradient_power=0)
    for scale in (1e-23, 3e-23, 1e-22):
        for _ in range(40):
            layer(x).sum().mul(scale / 3).backward()
            optimizer.step()
            optimizer.zero_grad()
            assert optimizer.state[layer.weight]["trend"][0, 2] <= 1


@pytest.mark.parametrize("update", ["balanced", "tempered", "whitened", "adaptive", "normalized"])
def test_a_block_steps_before_it_has_factors(update):
    layer = torch.nn.Linear(3, 2)
    optimizer, before = KFAC(layer, update=update), layer.weight.detach().clone()
    layer.weight.grad = torch.ones(2, 3)
    with pytest.warns(match="no call of it was seen"):
        optimizer.step()
    assert (layer.weight < before).all()
