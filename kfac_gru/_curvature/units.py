"""Bring a layer's inputs to like sizes, so that no column's units decide the others' steps."""

from torch import Tensor

from .factor import Factor, diagonal

_BAND = 3  # Inputs that lie within this ratio are alike, and stay as they are.
_MOST_SCALE = 100  # A still smaller input may be rounding error.


def input_scales(factor: Factor) -> Tensor:
    """Return the multiplier ``[count, size]`` of each input.

    A size above 1 goes down to 1, that of the bias. One that has always been far below the largest
    goes up. An input that has shrunk is not in small units: the model has turned it down, and
    would only turn it further down if its weights then took larger steps.
    """
    sizes = _sizes(factor)
    peak = (sizes if factor.peak is None else sizes.maximum(factor.peak.to(sizes))).clamp(max=1)
    largest = peak[:, : peak.shape[1] - factor.bias].amax(1, keepdim=True)
    scales = (largest / _BAND / peak).clamp(1, _MOST_SCALE) / sizes.clamp(min=1)
    return scales.where(sizes > 0, 1)


def note_peak(factor: Factor) -> None:
    """Raise each input's ``peak`` to its size, unless that is above 1 and may be an outlier's."""
    if factor.absolute is not None and factor.average is not None:
        sizes = (sizes := _sizes(factor)).where(sizes <= 1, 0)
        factor.peak = sizes if factor.peak is None else sizes.maximum(factor.peak.to(sizes))


def _sizes(factor: Factor) -> Tensor:
    """Return ``E x² / E |x|``: how large each input is when it is there.

    Unlike the RMS, that does not take a rare one-hot column for a small one.
    """
    assert factor.average is not None
    assert factor.absolute is not None
    assert factor.absolute.average is not None
    return (diagonal(factor.average) / factor.absolute.average).nan_to_num(0, 0, 0)


def scaled(stack: Tensor, scales: Tensor) -> Tensor:
    """Return the factors, dense or diagonal, of the scaled inputs."""
    return stack * (scales.unsqueeze(1) * scales.unsqueeze(2) if stack.dim() == 3 else scales**2)
