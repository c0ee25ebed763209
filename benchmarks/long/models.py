"""A model that several tasks share."""

from torch import Tensor, nn


class EveryStep(nn.Module):
    """A recurrent layer, with a linear head on each of its time steps."""

    def __init__(
        self, inputs: int, hidden: int, outputs: int, cell: type = nn.GRU, layers: int = 1
    ) -> None:
        super().__init__()
        self.rnn = cell(inputs, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.rnn(x)[0])
