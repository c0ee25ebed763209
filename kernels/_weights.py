"""Names of a GRU's weights, and their places in torch's parameters."""

from enum import IntEnum


class WeightType(IntEnum):
    """``W`` acts on the input and ``R`` on the state; the gates are reset, update and new."""

    Wr = 0
    Wi = 1
    Wh = 2
    Rr = 3
    Ri = 4
    Rh = 5
    bWr = 6
    bWi = 7
    bWh = 8
    bRr = 9
    bRi = 10
    bRh = 11


LEARNABLE_MATRICES = (
    WeightType.Rr,
    WeightType.Ri,
    WeightType.Rh,
    WeightType.Wr,
    WeightType.Wi,
    WeightType.Wh,
)


def get_matrix_type_name(matrix_type: WeightType) -> str:
    """Return the short name of a weight, such as ``"Rh"``."""
    return WeightType(matrix_type).name


def is_matrix_height_hidden(matrix_type: WeightType) -> bool:
    """Tell whether a matrix multiplies the hidden state (``R*``) or the input (``W*``)."""
    if matrix_type not in LEARNABLE_MATRICES:
        raise ValueError(f"{get_matrix_type_name(matrix_type)} is a bias, not a matrix")
    return matrix_type >= WeightType.Rr


def get_gru_weight_offset(matrix_type: WeightType) -> tuple[int, int]:
    """Return the tensor (0 to 3 for W, R, bW, bR) and its row block (0 to 2 for r, i, h)."""
    return divmod(WeightType(matrix_type).value, 3)
