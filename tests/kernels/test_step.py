"""The native step, on the CPU and as CUDA source, against its torch twin."""

import copy

import pytest
import torch
from torch import nn

from kfac_gru import KFAC
from kfac_gru._update import trial
from kfac_gru.kernels.cuda import launch

from ..loops import assert_same


class Everything(nn.Module):
    """Each form of a side, rows with no gradient, grouped gates and parameters with no block."""

    def __init__(self):
        super().__init__()
        self.embed, self.conv = nn.Embedding(30, 6, padding_idx=0), nn.Conv1d(6, 6, 1, groups=3)
        self.gru, self.norm = nn.GRU(6, 6, 2, bias=False), nn.LayerNorm(6)
        self.up, self.wide = nn.Linear(6, 170), nn.Linear(170, 700)
        self.down, self.mix = nn.Linear(700, 3), nn.Parameter(torch.randn(3, 3))
        self.register_buffer("units", torch.tensor([30, 1, 0.01, 1, 1, 1]))
        self.thin = nn.GRU(170, 170)
        self.unused = nn.Linear(2, 2)
        self.sparse, self.bag = (
            nn.Embedding(30, 6, sparse=True),
            nn.EmbeddingBag(30, 6, sparse=True),
        )

    def forward(self, words):
        x = (self.embed(words) + self.sparse(words) + self.bag(words)[:, None]) * self.units
        y = self.norm(self.gru(self.conv(x.mT).mT)[0])
        return self.down(self.wide(self.thin(self.up(y).relu())[0]).tanh()) @ self.mix


def train(device, dtype, steps=14, **settings):
    torch.manual_seed(0)
    model = Everything().to(device, dtype)
    keep = (torch.rand(18, 6) < 0.5).to(device)
    model.gru.weight_hh_l0.data *= keep
    model.up.bias.data.zero_()
    rest = [p for p in model.parameters() if p is not model.down.bias]
    groups = [
        {"params": rest},
        {"params": [model.down.bias], "lr": torch.tensor(2.0**-7).to(device)},
    ]
    optimizer = KFAC(model, params=groups, weight_decay=0.1, max_dense=600, **settings)
    for step, scale in enumerate([99, 1, 1, 99, 1, 0, 1e-3, *[1] * 3, -9, 9, -9, 9][:steps]):
        words = torch.randint(30, (3, 4), generator=torch.Generator().manual_seed(step))
        (scale * (model(words.to(device)) - 1).square().mean()).backward()
        model.gru.weight_hh_l0.grad *= keep
        model.gru.weight_ih_l1.grad = None if step == 3 else model.gru.weight_ih_l1.grad
        optimizer.step()
        optimizer.zero_grad()
        model.wide.weight.data.clamp_(-0.05, 0.05)
        for parameter in model.parameters() if step == 4 else ():
            parameter.data[::2] *= 0.9
    return model, optimizer


def assert_runs_equal(ours, twin, tolerance):
    assert "rank 8" in ours[1].summary()
    assert ours[1]._engine.workspace["stepper"].native is not None
    assert twin[1]._engine.workspace["stepper"].native is None
    assert_same(ours[0], twin[0], tolerance)
    states = (optimizer.state_dict()["state"] for _, optimizer in (ours, twin))
    torch.testing.assert_close(*states, rtol=1e3 * tolerance, atol=1e3 * tolerance)


@pytest.mark.native
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"gradient_power": 0.25, "shrinkage": 9},
        {"precondition_bias": False, "gradient_power": 0},
    ],
)
def test_the_cpu_step_equals_its_twin(settings):
    ours, twin = (train("cpu", torch.float64, kernels=on, **settings) for on in (True, False))
    assert_runs_equal(ours, twin, 1e-9)


@pytest.mark.native
def test_the_first_steps_equal_the_twins_on_each_instruction_set(instruction_set):
    ours, twin = (train("cpu", torch.float64, steps=3, kernels=on) for on in (True, False))
    assert_runs_equal(ours, twin, 1e-9)


@pytest.mark.native
@pytest.mark.parametrize("thin", [False, True])
def test_the_cpu_step_in_float32_does_not_depend_on_the_threads(instruction_set, thin):
    layer, rarely = nn.Linear(400, 600), {"factor_interval": 9, "inverse_interval": 9}

    def stepped(threads, kernels=True, steps=3):
        own = copy.deepcopy(layer)
        optimizer = KFAC(own, kernels=kernels, input_power=thin / 2, gradient_power=0, **rarely)
        for step in range(steps):
            own(torch.arange(800.0).view(2, 400).sin()).sum().backward()
            own.weight.grad = torch.arange(240_000.0).view(600, 400).add(step).cos()
            torch.set_num_threads(threads if step else 1)  # The roots' rounding may differ.
            try:
                optimizer.step()
            finally:
                torch.set_num_threads(1)
        return own

    assert_same(stepped(3), stepped(1), 0)
    # A step that is lost in rounding makes its entry a held one, so later steps may differ.
    assert_same(stepped(1, steps=1), stepped(1, kernels=False, steps=1), 1e-6)


@pytest.fixture
def cuda_source(use_kernels):
    return use_kernels()


@pytest.mark.filterwarnings("error")
def test_the_cuda_step_equals_its_twin(cuda_source):
    ours, twin = (train(cuda_source, torch.float64, kernels=on) for on in (True, False))
    assert_runs_equal(ours, twin, 1e-9)


@pytest.mark.filterwarnings("error")
def test_more_parameters_than_one_launch_can_describe(cuda_source):
    layers = nn.Sequential(*(nn.Linear(2, 2) for _ in range(35))).to(cuda_source, torch.float64)
    twin = copy.deepcopy(layers)
    for model, kernels in ((layers, True), (twin, False)):
        optimizer = KFAC(model, kernels=kernels)
        sum(layer(layer.weight.detach()).square().sum() for layer in model).backward()
        optimizer.step()
    assert_same(layers, twin)


def test_a_cuda_step_that_disagrees_gives_way_to_the_twin(cuda_source, monkeypatch):
    honest = trial._trial
    monkeypatch.setattr(launch, "_PROVEN", {})
    monkeypatch.setattr(trial, "_trial", lambda like, native: honest(like, native) + native)
    with pytest.warns(match="'step' failed its check") as caught:
        model, optimizer = train(cuda_source, torch.float64, steps=3)
    assert len(caught) == 1
    assert optimizer._engine.workspace["stepper"].native is None
    assert_same(model, train(cuda_source, torch.float64, steps=3, kernels=False)[0])


@pytest.mark.parametrize("kernels", [True, False])
@pytest.mark.parametrize("shape", [(1000,), (4, 5, 50)])
@pytest.mark.filterwarnings("ignore:most weights have no block")
def test_a_sparse_gradient_outside_a_table_moves_the_entries_that_it_names(shape, kernels):
    values, named = nn.Parameter(torch.ones(shape)), torch.tensor([500, 900])
    values.grad = torch.zeros(1000).index_fill(0, named, 1).view(shape).to_sparse()
    KFAC([values], kernels=kernels).step()
    assert (values.flatten() != 1).nonzero().flatten().equal(named)
