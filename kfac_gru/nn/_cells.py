"""The forward equations of the variants."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear
from torch.overrides import handle_torch_function, has_torch_function

from ._config import GRUConfig, RNNConfig


def project(x: Tensor, weight: Tensor | None, bias: Tensor | None, gates: int) -> Tensor:
    """Return the input's term of every gate. With no weight, the input goes to each as it is."""
    if weight is not None:
        return linear(x, weight, bias)
    repeated = x.repeat(1, gates)
    return repeated if bias is None else repeated + bias


def gru_gates(
    config: GRUConfig, projected: Tensor, h: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pre-activations of the reset, update and new gates, and the output of Rh."""
    cut = 2 * h.shape[1]
    bias_gates, bias_new = (None, None) if bias is None else bias.split(cut)
    weight_gates, weight_new = weight.split(cut)
    both = (projected[:, :cut] + linear(h, weight_gates, bias_gates)).chunk(2, 1)
    reset, update = (both[place] for place in config._gate_places())
    r = config._activations()[0](reset)
    hfc = linear(h if config.reset_after else r * h, weight_new, bias_new)
    return reset, update, projected[:, cut:] + (r * hfc if config.reset_after else hfc), hfc


def _next_state(
    config: GRUConfig | RNNConfig, projected: Tensor, h: Tensor, weight: Tensor, bias: Tensor | None
) -> Tensor:
    activations = config._activations()
    if isinstance(config, RNNConfig):
        return activations[0](projected + linear(h, weight, bias))
    _, update, new, _ = gru_gates(config, projected, h, weight, bias)
    i, n = activations[1](update), activations[2](new)
    return h + i * (n - h) if config.flip_z else n + i * (h - n)


def run_direction(
    config: GRUConfig | RNNConfig,
    x: Tensor,
    sizes: list[int],
    h0: Tensor,
    weights: list[Any],
    reverse: bool,
) -> tuple[Tensor, Tensor]:
    """Run packed rows through one layer and direction; states are ``[1, batch, hidden]``."""
    if has_torch_function((x,)):  # Lets K-FAC observe the call, as it does torch's own.
        arguments = (config, x, sizes, h0, weights, reverse)
        return handle_torch_function(run_direction, (x,), *arguments)
    weight_ih, weight_hh, bias_ih, bias_hh = weights
    inputs = project(x, weight_ih, bias_ih, config._GATES).split(sizes)
    h, outputs = h0[0], []
    for projected in inputs[::-1] if reverse else inputs:
        width = len(projected)
        outputs.append(_next_state(config, projected, h[:width], weight_hh, bias_hh))
        h = outputs[-1] if width == len(h) else torch.cat([outputs[-1], h[width:]])
    return torch.cat(outputs[::-1] if reverse else outputs), h.unsqueeze(0)
