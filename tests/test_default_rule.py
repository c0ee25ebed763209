"""The default update against its description in docs/update.md, and what its terms are for."""

import copy
import dataclasses
import math

import pytest
import scipy.linalg
import torch
from torch import nn

from kfac_gru import KFAC, Recipe
from kfac_gru._curvature.factor import diagonal

from . import loops
from .cases import assert_near


def whitener(factor, damping, knee):
    matrix = factor / factor.diag().mean() + damping * torch.eye(len(factor), dtype=factor.dtype)
    matrix = matrix + matrix @ matrix / knee
    return torch.from_numpy(scipy.linalg.inv(scipy.linalg.sqrtm(matrix.numpy())))


class Gate:
    """One matrix, with its bias as the last column."""

    def __init__(self, like):
        self.mean = torch.zeros_like(like)
        self.steps = self.gradient = self.before = self.after = self.rows = 0
        self.warmth, self.age, self.memory = 0, 0, 1

    def step(self, grad, scales, a, g, rate):
        """Return the step and the decay, for a gain and a trust of one."""
        self.steps += 1
        grad, self.mean = grad * scales, self.mean * scales
        if self.steps > 1:
            longest = (min(6 * self.steps, 1000) * self.gradient) ** 0.5
            grad = grad * min(1, longest / float(grad.norm()))
        cosine = float(torch.cosine_similarity(grad.flatten(), self.mean.flatten(), 0, 1e-99))
        self.warmth = min(1, self.warmth + max(0, cosine) ** 2 + 1 / 1000)
        self.age += min(1, rate / 0.01) ** 2 / 2
        self.memory = min(1e4, max(1, self.memory * math.exp(-(cosine + 0.35) / 20)))
        size = rate * self.warmth * (1 + self.age) ** -0.5
        size *= min(1, 20 / self.memory)
        fresh = max(FRESH / min(20, self.memory), 1 / self.steps)
        share = 6 / (self.steps + 5)
        self.mean = self.mean + fresh * (grad - self.mean)
        ahead = self.mean + fresh * (grad - self.mean)
        self.mean = self.mean / scales
        whitened = whitener(g, DAMPING_G, KNEE) @ ahead @ whitener(a, DAMPING_A, KNEE)
        self.gradient += share * (float(grad.square().sum()) - self.gradient)
        self.before += share * (float(ahead.square().sum()) - self.before)
        self.after += share * (float(whitened.square().sum()) - self.after)
        relative = whitened.square().sum(1, keepdim=True) / (self.after / len(grad))
        self.rows = self.rows + share * (relative - self.rows)
        stretch = (min(self.before, FRESH * self.gradient) / self.after / (self.rows + 0.05)) ** 0.5
        rms = (self.gradient / grad.numel()) ** 0.5
        decay = DECAY * size**2 * min(fresh, float(ahead.square().sum()) / self.gradient)
        return size * stretch * whitened / rms, decay


FRESH, DECAY, DAMPING_A, DAMPING_G, KNEE, REACH = 0.16, 10000, 0.004, 0.05, 2.5, 32
LOOSENESS = {"head": 2 / 30, "R": 1, "W": 3 / 4}


def noise(rows, amplification):
    return 16384 * min(max(amplification, 1), 4) / rows


def trust(rows, amplification=1):
    return (1 + noise(rows, amplification)) ** -0.375


def fed_back(rows, amplification=1):
    """How many times as far the weights of a state go as those of an input."""
    return 1 + 1 / (1 + noise(rows, amplification))


def output_squares(gru, head, x, dy):
    """The squared norm of each gate's output gradients, from an unrolled GRU."""
    w = nn.functional.linear(x, gru.weight_ih_l0, gru.bias_ih_l0)
    terms, states = [], [x.new_zeros(x.shape[1], 4)]
    for own in w:
        terms.append(nn.functional.linear(states[-1], gru.weight_hh_l0, gru.bias_hh_l0))
        reset, keep, _ = (own + terms[-1]).sigmoid().chunk(3, 1)
        states.append((own[:, 8:] + reset * terms[-1][:, 8:]).tanh().lerp(states[-1], keep))
    first, *later = torch.autograd.grad(torch.stack(states[1:]) @ head.weight.T, [w, *terms], dy)
    found = {"head": dy.square().sum()}
    for side, grad in (("W", first), ("R", torch.stack(later))):
        gates = zip("rih", grad.chunk(3, 2), strict=True)
        found |= {f"gru.l0.{side}{name}": own.square().sum() for name, own in gates}
    return found


