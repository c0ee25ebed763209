"""The equations of a recurrent cell, and their sweep in torch: the twin of ``cpu/sweep.cpp``."""

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import layer_norm, linear

from ._activation import Activation


class Cell(NamedTuple):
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
    """The tensors of one layer and direction, under torch's names.

    Attributes:
        norm_ih, norm_hh: the gains of a layer normalization after each product, before its bias.
        norm_c, bias_c: the gain and the bias of one on an LSTM's cell, before its tanh.
        mask: ``[batch, width]``, which multiplies the state on its way into the products.
    """

    weight_ih: Tensor | None
    weight_hh: Tensor
    bias_ih: Tensor | None = None
    bias_hh: Tensor | None = None
    weight_hr: Tensor | None = None
    norm_ih: Tensor | None = None
    norm_hh: Tensor | None = None
    norm_c: Tensor | None = None
    bias_c: Tensor | None = None
    mask: Tensor | None = None


Product = Callable[..., Tensor]  # Such as ``linear``.


def _term(
    a: Tensor, weight: Tensor, bias: Tensor | None, gain: Tensor | None, product: Product
) -> Tensor:
    if gain is None:
        return product(a, weight, bias)
    return layer_norm(product(a, weight), gain.shape, gain, bias)


def project(x: Tensor, weight: Tensor | None, bias: Tensor | None, gates: int) -> Tensor:
    """Return the input's term of every gate. With no weight, the input goes to each as it is."""
    if weight is not None:
        return linear(x, weight, bias)
    repeated = x.repeat(1, gates)
    return repeated if bias is None else repeated + bias


def gru_gates(
    cell: Cell,
    projected: Tensor,
    h: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    product: Product = linear,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the pre-activations of the reset, update and new gates, and the output of Rh."""
    cut = 2 * h.shape[1]
    bias_gates, bias_new = (None, None) if bias is None else bias.split(cut)
    weight_gates, weight_new = weight.split(cut)
    both = (projected[:, :cut] + product(h, weight_gates, bias_gates)).chunk(2, 1)
    reset, update = (both[place] for place in cell.gate_places)
    r = cell.activations[0](reset)
    hfc = product(h if cell.reset_after else r * h, weight_new, bias_new)
    return reset, update, projected[:, cut:] + (r * hfc if cell.reset_after else hfc), hfc


def _step(
    cell: Cell, projected: Tensor, states: list[Tensor], w: Weights, product: Product
) -> list[Tensor]:
    h = states[0]
    seen = h if w.mask is None else h * w.mask[: len(h)]
    if cell.kind == "gru":
        if w.norm_hh is None:
            _, update, new, _ = gru_gates(cell, projected, seen, w.weight_hh, w.bias_hh, product)
        else:
            inputs = projected.chunk(3, 1)
            own = _term(seen, w.weight_hh, w.bias_hh, w.norm_hh, product).chunk(3, 1)
            reset, update = (inputs[place] + own[place] for place in cell.gate_places)
            new = inputs[2] + cell.activations[0](reset) * own[2]
        i, n = cell.activations[1](update), cell.activations[2](new)
        return [h + i * (n - h) if cell.flip_z else n + i * (h - n)]
    total = projected + _term(seen, w.weight_hh, w.bias_hh, w.norm_hh, product)
    if cell.kind == "rnn":
        return [cell.activations[0](total)]
    i, f, n, o = total.chunk(4, 1)
    c = f.sigmoid() * states[1] + i.sigmoid() * n.tanh()
    m = (
        o.sigmoid()
        * (c if w.norm_c is None else layer_norm(c, c.shape[1:], w.norm_c, w.bias_c)).tanh()
    )
    return [m if w.weight_hr is None else linear(m, w.weight_hr), c]


def sweep(
    cell: Cell,
    x: Tensor,
    sizes: list[int],
    initial: Sequence[Tensor],
    weights: Weights,
    reverse: bool,
    *,
    product: Product = linear,
    through_time: bool = True,
) -> tuple[Tensor, ...]:
    """Run one layer and direction, and return its outputs and then its final states.

    Args:
        x: ``[steps, batch, width]``, or packed rows ``[rows, width]``; the outputs follow it.
        sizes: the number of live sequences at each time step.
        initial: ``h``, and for an LSTM ``c``; each is ``[1, batch, width]``.
        through_time: false lets no gradient pass from one time step to the one before.
    """
    rows, weight, bias = x.flatten(0, -2), weights.weight_ih, weights.bias_ih
    if weight is None:
        inputs = project(rows, None, bias, cell.gates).split(sizes)
    else:
        inputs = _term(rows, weight, bias, weights.norm_ih, product).split(sizes)
    states, outputs = [state[0] for state in initial], []
    for projected in inputs[::-1] if reverse else inputs:
        width = len(projected)
        before = [state[:width] if through_time else state[:width].detach() for state in states]
        live = _step(cell, projected, before, weights, product)
        outputs.append(live[0])
        states = [
            new if width == len(old) else torch.cat([new, old[width:]])
            for new, old in zip(live, states, strict=True)
        ]
    y = torch.cat(outputs[::-1] if reverse else outputs)
    return y.unflatten(0, x.shape[:-1]), *(state.unsqueeze(0) for state in states)
