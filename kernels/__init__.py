"""Gate arithmetic of a GRU, after LBANN's ``kfac_gru_util``.

Tensors hold one *row* per live time step of a sequence, time-major, as in a ``PackedSequence``.
CUDA tensors go through the kernels in this folder when CuPy is installed, and anything else
through their torch twins.
"""

from ._gates import get_g, gru_gate_forward
from ._reserve import unpack_reserve_space
from ._weights import (
    LEARNABLE_MATRICES,
    WeightType,
    get_gru_weight_offset,
    get_matrix_type_name,
    is_matrix_height_hidden,
)

__all__ = [
    "LEARNABLE_MATRICES",
    "WeightType",
    "get_g",
    "get_gru_weight_offset",
    "get_matrix_type_name",
    "gru_gate_forward",
    "is_matrix_height_hidden",
    "unpack_reserve_space",
]
