"""One small model for each kind of layer that has blocks."""

import torch
from torch import nn

from kfac_gru.nn import GRU, RNN, GRUConfig, RNNConfig

from .loops import Model


class Stepped(nn.Module):
    def __init__(self, cell):
        super().__init__()
        self.cell = cell

    def forward(self, x):
        state, ys = None, []
        for row in x.unbind(1):
            state = self.cell(row, state)
            ys.append(state[0] if isinstance(state, tuple) else state)
        return torch.stack(ys, 1), state


class Convolved(nn.Module):
    def __init__(self, conv):
        super().__init__()
        self.conv = conv

    def forward(self, x):
        signal = x.mT if isinstance(self.conv, nn.Conv1d) else x.mT.unsqueeze(2)
        return self.conv(signal).flatten(2).mT.tanh(), None


class Attended(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(4, 8, batch_first=True)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)

    def forward(self, x):
        y = self.gru(x)[0]
        return y + self.attention(y, y, y)[0], None


_FIRST = {"batch_first": True}
LAYERS = {
    "gru": lambda: nn.GRU(4, 4, 2, bidirectional=True, **_FIRST),
    "lstm": lambda: nn.LSTM(4, 8, **_FIRST),
    "lstm_proj": lambda: nn.LSTM(4, 12, proj_size=8, **_FIRST),
    "rnn_tanh": lambda: nn.RNN(4, 8, **_FIRST),
    "rnn_relu": lambda: nn.RNN(4, 8, nonlinearity="relu", **_FIRST),
    "gru_cell": lambda: Stepped(nn.GRUCell(4, 8)),
    "lstm_cell": lambda: Stepped(nn.LSTMCell(4, 8)),
    "rnn_cell": lambda: Stepped(nn.RNNCell(4, 8)),
    "gru_variant": lambda: GRU(GRUConfig(4, 8, reset_after=False, flip_z=True, **_FIRST)),
    "rnn_variant": lambda: RNN(RNNConfig(4, 8, activation="leaky_relu", direction="sum", **_FIRST)),
    "conv1d": lambda: Convolved(nn.Conv1d(4, 8, 3, padding=1, groups=2)),
    "conv2d": lambda: Convolved(nn.Conv2d(4, 8, (1, 3), padding="same")),
    "attention": Attended,
}


def builder(kind):
    return lambda: Model(LAYERS[kind]())
