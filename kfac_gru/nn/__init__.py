"""Recurrent layers that torch lacks, as found in Keras, ONNX, cuDNN, MPSGraph and Haste."""

from ._config import GRUConfig, LSTMConfig, RNNConfig
from ._layers import GRU, LSTM, RNN

__all__ = ["GRU", "LSTM", "RNN", "GRUConfig", "LSTMConfig", "RNNConfig"]
