"""The CUDA kernels for an LSTM's gate gradients, against float64 autograd."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_gru import KFAC
from kfac_gru.kernels import _lstm
from kfac_gru.kernels.cuda import launch as _launch

from ..cases import Case, assert_factors, paths
from . import host

pytestmark = pytest.mark.filterwarnings(
    "error:the CUDA kernel", "ignore:LSTM with projections", "ignore:RNN module weights"
)


def check(case, through_time=True, tolerance=1e-9):
    optimizer, _ = case.capture(capture="recompute", through_time=through_time)
    assert paths(optimizer) == {"recompute"}
    assert any(name == "lstm_g" and passed for (name, *_), passed in _launch._PROVEN.items())
    assert_factors(optimizer, case.oracle(through_time)[2], tolerance)


@pytest.mark.parametrize("kind", ["lstm", "lstm_proj", "lstm_cell"])
@pytest.mark.parametrize("product", ["in the kernel", "in torch"])
def test_the_factors_equal_the_oracle(use_kernels, monkeypatch, kind, product):
    device = use_kernels()
    if product == "in torch":
        monkeypatch.setattr(_lstm, "_MOST_READS", 0)
    for seed in range(6):
        check(Case(kind, seed, dropout=False).to(device, torch.float64))


@pytest.mark.parametrize("kind", ["lstm", "lstm_proj"])
def test_without_the_gradient_through_time(use_kernels, kind):
    device, cases = use_kernels(), [Case(kind, seed) for seed in range(12)]
    # Below the top of a stack, dy itself has been through time.
    single = [case for case in cases if case.layer.num_layers == 1 and len(case.x) > 1]
    assert single
    for case in single:
        check(case.to(device, torch.float64), through_time=False)


@pytest.mark.parametrize("backwards", [False, True])
def test_with_warps_of_32_lanes_in_either_order(monkeypatch, build_folder, backwards):
    host.install(monkeypatch, build_folder, lanes=32, backwards=backwards)
    case = Case("lstm", 0, hidden=9, batch=3, form="unsorted", dropout=False)
    case.layer = nn.LSTM(3, 9, bidirectional=True)
    case.x, case.lengths = torch.randn(4, 3, 3), torch.tensor([2, 4, 1])
    case.initial, case.given_state, case.loss_on = list(torch.randn(2, 2, 3, 9)), True, "both"
    check(case.to("cpu", torch.float32), tolerance=1e-5)


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.count += not func.is_view
        return func(*args, **(kwargs or {}))


def test_a_time_step_takes_no_operation_of_torch(monkeypatch, build_folder):
    host.install(monkeypatch, build_folder)

    def count(steps):
        optimizer = KFAC(layer := nn.LSTM(3, 4), kernels=False)
        loss = layer(torch.randn(steps, 2, 3))[0].sum()  # oneDNN's backward is one operation.
        with Operations() as operations:
            loss.backward()
        del optimizer
        return operations.count

    count(2)  # The kernels' first use includes their check.
    assert count(3) == count(30)
