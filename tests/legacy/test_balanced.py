"""The "balanced" update against a description of it in plain numbers."""

import math
from functools import partial

import scipy.linalg
import torch
from torch import nn

from kfac_gru import KFAC

from .. import loops
from ..cases import assert_near

balanced = partial(KFAC, update="balanced")


def whitener(factor, damping, knee=1.5):
    matrix = factor / factor.diag().mean() + damping * torch.eye(len(factor), dtype=factor.dtype)
    matrix = matrix + matrix @ matrix / knee
    return torch.from_numpy(scipy.linalg.inv(scipy.linalg.sqrtm(matrix.numpy())))


class Gate:
    """One matrix, with its bias as the last column."""

    def __init__(self, grad):
        self.mean, self.level = torch.zeros_like(grad), float(grad.norm())
        self.count = self.square = self.pace = self.age = self.peak = self.rate = 0
        self.calm = 1

    def cosine(self, grad):
        return float(torch.cosine_similarity(grad.flatten(), self.mean.flatten(), 0, 1e-100))

    def advance(self, grad, common, rate):
        self.count, norm, own = self.count + 1, float(grad.norm()), self.cosine(grad)
        kept = min(norm, 2 * self.level)
        self.level += 0.1 * (kept - self.level)
        self.square += (kept**2 - self.square) / min(self.count, 1000)
        self.fade = min(1, 4 * norm / math.sqrt(self.square))
        if self.pace == 1:
            guide = own if own > 0.8**0.5 else common
            self.calm = max(0.05, min(1, self.calm * math.exp(0.05 * (guide + 0.2))))
        fresh, grad = max(1 - 0.85**self.calm, 1 / self.count), grad * kept / norm
        self.mean = self.mean + fresh * (grad - self.mean)
        self.ahead = self.mean + fresh * (grad - self.mean)

        self.peak = max(self.peak, rate)
        if self.count > 1 and (self.age < 3 or rate == self.rate):
            self.age += min(1, self.peak / 0.01) ** 2 / 5
        self.rate, self.anneal = rate, max(0.1, (1 + self.age) ** -0.5)

        if self.calm < 1:
            return
        floor = 1 if self.pace >= 1 else 0.25 + (self.count - 1) / 1000
        push = 2 * (own * abs(own) - 0.8) if floor == 1 else 2 * common * abs(common)
        pace = max(self.pace, floor)
        raised = pace + 2 * push if floor == 1 else min(1, pace * (1 + 2 * push))
        self.pace = min(20, max(floor, raised if push > 0 else pace / (1 - push)))


