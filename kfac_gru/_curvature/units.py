"""Bring a layer's inputs to like sizes, so that no column's units decide the others' steps."""

import numpy as np

from .. import _constants
from .factor import Factor
from .host import Array, Readings


def input_scales(factor: Factor, readings: Readings) -> Array:
    """Return the multiplier ``[count, size]`` of each input.

    An input's size is ``E x² / E |x|``: how large it is when it is there. Unlike the RMS, that does
    not take a rare one-hot column for a small one. A size above 1 goes down to 1, that of the bias,
    and one far below the largest goes up.
    """
    assert factor.absolute is not None
    squares, means = readings[factor], readings[factor.absolute]
    sizes = np.divide(squares, means, out=np.zeros(means.shape), where=means > 0)
    capped = np.minimum(sizes, 1)
    largest = capped[:, : sizes.shape[1] - factor.bias].max(1, keepdims=True)
    wanted = np.maximum(capped, largest / _constants.INPUT_BAND)
    scales: Array = np.divide(wanted, sizes, out=np.ones(means.shape), where=sizes > 0)
    return np.minimum(scales, _constants.MOST_INPUT_SCALE)
