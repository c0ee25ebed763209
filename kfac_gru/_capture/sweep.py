"""One layer's pass over a batch in one direction, cut down to a sample of its sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .._curvature.host import send
from ..kernels._cell import Weights
from ..kernels._gates import Steps, time_steps


@dataclass
class Sweep:
    """All that gate equations need. Rows are time-major, as in a ``PackedSequence``.

    Attributes:
        x, h_prev, dy: each row's input, previous state and output gradient.
        initial: the states before the first step, ``h0`` and for an LSTM ``c0``.
        final_grads: the gradients at the states after the last step. They may be overwritten.
    """

    x: Tensor
    h_prev: Tensor
    dy: Tensor
    initial: list[Tensor]
    final_grads: list[Tensor]
    weights: Weights
    batch_sizes: list[int]
    reverse: bool
    through_time: bool

    def steps(self, *, backward: bool) -> Steps:
        """Return each time step's first row and width, in the order of either pass."""
        return time_steps(self.batch_sizes, self.reverse != backward)


class Sample:
    """Whole sequences out of a batch: the gradient through time needs every step of each."""

    def __init__(self, batch_sizes: Sequence[int], chosen: NDArray[np.int64] | None, like: Tensor):
        sizes = np.asarray(batch_sizes)
        sequences = np.arange(sizes[0]) if chosen is None else chosen
        live = sequences < sizes[:, None]
        self._live = live[live.any(1)]
        self.batch_sizes: list[int] = self._live.sum(1).tolist()
        self.sequences = self.rows = None
        if chosen is not None:
            firsts = np.cumsum(sizes) - sizes
            self.sequences = send(chosen, like)
            self.rows = send((firsts[:, None] + chosen)[live], like)

    def of_rows(self, values: Tensor) -> Tensor:
        """Pick from ``[steps, batch, width]`` or from packed ``[rows, width]``."""
        if values.dim() == 3:
            return (values if self.sequences is None else values[:, self.sequences]).flatten(0, 1)
        return values if self.rows is None else values[self.rows]

    def of_states(self, values: Tensor) -> Tensor:
        """Pick from ``[batch, width]``."""
        return values if self.sequences is None else values[self.sequences]

    def previous(self, h0: Tensor, y: Tensor, reverse: bool) -> Tensor:
        """Return each row's previous state: ``h0`` wherever its sequence begins."""
        live = self._live
        initial = np.arange(live.shape[1])
        place = np.where(live, live.cumsum().reshape(live.shape) - 1 + len(initial), initial)
        shifted = np.vstack([place[1:], initial] if reverse else [initial, place[:-1]])
        return torch.cat([h0, y])[send(shifted[live], y)]
