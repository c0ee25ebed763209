"""The models of the built-in tasks, all of stock layers."""

from dataclasses import dataclass
from typing import Any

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


class EveryStep(nn.Module):
    """Predicts from each step's state. With `symbols`, the input is indices to embed."""

    def __init__(
        self,
        shape: Shape,
        inputs: int,
        outputs: int,
        *,
        symbols: int = 0,
        bidirectional: bool = False,
        dropout: float = 0.0,
    ) -> None:
        super().__init__()
        self.embedding = nn.Embedding(symbols, inputs) if symbols else nn.Identity()
        self.rnn = CELLS[shape.cell](
            inputs, shape.hidden, shape.layers, batch_first=True, bidirectional=bidirectional
        )
        self.dropout = nn.Dropout(dropout)
        self.head = nn.Linear((1 + bidirectional) * shape.hidden, outputs)

    def features(self, outputs: Any, state: Any) -> Any:
        return outputs

    def forward(self, x: Tensor | PackedSequence) -> Any:
        return self.head(self.dropout(self.features(*self.rnn(self.embedding(x)))))


class LastState(EveryStep):
    """Predicts from the top layer's final state in each direction."""

    def features(self, outputs: Any, state: Any) -> Tensor:
        final = state[0] if isinstance(state, tuple) else state
        return torch.cat(final[-1 - self.rnn.bidirectional :].unbind(), dim=-1)
