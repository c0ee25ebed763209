"""Bring a layer's inputs to like sizes, so that no column's units decide the others' steps."""

import numpy as np
from torch import Tensor

from .. import _constants
from .factor import Factor, diagonal
from .host import Array, Diagonals


def input_scales(factor: Factor) -> Tensor:
    """Return the multiplier ``[count, size]`` of each input.

    An input's size is ``E x² / E |x|``: how large it is when it is there. Unlike the RMS, that does
    not take a rare one-hot column for a small one. A size above 1 goes down to 1, that of the bias,
    and one far below the largest goes up.
    """
    assert factor.average is not None
    assert factor.absolute is not None
    assert factor.absolute.average is not None
    sizes = (diagonal(factor.average) / factor.absolute.average).nan_to_num(0, 0, 0)
    largest = sizes[:, : sizes.shape[1] - factor.bias].amax(1, keepdim=True).clamp(max=1)
    wanted = sizes.clamp(max=1).maximum(largest / _constants.INPUT_BAND)
    return (wanted / sizes).clamp(max=_constants.MOST_INPUT_SCALE).where(sizes > 0, 1)


def host_scales(factor: Factor, diagonals: Diagonals) -> Array:
    """Return :func:`input_scales` on the host."""
    assert factor.absolute is not None
    squares, means = diagonals[factor], diagonals[factor.absolute]
    sizes = np.divide(squares, means, out=np.zeros(means.shape), where=means > 0)
    capped = np.minimum(sizes, 1)
    largest = capped[:, : sizes.shape[1] - factor.bias].max(1, keepdims=True)
    wanted = np.maximum(capped, largest / _constants.INPUT_BAND)
    scales: Array = np.divide(wanted, sizes, out=np.ones(means.shape), where=sizes > 0)
    return np.minimum(scales, _constants.MOST_INPUT_SCALE)
