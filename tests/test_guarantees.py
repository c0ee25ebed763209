"""What the default rule guarantees, against SciPy's solvers and Adam."""

import copy
import random

import numpy as np
import pytest
import scipy.optimize
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC

from . import loops

SEEDS = range(1)  # Each takes thousands of steps.


def fit(model, loss, x, y, batch, steps, build=KFAC, after_step=lambda: None):
    """Pass over the rows in order, with a rate that falls to zero."""
    optimizer = build(model)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for rows in (torch.arange(steps * batch) % len(x)).view(steps, batch):
        optimizer.zero_grad()
        loss(model(x[rows]), y[rows]).backward()
        optimizer.step()
        schedule.step()
        after_step()
    return model.requires_grad_(False)


def solved(loss, x, y, bounds=None):
    """The linear model with the least loss on all rows."""

    def value(flat):
        flat = torch.from_numpy(flat).requires_grad_()
        own = loss((x.double() @ flat[:-1] + flat[-1]).unsqueeze(1), y.double())
        return own.item(), torch.autograd.grad(own, flat)[0].numpy()

    size = x.shape[1] + 1
    options = {"jac": True, "method": "L-BFGS-B", "tol": 1e-14}
    flat = scipy.optimize.minimize(
        value, np.zeros(size), bounds=bounds and [bounds] * size, **options
    ).x
    flat = torch.from_numpy(flat).float()
    return lambda rows: (rows @ flat[:-1] + flat[-1]).unsqueeze(1)


LOGISTIC = F.binary_cross_entropy_with_logits
# From a row's score: its target; then the loss, the mean that a model predicts, and the batch.
PROBLEMS = {
    "one positive in 30 batches": (
        lambda z: (z - 5.6).sigmoid().bernoulli(),
        LOGISTIC,
        torch.sigmoid,
        8,
    ),
    "batch 1": (lambda z: (z - 3).sigmoid().bernoulli(), LOGISTIC, torch.sigmoid, 1),
    "skewed": (lambda z: (z + 1.5 * torch.randn_like(z)).exp(), F.mse_loss, torch.clone, 8),
    "rare large targets": (
        lambda z: 100 * (z - 5.3).sigmoid().bernoulli(),
        F.mse_loss,
        torch.clone,
        16,
    ),
    "heavy tail": (lambda z: z + torch.rand_like(z) ** -0.4, F.mse_loss, torch.clone, 4),
    "counts": (lambda z: torch.poisson((z - 3).exp()), F.poisson_nll_loss, torch.exp, 4),
}


@pytest.mark.parametrize(("seed", "name"), list(enumerate(PROBLEMS)))
def test_it_settles_where_the_mean_gradient_is_zero(name, seed):
    torch.manual_seed(seed)
    target, loss, mean, batch = PROBLEMS[name]
    x = torch.randn(1500 * batch, 3)
    y = target(x @ torch.randn(3, 1) * 0.3)
    ours, best = fit(nn.Linear(3, 1), loss, x, y, batch, 3000), solved(loss, x, y)
    assert float(mean(ours(x)).mean()) == pytest.approx(float(mean(best(x)).mean()), rel=0.2)
    # Its loss is nearer to the least one than that of the best weights, a third too large.
    least, off = loss(best(x), y), loss(1.3 * best(x), y)
    assert loss(ours(x), y) - least < max((off - least) / 2, 0.002 * abs(least))


@pytest.mark.parametrize(("when", "kernels"), [(0, True), (1, False), (40, True)])
def test_it_survives_one_huge_gradient(when, kernels):
    model = loops.new_model(dtype=torch.float32)
    optimizer = KFAC(model, kernels=kernels)
    for step in range(120):
        words = loops.batch(step)
        (loops.loss_of(model(words), words) * (1e12 if step == when else 1)).backward()
        optimizer.step()
        optimizer.zero_grad()
    assert loops.score(model) < 0.3


class Echo(nn.Module):
    """Is to repeat its last input. It sees each column in the given units."""

    def __init__(self, units):
        super().__init__()
        self.rnn, self.head, self.units = nn.GRU(4, 12, batch_first=True), nn.Linear(12, 4), units

    def forward(self, x):
        return self.head(self.rnn(x * self.units)[0])[:, 1:]


