"""Take torch's call of a stack of recurrent layers apart, into layers and directions."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from . import _cell
from ._cell import Cell, Weights
from .cpu import sweep as native
from .cpu.loop import Loop


class Pass(NamedTuple):
    """One direction of one layer to be run; :func:`._cell.sweep` describes the first fields."""

    cell: Cell
    x: Tensor
    sizes: list[int]
    initial: Sequence[Tensor]
    weights: Weights
    reverse: bool
    fused: bool = False
    observers: tuple[native.Observer, ...] = ()
    loop: Loop | None = None


def run_direction(call: Pass) -> tuple[Tensor, ...]:
    """Return the outputs and the final states. A torch function mode can stand in for this."""
    if has_torch_function((call.x,)):
        return handle_torch_function(run_direction, (call.x,), call)
    return native.sweep(*call[:6], *call[7:]) if call.fused else _cell.sweep(*call[:6])


#: From a layer's input, initial states and flat weights to its outputs and final states.
LayerRunner = Callable[[Tensor, list[Tensor], Sequence[Tensor]], Sequence[Tensor]]


class Stack(NamedTuple):
    """The arguments of ``torch.gru``, ``torch.lstm``, ``torch.rnn_tanh`` or ``torch.rnn_relu``."""

    x: Tensor
    batch_sizes: Tensor | None
    hx: Tensor | Sequence[Tensor]
    flat: Sequence[Tensor]
    biased: bool
    layers: int
    dropout: float
    train: bool
    bidirectional: bool
    batch_first: bool = False

    @classmethod
    def parse(cls, x: Tensor, *args: Any) -> "Stack":
        packed = isinstance(args[2], list | tuple)  # The weights come one place later.
        return cls(x, *args) if packed else cls(x, None, *args)

    @property
    def states(self) -> Sequence[Tensor]:
        return [self.hx] if isinstance(self.hx, Tensor) else self.hx

    def sizes(self) -> list[int]:
        """Return the number of live sequences at each time step."""
        if self.batch_sizes is not None:
            return self.batch_sizes.tolist()
        return [self.x.shape[not self.batch_first]] * self.x.shape[self.batch_first]

    def by_direction(self, tensors: Sequence[Tensor]) -> list[Weights]:
        """Name one layer's flat weights."""
        each = len(tensors) // (1 + self.bidirectional)
        parts = [tensors[start : start + each] for start in range(0, len(tensors), each)]
        gap = [] if self.biased else [None, None]
        return [Weights(w, r, *gap, *rest) for w, r, *rest in parts]

    def run(self, run_layer: LayerRunner) -> tuple[Tensor, ...]:
        """Return what torch's function does, with ``run_layer`` on time-major rows."""
        directions, each = 1 + self.bidirectional, len(self.flat) // self.layers
        x = self.x.transpose(0, 1) if self.batch_first else self.x
        finals = []
        for layer in range(self.layers):
            if layer and self.train and self.dropout:
                x = torch.dropout(x, self.dropout, True)
            own = slice(layer * directions, (layer + 1) * directions)
            initial = [state[own] if self.layers > 1 else state for state in self.states]
            x, *final = run_layer(x, initial, self.flat[layer * each : (layer + 1) * each])
            finals.append(final)
        states = finals[0] if self.layers == 1 else map(torch.cat, zip(*finals, strict=True))
        return x.transpose(0, 1) if self.batch_first else x, *states

    def run_fused(self, cell: Cell) -> tuple[Tensor, ...]:
        """Return what torch's function does, from the native kernels."""
        sizes = self.sizes()

        def run_layer(x: Tensor, initial: list[Tensor], flat: Sequence[Tensor]) -> Sequence[Tensor]:
            weights = self.by_direction(flat)
            if not self.bidirectional:
                return run_direction(Pass(cell, x, sizes, initial, weights[0], False, True))
            x = x.contiguous()
            both = [
                run_direction(Pass(cell, x, sizes, states, own, reverse, True))
                for reverse, own, *states in zip(
                    (False, True), weights, *(state.split(1) for state in initial), strict=True
                )
            ]
            y, *finals = zip(*both, strict=True)
            return torch.cat(y, -1), *map(torch.cat, finals)

        return self.run(run_layer)
