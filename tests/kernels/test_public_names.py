import pytest
import torch
from torch import nn

from kfac_gru import kernels
from kfac_gru.kernels import WeightType


def test_weight_names_follow_lbann():
    names = [kernels.get_matrix_type_name(kind) for kind in kernels.LEARNABLE_MATRICES]
    assert names == ["Rr", "Ri", "Rh", "Wr", "Wi", "Wh"]
    hidden = [kernels.is_matrix_height_hidden(kind) for kind in kernels.LEARNABLE_MATRICES]
    assert hidden == [True] * 3 + [False] * 3
    with pytest.raises(ValueError, match="bRh is a bias"):
        kernels.is_matrix_height_hidden(WeightType.bRh)


def test_the_public_functions_reproduce_a_stock_layers_gradients():
    layer = nn.GRU(3, 4).double()
    x, dy = torch.randn(5, 2, 3).double(), torch.randn(5, 2, 4).double()
    y, _ = layer(x)
    y.backward(dy)
    tensors = list(layer.parameters())
    x, h_prev = x.flatten(0, 1), torch.cat([torch.zeros_like(y[:1]), y[:-1]]).flatten(0, 1)
    gates = kernels.gru_gate_forward(x, h_prev, *tensors)
    g = kernels.get_g(gates, h_prev, dy.flatten(0, 1), layer.weight_hh_l0, [2] * 5)
    for kind in kernels.LEARNABLE_MATRICES:
        a = h_prev if kernels.is_matrix_height_hidden(kind) else x
        for name, value in ((kind, g[kind].T @ a), (WeightType[f"b{kind.name}"], g[kind].sum(0))):
            tensor, rows = kernels.get_gru_weight_offset(name)
            torch.testing.assert_close(value, tensors[tensor].grad.chunk(3)[rows])


def test_wrong_shapes_are_refused_before_a_kernel_sees_them():
    rows = torch.zeros(6, 4)
    with pytest.raises(ValueError, match=r"dy must be \(6, 4\)"):
        kernels.get_g([rows] * 4, rows, rows[:5], torch.zeros(12, 4), [3, 3])
    with pytest.raises(ValueError, match="holds 10 bytes, but needs 576"):
        kernels.unpack_reserve_space(torch.zeros(10, dtype=torch.uint8), torch.float32, 6, 4)
