"""The layer kinds: for each, its matrices, its equations and its rows."""

import torch
from torch import nn

from .._capture.base import Capture
from . import attention, conv, dense, gru, gru_variant, lstm, rnn

# The first that accepts a module gets it, so a variant comes before its base class.
_KINDS: tuple[type[Capture], ...] = (
    gru_variant.GRUVariantCapture,
    gru.GRUCapture,
    lstm.LSTMVariantCapture,
    lstm.LSTMCapture,
    rnn.RNNVariantCapture,
    rnn.RNNCapture,
    conv.ConvCapture,
    dense.LinearCapture,
    dense.EmbeddingCapture,
    attention.AttentionCapture,
)


def capture_type(module: nn.Module) -> type[Capture] | None:
    """Return the capture for a module, if its kind has blocks."""
    if isinstance(module, torch.jit.ScriptModule):
        return None
    return next((kind for kind in _KINDS if kind.accepts(module)), None)
