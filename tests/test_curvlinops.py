"""A cross-check against another K-FAC implementation, on a GRU unrolled with nn.Linear."""

import pytest
import torch
from torch import nn

from kfac_gru import KFAC

curvlinops = pytest.importorskip("curvlinops")


class Unrolled(nn.ModuleDict):
    def __init__(self, gru):
        super().__init__()
        for letter, side in (("W", "ih"), ("R", "hh")):
            weight, bias = (getattr(gru, f"{k}_{side}_l0").detach() for k in ("weight", "bias"))
            for gate, w, b in zip("rih", weight.chunk(3), bias.chunk(3), strict=True):
                self[letter + gate] = layer = nn.Linear(*w.T.shape)
                layer.weight, layer.bias = nn.Parameter(w.clone()), nn.Parameter(b.clone())

    def forward(self, x):
        h = x.new_zeros(len(x), self.Rh.in_features)
        for row in x.unbind(1):
            r, i = (self.Wr(row) + self.Rr(h)).sigmoid(), (self.Wi(row) + self.Ri(h)).sigmoid()
            h = (1 - i) * (self.Wh(row) + r * self.Rh(h)).tanh() + i * h
        return h


def test_factors_equal_curvlinops():
    batch, steps, hidden = 6, 5, 4
    gru = nn.GRU(3, hidden, batch_first=True).double()
    x, target = torch.randn(batch, steps, 3).double(), torch.randn(batch, hidden).double()
    unrolled = Unrolled(gru)
    theirs = curvlinops.KFACLinearOperator(
        unrolled,
        nn.MSELoss(),
        list(unrolled.parameters()),
        [(x, target)],
        fisher_type="empirical",
        kfac_approx="expand",
        separate_weight_and_bias=False,
    )
    state = theirs.state_dict()
    optimizer = KFAC(gru, recipe="natural")
    nn.MSELoss()(gru(x)[1][0], target).backward()
    optimizer.step()
    for name in unrolled:
        a, g = optimizer.factors()[f"l0.{name}"]
        # curvlinops divides A by the batch alone, and counts each output as a term of the loss.
        torch.testing.assert_close(a * steps, state["input_covariances"][name])
        torch.testing.assert_close(g * hidden / steps, state["gradient_covariances"][name])