@pytest.mark.parametrize("kernels", [True, False])
def test_it_follows_its_description(kernels):
    gru, head = nn.GRU(3, 4).double(), nn.Linear(4, 2).double()
    model = nn.ModuleDict({"head": head, "gru": gru})
    optimizer = KFAC(model, factor_interval=1, inverse_interval=1, anneal_steps=2, kernels=kernels)

    def matrices(read):
        found = {"head": torch.column_stack([read(head.weight), read(head.bias)])}
        w, r, bias_w, bias_r = map(read, gru.parameters())
        for side, pair in (("W", (w, bias_w)), ("R", (r, bias_r))):
            gates = zip("rih", torch.column_stack(pair).split(4), strict=True)
            found |= {f"gru.l0.{side}{name}": matrix for name, matrix in gates}
        return found

    x, dy = torch.randn(5, 6, 3).double().sign() * 0.9, torch.randn(5, 6, 2).double()
    gates, memories = {name: Gate(m) for name, m in matrices(torch.detach).items()}, []
    traces = {}
    # A reversal, a spike and a lull, then a gradient that bounces for long, and a steady one.
    for step, scale in enumerate([1, -1.5, 100, 1, 0.01, *[-9, 9] * 60, *[1] * 170]):
        rate = optimizer.param_groups[0]["lr"] = 0.001 if step < 130 else 0.012
        squares = output_squares(*copy.deepcopy((gru, head)), x, dy)
        total = sum(own for name, own in squares.items() if name not in ("gru.l0.Rr", "gru.l0.Ri"))
        for name, square in squares.items():  # Two gates share their gradients, and count once.
            traces[name] = 0.65 * traces.get(name, square / total) + 0.35 * square / total
        head(gru(x)[0]).backward(dy * scale)
        before, grads = matrices(torch.detach), matrices(lambda p: p.grad)
        optimizer.step()
        optimizer.zero_grad()
        weights = {"head": head.weight, "W": gru.weight_ih_l0, "R": gru.weight_hh_l0}
        norms = {name: float(trace) ** 0.5 for name, trace in traces.items()}
        loudest = max(norm for name, norm in norms.items() if name != "head")
        for name, (a, g) in optimizer.factors().items():
            kind = name if name == "head" else name[-2]
            scales = optimizer.state[weights[kind]]["scales"][0, 0]
            assert (scales >= 1).all()
            a = a * scales * scales[:, None]
            multiple = fed_back(30, norms[name] / norms["head"]) if kind == "R" else 1
            multiple *= (loudest / norms[name]) ** 0.5
            reach = REACH * (4 if kind == "head" else min(4, multiple))
            reach *= trust(30, norms[name] / norms["head"])
            gain = reach / (a.trace() + 0.3 * len(a)) ** 0.5
            change, decay = gates[name].step(grads[name], scales, a, g, rate)
            expected = before[name].clone()
            expected[:, :-1] /= 1 + trust(30) ** 2 * decay * LOOSENESS[kind]
            expected -= gain * change * scales
            moved = matrices(torch.detach)[name]
            assert_near(moved - before[name], expected - before[name], 1e-8, name)
        memories.append(gates["head"].memory)
    assert max(memories) > 30
    assert memories[-1] == 1
    assert gates["head"].age > 80