def echo_error(seed, units=1, build=KFAC, spoil=lambda x: x):
    torch.manual_seed(seed)
    x = torch.randn(3200, 6, 4)
    y = x[:, :-1] + 0.3 * torch.randn(3200, 5, 4)
    model = fit(Echo(units), F.mse_loss, spoil(x), y, 16, 500, build)
    return float(F.mse_loss(model(x), y))


@pytest.mark.parametrize("seed", SEEDS)
def test_it_survives_inputs_of_minus_9999(seed):
    def spoil(x):
        return x.masked_fill(torch.rand_like(x) < 1e-4, -9999)

    assert echo_error(seed, spoil=spoil) < 1.1 * echo_error(seed)


@pytest.mark.parametrize("kernels", [True, False])
def test_a_whole_batch_of_minus_9999_in_the_factors_wipes_nothing(kernels):
    torch.manual_seed(0)
    model, truth = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1)), torch.randn(8, 1)
    optimizer, losses = KFAC(model, factor_interval=100, inverse_interval=100, kernels=kernels), []
    for step in range(400):
        x = torch.randn(128, 8)
        y = (x @ truth / 2).tanh() + 0.1 * torch.randn(128, 1)
        losses.append(F.mse_loss(model(x.fill_(-9999) if step == 300 else x), y))
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    assert optimizer.state[model[0].weight]["scales"].min() < 1e-3
    assert max(losses[301:]) < y.var() / 4  # A wiped layer leaves all of the variance.


def test_the_scale_of_a_column_costs_little():
    seed = 0
    adam = echo_error(seed, build=lambda model: torch.optim.Adam(model.parameters(), 0.01))
    for scale in (0.01, 100):
        units = torch.ones(4).index_fill(0, torch.tensor(seed), scale)
        assert echo_error(seed, units) < 1.1 * adam


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("scale", [0.01, 100])
def test_least_squares_with_one_column_in_other_units(scale, seed):
    torch.manual_seed(seed)
    x = torch.randn(4000, 5) @ (torch.eye(5) + 0.3 * torch.randn(5, 5))
    y = x @ torch.randn(5, 1) / 2 + 1 + 0.3 * torch.randn(4000, 1)
    x[:, seed] *= scale
    ours, best = fit(nn.Linear(5, 1), F.mse_loss, x, y, 32, 1000), solved(F.mse_loss, x, y)
    assert F.mse_loss(ours(x), y) < 1.02 * F.mse_loss(best(x), y)


def test_targets_far_from_zero_are_reached_sooner_than_by_adam():
    def error(build):
        torch.manual_seed(0)
        x = torch.randn(3200, 6, 4)
        model = fit(Echo(1), F.mse_loss, x, 40 + x[:, 1:], 32, 200, build)
        return F.mse_loss(model(x), 40 + x[:, 1:])

    assert error(KFAC) < error(lambda model: torch.optim.Adam(model.parameters(), 0.01))


@pytest.mark.parametrize("scale", [1e-8, 1e8])
def test_the_scale_of_the_loss_changes_nothing(scale):
    scaled = loops.trained(lambda m, words: (scale * loops.loss_of(m(words), words)).backward())
    loops.assert_same(scaled, loops.trained())


@pytest.mark.parametrize(("seed", "batch"), [(0, 32), (1, 1000)])
@pytest.mark.parametrize("bounds", [(-0.3, 0.3), (0, None), (0.1, None)])
def test_clamped_weights_reach_the_constrained_optimum(bounds, batch, seed):
    torch.manual_seed(seed)
    x = torch.randn(1000, 8) @ (torch.eye(8) + 0.5 * torch.randn(8, 8)) / 2
    y, model = x @ torch.randn(8, 1) + 0.3 * torch.randn(1000, 1), nn.Linear(8, 1)

    def clamp():
        for parameter in model.parameters():
            parameter.data.clamp_(*bounds)

    ours, best = (
        fit(model, F.mse_loss, x, y, batch, 800, after_step=clamp),
        solved(F.mse_loss, x, y, bounds),
    )
    assert F.mse_loss(ours(x), y) < 1.01 * F.mse_loss(best(x), y)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("how", ["weights", "gradients"])
