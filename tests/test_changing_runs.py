"""What the default guarantees when data drifts, is rare, or meets trained weights."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from kfac_gru import KFAC
from kfac_gru.nn import GRU, LSTM, GRUConfig, LSTMConfig

KINDS = [(nn.GRU, 12), (nn.LSTM, 24), (nn.RNN, 16)]


def step(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    return loss.item()


def adam(model):
    return torch.optim.Adam(model.parameters(), 0.01)


class Echo(nn.Module):
    """Is to repeat the last values of its first three columns. The fourth is of no use."""

    def __init__(self, kind, width):
        super().__init__()
        self.rnn, self.head = kind(4, width), nn.Linear(width, 3)

    def forward(self, x, noise=0.0):
        target = x[:-1, :, :3] + noise * torch.randn_like(x[1:, :, :3])
        return F.mse_loss(self.head(self.rnn(x)[0])[1:], target)


def columns(batch, last=1.0):
    x = torch.randn(6, batch, 4)
    x[..., 3] *= last
    return x


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
@pytest.mark.parametrize("events", [0, 0.001])
def test_a_quiet_column_may_wake_up_or_have_rare_events(events, kind, seed):
    torch.manual_seed(seed)
    model, quiet = Echo(*kind), 10 ** -(2 + seed / 2)
    optimizer = KFAC(model)
    for _ in range(400):
        step(optimizer, model(columns(16, torch.where(torch.rand(16) < events, 1, quiet)), 0.3))
    assert model(columns(500)) < 0.5  # It has not learnt that column yet. Zero gives 1.
    for _ in range(100):
        step(optimizer, model(columns(16), 0.3))
    assert model(columns(500)) < 0.05


@pytest.mark.parametrize(("seed", "width", "length"), [(0, 8, 40), (1, 4, 30), (2, 16, 50)])
def test_a_linear_recurrence_stays_stable(seed, width, length):
    class Linear(nn.Module):
        def __init__(self):
            super().__init__()
            self.transition = nn.Parameter(0.9 * torch.eye(width))
            self.read, self.write = nn.Linear(1, width, False), nn.Linear(width, 1)

        def forward(self, x):
            h = torch.zeros(width)
            return self.write(torch.stack([h := h @ self.transition + u for u in self.read(x)]))

    torch.manual_seed(seed)
    lags, model = torch.arange(length)[:, None] - torch.arange(length), Linear()
    response, optimizer = (0.97**lags * (0.25 * lags).cos()).tril(), KFAC(model)
    for x in torch.randn(200, length, 32, 1):
        loss = step(optimizer, F.mse_loss(model(x)[..., 0], target := response @ x[..., 0]))
    assert loss < 0.01 * target.var()


@pytest.mark.parametrize(("seed", "inputs", "outputs", "batch"), [(0, 6, 1, 4), (1, 20, 5, 32)])
@pytest.mark.parametrize(("calm", "changes"), [(1500, 1), (300, 6)])
def test_it_follows_an_answer_that_changes(calm, changes, seed, inputs, outputs, batch):
    def error(build):
        torch.manual_seed(seed)
        model, truth = nn.Linear(inputs, outputs), torch.zeros(inputs, outputs)
        optimizer = build(model)
        for steps in [calm] * changes + [150]:
            truth, losses = truth + 0.4 * torch.randn_like(truth), []
            for x in torch.randn(steps, batch, inputs):
                target = x @ truth + 0.1 * torch.randn(batch, outputs)
                losses.append(step(optimizer, F.mse_loss(model(x), target)))
        return sum(losses)

    assert error(KFAC) < 1.5 * error(adam)


@pytest.mark.parametrize(
    ("seed", "ids", "width", "sparse"), [(0, 8000, 4, False), (1, 5000, 8, True)]
)
def test_rows_that_come_once_an_epoch_are_learnt(seed, ids, width, sparse):
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Embedding(ids, width, sparse=sparse), nn.Linear(width, 1))
    truth, optimizer = torch.randn(ids, 1), KFAC(model)
    for _ in range(14):
        for some in torch.randperm(ids).split(128):
            step(optimizer, F.mse_loss(model(some), truth[some]))
    assert F.mse_loss(model(torch.arange(ids)), truth) < 0.1
    optimizer.eval()
    assert F.mse_loss(model(torch.arange(ids)), truth) < 0.2


@pytest.mark.parametrize(("seed", "kind", "size"), [(0, nn.GRU, 0.4), (1, nn.LSTM, 1.0)])
def test_pretrained_vectors_survive_fine_tuning(seed, kind, size):
    torch.manual_seed(seed)
    vectors, counts = size * torch.randn(3000, 24), 1 / torch.arange(1.0, 3001)
    chances = (2 * vectors[:, 0] / size).sigmoid()
    table = nn.Embedding.from_pretrained(vectors.clone(), freeze=False)
    optimizer = KFAC(nn.ModuleList([table, rnn := kind(24, 12), head := nn.Linear(12, 1)]))
    for words in counts.multinomial(600 * 512, True).view(600, 16, 32):
        logits = head(rnn(table(words))[0])[..., 0]
        step(optimizer, F.binary_cross_entropy_with_logits(logits, chances[words].bernoulli()))
    assert F.cosine_similarity(table.weight, vectors).mean() > 0.6


@pytest.mark.parametrize(("seed", "kind"), list(enumerate(KINDS)))
def test_a_new_optimizer_every_five_steps_gets_on(seed, kind):
    def gain(build):
        torch.manual_seed(seed)
        model, x = Echo(*kind), columns(500)
        before = model(x)
        for _ in range(20):
            optimizer = build(model)
            for _ in range(5):
                step(optimizer, model(columns(2)))
        return before - model(x)

    assert gain(KFAC) > 0.6 * gain(adam)


class Written(nn.Module):
    """A cell, with whatever is done to its recurrent weights and to their product."""

    def __init__(self, width, on_weight, on_product):
        super().__init__()
        self.read, self.write = nn.Linear(4, width), nn.Linear(width, 3)
        self.own = nn.Parameter(torch.randn(width, width) / width)
        self.on_weight, self.on_product = on_weight, on_product

    def forward(self, x):
        h, own = x.new_zeros(len(self.own)), self.on_weight(self.own)
        states = [h := self.on_product(h @ own + u).tanh() for u in self.read(x)]
        return F.mse_loss(self.write(torch.stack(states[1:])), x[:-1, :, :3])


def centred_rms_norm(x):
    return F.rms_norm(x - x.mean(-1, keepdim=True), x.shape[-1:], eps=1e-5)


@pytest.mark.parametrize("width", [6, 20])
@pytest.mark.parametrize(
    ("one", "other"),
    [
        ((torch.clone, torch.clone), (lambda w: F.dropout(w, 1e-12), torch.clone)),
        (
            (lambda w: F.dropout(w, 0.2), torch.clone),
            (lambda w: torch.dropout(w, 0.2, True), torch.clone),
        ),
        (
            (torch.clone, lambda x: F.layer_norm(x, x.shape[-1:])),
            (torch.clone, centred_rms_norm),
        ),
    ],
)
def test_models_that_compute_the_same_train_the_same(one, other, width):
    def trained(ways):
        torch.manual_seed(0)
        data, model = torch.randn(20, 6, 16, 4).double(), Written(width, *ways).double()
        optimizer = KFAC(model)
        for x in data:
            step(optimizer, model(x))
        return copy.deepcopy(model.state_dict())

    torch.testing.assert_close(trained(one), trained(other), rtol=0, atol=1e-6)


class Normalized(nn.Module):
    """Normalizes the product with its state, which starts at zero."""

    def __init__(self, inputs, width, bias=False):
        super().__init__()
        self.read, self.own = nn.Linear(inputs, width), nn.Linear(width, width, bias)
        if bias:
            nn.init.zeros_(self.own.bias)

    def forward(self, x):
        h = x.new_zeros(x.shape[1], self.own.in_features)
        states = [h := (F.layer_norm(self.own(h), h.shape[1:]) + u).tanh() for u in self.read(x)]
        return torch.stack(states), h


@pytest.mark.parametrize("width", [12, 32])
@pytest.mark.parametrize(
    "kind",
    [
        Normalized,
        partial(Normalized, bias=True),
        lambda *sizes: GRU(GRUConfig(*sizes, layer_norm=True)),
        lambda *sizes: LSTM(LSTMConfig(*sizes, layer_norm=True)),
    ],
)
def test_a_layer_norm_on_a_first_state_of_zeros_does_not_slow_it(kind, width):
    def last_loss(build):
        torch.manual_seed(0)
        optimizer = build(model := Echo(kind, width))
        batches = (columns(32).sign() for _ in range(120))  # A norm would hide their sizes.
        return sum([step(optimizer, model(x)) for x in batches][-10:])

    assert last_loss(KFAC) < last_loss(adam) / 3
