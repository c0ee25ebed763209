"""The models of the built-in tasks, all of stock layers."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

CELLS = {"gru": nn.GRU, "lstm": nn.LSTM, "rnn": nn.RNN}


@dataclass(frozen=True)
class Shape:
    """The recurrent layer of a model."""

    cell: str
    hidden: int
    layers: int

    def build(self, inputs: int, bidirectional: bool = False) -> nn.Module:
        layer: nn.Module = CELLS[self.cell](
            inputs, self.hidden, self.layers, batch_first=True, bidirectional=bidirectional
        )
        return layer


class EveryStep(nn.Module):
    """Predicts from each step's state. With `symbols`, the input is indices to embed."""

    def __init__(
        self, shape: Shape, inputs: int, outputs: int, *, symbols: int = 0, dropout: float = 0.0
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, inputs) if symbols else nn.Identity()
        self.rnn = shape.build(inputs)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(shape.hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        states, _ = self.rnn(self.embedding(x))
        outputs: Tensor = self.head(self.dropout(states))
        return outputs


class LastState(nn.Module):
    """Predicts from the top layer's final state in each direction."""

    def __init__(
        self,
        shape: Shape,
        inputs: int,
        outputs: int,
        *,
        bidirectional: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.directions = 2 if bidirectional else 1
        self.rnn = shape.build(inputs, bidirectional)
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear(self.directions * shape.hidden, outputs)

    def forward(self, x: Tensor | PackedSequence) -> Tensor:
        _, state = self.rnn(x)
        final = state[0] if isinstance(state, tuple) else state
        features = torch.cat(final[-self.directions :].unbind(), dim=-1)
        outputs: Tensor = self.head(self.dropout(features))
        return outputs