def test_masked_weights_reach_the_optimum_of_the_others(how, seed):
    torch.manual_seed(seed)
    x = torch.randn(1000, 8) @ (torch.eye(8) + 0.5 * torch.randn(8, 8)) / 2
    y, model, keep = x @ torch.randn(8, 1), nn.Linear(8, 1), torch.arange(8) % 3 > 0
    model.weight.data *= keep
    if how == "gradients":
        model.weight.register_hook(lambda grad: grad * keep)
    after_step = (lambda: model.weight.data.mul_(keep)) if how == "weights" else lambda: None
    fit(model, F.mse_loss, x, y, 32, 800, after_step=after_step)
    assert not model.weight[:, ~keep].any()
    assert F.mse_loss(model(x), y) < 1.01 * F.mse_loss(
        solved(F.mse_loss, x[:, keep], y)(x[:, keep]), y
    )


class Shuffled(nn.Module):
    """Has two heads, and two layers that share a weight."""

    def __init__(self, layers, order):
        super().__init__()
        for name in order:
            setattr(self, name, layers[name])

    def forward(self, words):
        states = self.again(self.mix(self.rnn(self.first(self.embed(words)))[0]).tanh())
        return self.head(states) + self.other(states)


@pytest.mark.parametrize("seed", range(4))
def test_the_order_of_attributes_changes_nothing(seed):
    layers = nn.ModuleDict({name: nn.Linear(6, 6) for name in ("first", "mix", "again")})
    layers.update({name: nn.Linear(6, loops.WORDS) for name in ("head", "other")})
    layers.update({"embed": nn.Embedding(loops.WORDS, 6), "rnn": nn.GRU(6, 6, batch_first=True)})
    layers["again"].weight = layers["mix"].weight
    order, weights = random.Random(seed).sample(list(layers), len(layers)), []
    for names in (order, order[::-1]):
        model = Shuffled(copy.deepcopy(layers).double(), names)
        weights.append(dict(loops.run(model, KFAC(model), range(15)).state_dict()))
    torch.testing.assert_close(*weights, rtol=0, atol=1e-9)


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("rate", [1e-3, 1e-2, 1e-1])
def test_a_parameter_with_no_block_follows_adam(rate, kernels):
    model = loops.new_model()
    twin = copy.deepcopy(model)
    loops.run(model, KFAC(model, rate, exclude=model, kernels=kernels), range(10))
    loops.run(twin, torch.optim.Adam(twin.parameters(), rate, (0.84, 0.999), 1e-12), range(10))
    loops.assert_same(model, twin, 0.01 * rate)


@pytest.mark.filterwarnings("ignore:most weights")
@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("rate", [0.003, 0.03])
def test_a_table_with_no_block_is_learnt_as_well_as_by_stock_adam(rate, seed):
    def excess(build):
        torch.manual_seed(seed)
        # As a matrix, it would get a block from its gradient.
        truth, flat = (2 * torch.randn(30, 30)).softmax(1), nn.Parameter(torch.zeros(900))
        optimizer = build([flat], rate)
        for rows in torch.randint(30, (600, 16)):
            optimizer.zero_grad()
            F.cross_entropy(flat.view(30, 30)[rows], truth[rows].multinomial(1)[:, 0]).backward()
            optimizer.step()
        return F.kl_div(flat.view(30, 30).log_softmax(1), truth, reduction="batchmean")

    assert excess(KFAC) < 1.02 * excess(torch.optim.Adam)


@pytest.mark.parametrize(("seed", "kernels"), [(0, True), (1, True), (2, True), (3, False)])
def test_with_no_noise_and_no_schedule_it_stays_at_the_answer(seed, kernels):
    torch.manual_seed(seed)
    teacher, model = nn.Linear(8, 4).double(), nn.Linear(8, 4).double()
    optimizer, losses = KFAC(model, kernels=kernels), []
    for x in torch.randn(1000, 64, 8).double():
        optimizer.zero_grad()
        (loss := F.mse_loss(model(x), teacher(x).detach())).backward()
        optimizer.step()
        losses.append(loss.item())
    assert max(losses[700:]) < 1e-12  # From about 1, and in float64 far above rounding.
