"""GRU and RNN variants that torch lacks, as found in Keras, ONNX, cuDNN and MPSGraph."""

from ._config import GRUConfig, RNNConfig
from ._layers import GRU, RNN

__all__ = ["GRU", "RNN", "GRUConfig", "RNNConfig"]