@pytest.mark.parametrize("kernels", [True, False])
def test_endless_overshooting_shrinks_the_steps_but_never_stops_them(kernels):
    layer, x = nn.Linear(3, 2, bias=False).double(), torch.randn(8, 3).double()
    optimizer, sizes = KFAC(layer, anneal_steps=None, shrinkage=0, kernels=kernels), []
    for step in range(600):
        before = layer.weight.detach().clone()
        layer(x).backward(x[:, :2] * (-1) ** step)
        optimizer.step()
        optimizer.zero_grad()
        sizes.append(float((layer.weight.detach() - before).norm()))
    assert float(optimizer.state[layer.weight]["inertia"].exp()) == pytest.approx(1e4)
    assert sizes[-1] == pytest.approx(sizes[-101], rel=0.01)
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
        optimizer = KFAC(layer)
        for _ in range(5):
            layer(torch.randn(rows, 64) * (torch.arange(64) < 32)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        values = torch.linalg.eigvalsh(optimizer.state[layer.weight]["A_root"][0])
        return float(values.max())

    def root(damping):
        return (damping * (1 + damping / KNEE)) ** -0.5

    assert largest_root(64) == pytest.approx(root(DAMPING_A), rel=1e-2)
    assert largest_root(2) == pytest.approx(root(DAMPING_A + 1 - 2 * 1.65 / 0.35 / 128), rel=1e-2)


def test_the_rows_that_count_are_the_predictions():
    def gain(outputs):
        torch.manual_seed(0)
        model = nn.ModuleList([nn.GRU(3, 4), nn.Linear(4, 2)])
        optimizer = KFAC(model)
        model[1](model[0](torch.randn(8, 5, 3))[0][outputs]).sum().backward()
        optimizer.step()
        return optimizer.state[model[0].weight_ih_l0]["gain"][2]  # The loudest gate's.

    torch.testing.assert_close(gain(slice(None)), trust(40) / trust(5) * gain(-1))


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


@pytest.mark.parametrize("kind", [nn.GRU, nn.LSTM, nn.RNN])
def test_a_small_input_is_scaled_up_and_a_small_state_is_not(kind):
    rnn = kind(2, 3, bias=False)
    for weight in rnn.parameters():
        weight.data[2::3] *= 0.01
    optimizer = KFAC(rnn)
    states = rnn(torch.randn(5, 8, 2).sign() * torch.tensor([0.9, 0.01]))[0]
    states.sum().backward()
    optimizer.step()
    assert states[..., 2].abs().max() < 0.1 * states.abs().max()
    inputs, own = (optimizer.state[weight]["scales"][0, 0] for weight in rnn.parameters())
    assert inputs.tolist() == pytest.approx([1, 30])
    assert own.tolist() == pytest.approx([1, 1, 1])


def test_a_small_state_is_not_scaled_up_for_a_projection():
    lstm = nn.LSTM(2, 3, bias=False, proj_size=2)
    for weight in (lstm.weight_ih_l0, lstm.weight_hh_l0):
        weight.data[2::3] *= 0.01
    optimizer = KFAC(lstm)
    lstm(torch.randn(5, 8, 2))[0].sum().backward()
    optimizer.step()
    state = optimizer.state[lstm.weight_hr_l0]
    squares = diagonal(state["A"])[0]
    assert squares[2] < 0.01 * squares.max()
    assert state["scales"][0, 0].tolist() == pytest.approx([1, 1, 1])


def reach_in(state):
    """Read the reach times the trust back from the gain of a block with one gate."""
    squares = diagonal(state["A"])[0] * state["scales"][0, 0] ** 2
    return float(state["gain"] * (squares + 0.3).sum().sqrt())


@pytest.mark.parametrize(
    ("norm", "width", "amplification"),
    [
        (nn.LayerNorm, 8, 4),
        (lambda _: nn.Softmax(1), 8, 4),
        (nn.RMSNorm, 8, 1),
        (nn.LayerNorm, 700, 1),  # Its G is diagonal.
    ],
)
def test_a_layer_before_a_layer_norm_is_trusted_less(norm, width, amplification):
    model = nn.Sequential(nn.Linear(3, width), norm(width), nn.Tanh(), nn.Linear(width, 4))
    optimizer = KFAC(model)
    # These gradients sum to zero at the head too, which keeps its trust.
    nn.functional.cross_entropy(model(torch.randn(12, 3)), torch.arange(12) % 4).backward()
    optimizer.step()
    found = [reach_in(optimizer.state[layer.weight]) for layer in model[::3]]
    assert found == pytest.approx([2 * REACH * trust(12, amplification), 4 * REACH * trust(12)])


def rnn_reaches(optimizer, rnn):
    """Those of the input and of the state."""
    return [reach_in(optimizer.state[w]) for w in (rnn.weight_ih_l0, rnn.weight_hh_l0)]


def rnn_expected(rows, amplification=1):
    reach = REACH * trust(rows, amplification)
    return pytest.approx([reach, reach * fed_back(rows, amplification)])


@pytest.mark.parametrize("loss_scale", [1, 1e-6])
@pytest.mark.parametrize("heads", [1, 2])
@pytest.mark.parametrize(("boost", "low", "high"), [(1, 0, 1), (5, 1, 4), (100, 4, math.inf)])
def test_a_gate_that_is_amplified_is_trusted_less(boost, low, high, heads, loss_scale):
    torch.manual_seed(0)
    layers = nn.ModuleList([nn.RNN(3, 8), *(nn.Linear(8, 4) for _ in range(heads))]).double()
    (rnn, *lasts), x = layers, torch.randn(4, 3, 3).double()

    def backward(states):
        outputs = [last(boost * states) for last in lasts]
        for y in outputs:
            y.retain_grad()
        (loss_scale * sum((n + 1) * y.sin().sum() for n, y in enumerate(outputs))).backward()
        return sum(y.grad.square().sum() for y in outputs) / heads

    (terms := x @ rnn.weight_ih_l0.T + rnn.bias_ih_l0 + rnn.bias_hh_l0).retain_grad()
    states = [x.new_zeros(3, 8)]
    for term in terms:
        states.append((term + states[-1] @ rnn.weight_hh_l0.T).tanh())
    usual = backward(torch.stack(states[1:]))
    amplification = float(terms.grad.square().sum() / usual) ** 0.5
    assert low < amplification < high

    (optimizer := KFAC(layers)).zero_grad()
    backward(rnn(x)[0])
    optimizer.step()
    assert rnn_reaches(optimizer, rnn) == rnn_expected(12, amplification)


def test_a_large_batch_earns_an_amplified_gate_its_trust_back():
    def reaches(rows):
        rnn, head = layers = nn.ModuleList([nn.RNN(3, 8), nn.Linear(8, 4)])
        optimizer = KFAC(layers)
        head(100 * rnn(torch.randn(1, rows, 3))[0]).sum().backward()
        optimizer.step()
        return rnn_reaches(optimizer, rnn)

    assert max(reaches(2**10)) < 0.25 * REACH
    inputs, state = reaches(2**18)
    assert 0.9 * REACH < inputs < REACH
    assert state == pytest.approx(1.8 * inputs)


@pytest.mark.parametrize("fill", [0, 1])
def test_a_gate_keeps_its_trust_if_no_gradient_comes_through_a_head(fill):
    rnn, head = layers = nn.ModuleList([nn.RNN(3, 5), nn.Linear(5, 2)])
    nn.init.constant_(head.weight, fill)
    optimizer, states = KFAC(layers), rnn(torch.randn(4, 3, 3))[0]
    ((1 - fill) * head(states).sum() + fill * states.square().sum()).backward()
    optimizer.step()
    rows = 1 if fill else 12  # A head with no gradient counts no predictions.
    assert rnn_reaches(optimizer, rnn) == rnn_expected(rows)


def test_heads_that_take_turns_show_the_amplification_of_one():
    rnn, *heads = layers = nn.ModuleList([nn.RNN(3, 8), nn.Linear(8, 4), nn.Linear(8, 4)])
    optimizer, x = KFAC(layers, 1e-9, factor_interval=5, inverse_interval=5), torch.randn(4, 3, 3)
    for step in range(41):
        heads[step % 2](20 * rnn(x)[0]).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
    assert rnn_reaches(optimizer, rnn) == rnn_expected(12, 4)


def test_a_projection_is_not_the_loudest_gate():
    lstm = nn.LSTM(8, 32, proj_size=16)
    optimizer = KFAC(lstm)
    lstm(torch.randn(4, 3, 8))[0].square().sum().backward()
    optimizer.step()
    state = optimizer.state[lstm.weight_ih_l0]
    assert reach_in(state | {"gain": state["gain"].min()}) == pytest.approx(REACH * trust(12))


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
    for _ in range(30):
        before = layer.weight.detach().clone()
        layer(torch.randn(400, 16)).backward(torch.randn(400, 300) * sizes)
        optimizer.step()
        optimizer.zero_grad()
    quiet, loud, _ = (layer.weight - before).view(3, -1).norm(dim=1)
    assert quiet / loud > 0.85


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
