"""A wide layer's products outside the recurrence, as torch's own with bfloat16 factors.

Those are four of its six. Each is rounded once, where the stock layer rounds at each time step.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .._cell import Weights
from .layer import Layer

_LEAST_WIDTH, _LEAST_ROWS = 512, 256


def _is_fast() -> bool:
    """Tell whether torch hands such products to oneDNN, on instructions for them."""
    is_on = torch.backends.mkldnn.is_available() and torch.backends.mkldnn.enabled
    return bool(is_on and torch.cpu.get_capabilities().get("avx512_bf16"))


def pays(layer: Layer, x: Tensor, weights: Weights) -> bool:
    """Tell whether torch's products would be in bfloat16, and ours are faster that way."""
    if layer.widths[0] < _LEAST_WIDTH or x.shape[:-1].numel() < _LEAST_ROWS:
        return False
    is_cast = torch.is_autocast_enabled("cpu")
    return (
        (torch.get_autocast_dtype("cpu") if is_cast else weights.weight_hh.dtype) == torch.bfloat16
        and x.dtype == torch.float32
        and weights.weight_ih is not None
        and layer.cell.reset_after
        and layer.parts.keys() <= {"g", "h", "c"}
        and _is_fast()
    )


def input_terms(layer: Layer, reserve: Tensor, x: Tensor, weights: Sequence[Tensor]) -> None:
    """Leave each row's product with the input's weight in the reserve, with its bias."""
    with torch.autocast("cpu", enabled=False):
        product = x.flatten(0, -2).bfloat16() @ weights[0].bfloat16().T
    terms = reserve[: len(product), : product.shape[1]].copy_(product)
    if "bias_ih" in layer.shapes:
        terms += weights[2]


def gradients(
    layer: Layer, reserve: Tensor, x: Tensor, weight: Tensor, wanted: Sequence[Tensor | None]
) -> None:
    """Fill those that are ``wanted`` of the gradients of the input and of the two matrices."""
    dx, d_ih, d_hh = wanted
    n, gates = layer.widths[0], len(weight)
    g, h = reserve[:, : layer.parts["g"]].bfloat16(), reserve[:, -n:].bfloat16()
    with torch.autocast("cpu", enabled=False):
        if dx is not None:
            dx.flatten(0, -2).copy_(g[:, :gates] @ weight.bfloat16())
        if d_ih is not None:
            d_ih.copy_(g[:, :gates].T @ x.flatten(0, -2).bfloat16())
        if d_hh is not None:
            g[:, gates - n : gates] = g[
                :, -n:
            ]  # A GRU's new gate has one gradient for each matrix.
            d_hh.copy_(g[:, :gates].T @ h)
