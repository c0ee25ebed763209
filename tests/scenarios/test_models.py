"""Whatever Adam trains, trains."""

import pytest
import torch
from torch import nn

from kfac_gru import KFAC

from .. import loops
from ..loops import assert_learns, assert_same, new_model, run, trained


def test_a_lazy_head_gets_its_block_after_its_first_batch():
    model = new_model(dtype=torch.float32)
    model.head = nn.LazyLinear(loops.WORDS)
    optimizer = KFAC(model)
    assert_learns(run(model, optimizer, range(80)))
    assert optimizer.factors()["head"].A.shape == (9, 9)


def test_data_parallel_on_one_device_takes_the_same_steps():
    model = nn.DataParallel(new_model())
    model.device_ids = []  # Where there are GPUs too.
    optimizer = KFAC(model.cpu())
    assert_same(run(model, optimizer, range(5)), trained(steps=5), 0)
    assert "gru.l0.Rh" in optimizer.factors()


def test_a_model_that_lists_its_parameters_in_its_own_way():
    class Own(loops.Model):
        def named_parameters(self):
            return super().named_parameters()

        def parameters(self):
            return (p for _, p in self.named_parameters())

    assert_same(trained(kind=Own, steps=5), trained(steps=5), 0)


def test_the_summary_starts_with_the_share_that_has_curvature():
    model = nn.Sequential(nn.Linear(9, 8), nn.LayerNorm(8), nn.Linear(8, 8).requires_grad_(False))
    run(model, optimizer := KFAC(model), [0], lambda m, _: m(torch.randn(4, 9)).std().backward())
    assert optimizer.summary().startswith("83.3% of 96 trained weights have curvature\n")


@pytest.mark.parametrize(("widths", "lines"), [([3] * 61, 2), (range(1, 62), 1)])
def test_the_summary_of_a_large_model_groups_like_blocks(widths, lines):
    model = nn.Sequential(*map(nn.Linear, widths, widths[1:]))
    table = KFAC(model).summary().splitlines()[2:-1]
    assert len(table) == lines
    assert table[0].startswith(f"0.weight (+{120 // lines - 1} more)")