def test_it_follows_its_description():
    gru, head = nn.GRU(3, 4).double(), nn.Linear(4, 2).double()
    model = nn.ModuleDict({"gru": gru, "head": head})
    optimizer = balanced(model, factor_interval=1, inverse_interval=1, anneal_steps=5)

    def matrices(read):
        found = {"head": torch.column_stack([read(head.weight), read(head.bias)])}
        w, r, bias_w, bias_r = map(read, gru.parameters())
        for side, pair in (("W", (w, bias_w)), ("R", (r, bias_r))):
            gates = zip("rih", torch.column_stack(pair).split(4), strict=True)
            found |= {f"gru.l0.{side}{name}": matrix for name, matrix in gates}
        return found

    x, dy = torch.randn(5, 6, 3).double() + 1, torch.randn(5, 6, 2).double()
    gates, paces, calms = {}, [], []
    # A reversal, a spike, a lull, then a steady gradient under a rate that falls and then stays.
    # At last the gradient bounces for long, and is steady again.
    for step, scale in enumerate([1, -1, 100, 1, 0.01, *[1] * 30, *[-1, 1] * 70, *[1] * 70]):
        rate = optimizer.param_groups[0]["lr"] = 0.008 / min(1 + step, 28)
        head(gru(x)[0]).backward(dy * scale)
        before, grads = matrices(torch.detach), matrices(lambda p: p.grad)
        optimizer.step()
        optimizer.zero_grad()
        gates = gates or {name: Gate(grad) for name, grad in grads.items()}
        common = sum(gates[name].cosine(grad) for name, grad in grads.items()) / len(gates)
        for name, gate in gates.items():
            gate.advance(grads[name], common, rate)
        for name, (a, g) in optimizer.factors().items():
            gate = gates[name]
            levels = [other.level for key, other in gates.items() if key[:-1] == name[:-1]]
            weakness = min(50, sum(levels) / len(levels) / gate.level) ** 0.5
            reach = (14 if name == "head" else 7 if "R" in name else 4.5) * (30 / 2048) ** (1 / 3)
            gain = reach / (a.trace() + 0.1 * len(a)) ** 0.5
            u = whitener(g, 0.1) @ gate.ahead @ whitener(a, 0.03)
            size = rate * gain * weakness * gate.pace * gate.calm**0.5 * gate.anneal * gate.fade
            u *= size / u.square().mean() ** 0.5
            expected = before[name].clone()
            decay = 0.25 * rate**2 / gate.peak * gate.calm
            expected[:, :-1] /= 1 + decay * gate.anneal * gate.fade * min(1, gate.pace)
            expected -= u
            moved = matrices(torch.detach)[name]
            assert_near(moved - before[name], expected - before[name], 1e-8, name)
        paces.append(gates["head"].pace)
        calms.append(gates["head"].calm)
    assert min(paces) < 0.3 < 2 < max(paces)
    assert min(calms) == 0.05
    assert calms[-1] == 1
    assert 3 < gates["head"].age < step * 0.64 / 5


def test_the_rows_that_count_are_the_predictions():
    def gain(outputs):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.GRU(3, 4), nn.Linear(4, 2)])
        optimizer = balanced(model)
        model[1](model[0](torch.randn(8, 5, 3))[0][outputs]).sum().backward()
        optimizer.step()
        return optimizer.state[model[0].weight_ih_l0]["gain"]

    torch.testing.assert_close(gain(slice(None)), 2 * gain(-1))


def test_noise_alone_never_brings_full_steps():
    def pace(signal):
        layer = nn.Linear(20, 20)
        optimizer = balanced(layer)
        for _ in range(30):
            x = torch.randn(64, 20)
            nn.functional.mse_loss(
                layer(x), layer(x).detach() + torch.randn(64, 20) + signal * x
            ).backward()
            optimizer.step()
            optimizer.zero_grad()
        return optimizer.state[layer.weight]["trend"][0, 4]

    assert pace(0) < 0.35
    assert pace(1) >= 1


def test_a_steady_gate_speeds_up_while_the_others_bounce():
    layers, x = nn.ModuleList(nn.Linear(3, 3) for _ in range(5)), torch.randn(8, 3)
    optimizer = balanced(layers)
    for step, sign in enumerate([1] * 5 + [-1, 1] * 100):
        signs = [sign] * 4 + [sign if step < 60 else 1]
        sum(s * layer(x).sum() for s, layer in zip(signs, layers, strict=True)).backward()
        optimizer.step()
        optimizer.zero_grad()
    paces = [optimizer.state[layer.weight]["trend"][0, 4] for layer in layers]
    assert max(paces[:4]) < 0 < 10 < paces[4]


def test_a_run_resumes_while_it_is_being_calmed():
    def run(reload):
        torch.manual_seed(0)
        layer, x, dy = nn.Linear(3, 3), torch.randn(8, 3), torch.randn(8, 3)
        optimizer = balanced(layer)
        for sign in [1] * 5 + [-1, 1] * 10:
            layer(x).backward(sign * dy)
            optimizer.step()
            optimizer.zero_grad()
            if reload:
                state, optimizer = optimizer.state_dict(), balanced(layer)
                optimizer.load_state_dict(state)
        assert optimizer.state[layer.weight]["trend"][0, 4] < 0
        return layer

    loops.assert_same(run(True), run(False), tolerance=0)
