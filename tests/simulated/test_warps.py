"""The CUDA step with warps of 32 lanes, each lane a fiber that runs until its next rendezvous."""

import copy
from contextlib import nullcontext

import pytest
import torch
from torch import nn

from kfac_gru import KFAC, _constants
from kfac_gru._update import trial
from kfac_gru.kernels._step import Layout, NativeStep
from kfac_gru.kernels.cuda import launch

from ..kernels import host
from ..loops import assert_same


class Small(nn.Module):
    """Rows of under and over 32 values, idle rows, a found block and a parameter with none."""

    def __init__(self):
        super().__init__()
        self.embed, self.gru, self.norm = nn.Embedding(6, 35), nn.GRU(35, 2), nn.LayerNorm(35)
        self.own = nn.Parameter(torch.randn(2, 3))

    def forward(self, words):
        return self.gru(self.norm(self.embed(words)) * torch.linspace(0.01, 2, 35))[0] @ self.own


@pytest.mark.parametrize("backwards", [False, True])
def test_the_step_equals_its_twin_in_either_order_of_lanes(
    backwards, monkeypatch, tmp_path_factory
):
    host.install(monkeypatch, tmp_path_factory.getbasetemp(), lanes=32, backwards=backwards)
    monkeypatch.setattr(trial, "is_passed", lambda like: True)
    twin = copy.deepcopy(model := Small().double())
    for own, kernels in ((model, True), (twin, False)):
        optimizer = KFAC(own, kernels=kernels, weight_decay=0.1)
        for step in range(3):
            own(torch.arange(6).view(3, 2) % 3 + step).cos().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            own.gru.weight_ih_l0.data.clamp_(-0.5, 0.5)
        assert (optimizer._engine.workspace["stepper"].native is not None) == kernels
    assert_same(model, twin, 1e-9)


@pytest.mark.parametrize(
    ("layout", "least", "most"),
    [
        ({"gates": 1, "rows": 197, "length": 50_257}, 190, 200),
        ({"gates": 1, "rows": 50_257, "columns": 768}, 3000, 132 * 24),
        ({"gates": 12, "rows": 512, "columns": 512}, 132 * 24, 12 * 512),
    ],
)
def test_how_many_warps_an_h100_gets(layout, least, most, monkeypatch):
    threads, like = [], torch.zeros(1)
    monkeypatch.setattr(launch, "serves", lambda _: True)
    monkeypatch.setattr(launch, "multiprocessors", lambda _: 132)
    monkeypatch.setattr(launch, "kernel", lambda *_: nullcontext(lambda n, *_: threads.append(n)))
    NativeStep([Layout([like], layout)], vars(_constants), like).run(1.0, lambda: None)
    assert least <= threads[-1] / 32 <= most


def test_lanes_that_part_are_noticed(tmp_path):
    source = """extern "C" void step(long, long, long, long, long, long) {
      if (threadIdx.x) __syncwarp();
    }"""
    with pytest.raises(AssertionError, match="lanes stopped at different places"):
        host.run_in_warps(source, tmp_path, 1, 32, [0] * 6, False)
