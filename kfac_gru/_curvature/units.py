"""Bring a layer's inputs to like sizes, so that no column's units decide the others' steps."""

from torch import Tensor

from .. import _constants
from .factor import Factor, diagonal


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


def scaled(stack: Tensor, scales: Tensor) -> Tensor:
    """Return the factors, dense or diagonal, of the scaled inputs."""
    return stack * (scales.unsqueeze(1) * scales.unsqueeze(2) if stack.dim() == 3 else scales**2)
