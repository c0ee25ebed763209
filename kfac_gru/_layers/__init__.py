"""The layer kinds: for each, its matrices, its equations and its rows."""

from torch import nn

from .._capture.base import Capture
from ..nn._layers import Variant
from .conv import ConvCapture
from .dense import EmbeddingCapture, LinearCapture
from .stock import CellCapture, StackCapture
from .variant import VariantCapture

_CAPTURES: dict[type[Capture], tuple[type, ...]] = {
    StackCapture: (nn.GRU, nn.LSTM, nn.RNN),
    CellCapture: (nn.GRUCell, nn.LSTMCell, nn.RNNCell),
    LinearCapture: (nn.Linear,),
    ConvCapture: (nn.Conv1d, nn.Conv2d),
    EmbeddingCapture: (nn.Embedding,),
}


def capture_type(module: nn.Module) -> type[Capture] | None:
    """Return the capture for a module, if its kind has blocks."""
    if isinstance(module, Variant) and not module.config._is_stock():
        return VariantCapture
    if isinstance(module, nn.modules.linear.NonDynamicallyQuantizableLinear):
        return None  # Attention uses these weights without calling the layer.
    return next(
        (capture for capture, kinds in _CAPTURES.items() if isinstance(module, kinds)), None
    )
