"""What every kind of layer must do in training.

Its factors are checked in test_factors and test_dense_layers, and two ranks in distributed/.
"""

import copy

import pytest
import torch

from kfac_gru import KFAC

from . import loops
from .kinds import LAYERS, builder

pytestmark = pytest.mark.parametrize("kind", LAYERS)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("autocast", [False, True])
def test_it_learns_with_a_block_for_every_parameter(kind, autocast, device, monkeypatch):
    # On a CPU with no instructions for bfloat16, torch's own LSTM fails on oneDNN.
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", not (autocast and kind == "lstm"))

    def backward(model, words):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            loops.loss_of(model(words), words).backward()

    model = loops.new_model(builder(kind), torch.float32).to(device)
    optimizer = KFAC(model, sample_rows=32)
    loops.assert_learns(loops.run(model, optimizer, range(100), backward))
    lines = [line for line in optimizer.summary().splitlines() if line.startswith("gru.")]
    lines = [line for line in lines if "is not on the kernels" not in line]
    assert len(lines) == len(list(model.gru.parameters()))
    assert not any("Adam" in line or "no rows" in line for line in lines)


def test_it_resumes(kind):
    model = loops.new_model(builder(kind))
    optimizer = KFAC(model)
    twin = copy.deepcopy(loops.run(model, optimizer, range(12)))
    resumed = KFAC(twin)
    resumed.load_state_dict(optimizer.state_dict())
    steps = range(12, 20)
    loops.assert_same(loops.run(twin, resumed, steps), loops.run(model, optimizer, steps), 0)
