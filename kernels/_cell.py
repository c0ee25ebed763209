"""The equations of a recurrent cell, and their sweep in torch: the twin of ``cpu/sweep.cpp``."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear

from ._activation import Activation


@dataclass(frozen=True)
class Cell:
    """What a layer computes at each time step.

    Attributes:
        activations: an RNN's one, or those of a GRU's reset, update and new gate.
        reset_after, update_first, flip_z: a GRU's form, as in :class:`kfac_gru.nn.GRUConfig`.
    """

    kind: Literal["rnn", "gru", "lstm"]
    activations: tuple[Activation, ...] = ()
    reset_after: bool = True
    update_first: bool = False
    flip_z: bool = False

    @property
    def gates(self) -> int:
        return {"rnn": 1, "gru": 3, "lstm": 4}[self.kind]

    @property
    def gate_places(self) -> tuple[int, int]:
        """The row blocks of a GRU's reset and update gate."""
        return (1, 0) if self.update_first else (0, 1)


#: The cells of torch's own layers, by the name of the function that runs them.
STOCK = {
    "gru": Cell("gru", (Activation("sigmoid"), Activation("sigmoid"), Activation("tanh"))),
    "lstm": Cell("lstm"),
    "rnn_tanh": Cell("rnn", (Activation("tanh"),)),
    "rnn_relu": Cell("rnn", (Activation("relu"),)),
}


class Weights(NamedTuple):
    """The tensors of one layer and direction, under torch's names."""

    weight_ih: Tensor | None
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None


def project(x: Tensor, weight: Tensor | None, bias: Tensor | None, gates: int) -> Tensor:
    """Return the input's term of every gate. With no weight, the input goes to each as it is."""
    if weight is not None:
        return linear(x, weight, bias)
    repeated = x.repeat(1, gates)
    return repeated if bias is None else repeated + bias


def gru_gates(
    cell: Cell, projected: Tensor, h: Tensor, weight: Tensor, bias: Tensor | None
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pre-activations of the reset, update and new gates, and the output of Rh."""
    cut = 2 * h.shape[1]
    bias_gates, bias_new = (None, None) if bias is None else bias.split(cut)
    weight_gates, weight_new = weight.split(cut)
    both = (projected[:, :cut] + linear(h, weight_gates, bias_gates)).chunk(2, 1)
    reset, update = (both[place] for place in cell.gate_places)
    r = cell.activations[0](reset)
    hfc = linear(h if cell.reset_after else r * h, weight_new, bias_new)
    return reset, update, projected[:, cut:] + (r * hfc if cell.reset_after else hfc), hfc


def _step(cell: Cell, projected: Tensor, states: list[Tensor], weights: Weights) -> list[Tensor]:
    h = states[0]
    if cell.kind == "gru":
        _, update, new, _ = gru_gates(cell, projected, h, weights.weight_hh, weights.bias_hh)
        i, n = cell.activations[1](update), cell.activations[2](new)
        return [h + i * (n - h) if cell.flip_z else n + i * (h - n)]
    total = projected + linear(h, weights.weight_hh, weights.bias_hh)
    if cell.kind == "rnn":
        return [cell.activations[0](total)]
    i, f, n, o = total.chunk(4, 1)
    c = f.sigmoid() * states[1] + i.sigmoid() * n.tanh()
    m = o.sigmoid() * c.tanh()
    return [m if weights.weight_hr is None else linear(m, weights.weight_hr), c]


def sweep(
    cell: Cell,
    x: Tensor,
    sizes: list[int],
    initial: Sequence[Tensor],
    weights: Weights,
    reverse: bool,
) -> tuple[Tensor, ...]:
    """Run one layer and direction, and return its outputs and then its final states.

    Args:
        x: ``[steps, batch, width]``, or packed rows ``[rows, width]``; the outputs follow it.
        sizes: the number of live sequences at each time step.
        initial: ``h``, and for an LSTM ``c``; each is ``[1, batch, width]``.
    """
    inputs = project(x.flatten(0, -2), weights.weight_ih, weights.bias_ih, cell.gates).split(sizes)
    states, outputs = [state[0] for state in initial], []
    for projected in inputs[::-1] if reverse else inputs:
        width = len(projected)
        live = _step(cell, projected, [state[:width] for state in states], weights)
        outputs.append(live[0])
        states = [
            new if width == len(old) else torch.cat([new, old[width:]])
            for new, old in zip(live, states, strict=True)
        ]
    y = torch.cat(outputs[::-1] if reverse else outputs)
    return y.unflatten(0, x.shape[:-1]), *(state.unsqueeze(0) for state in states)
