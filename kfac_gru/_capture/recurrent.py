"""What all recurrent captures share: from one layer's call to its sweeps and their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from .._curvature.block import Site
from .._curvature.factor import real_type
from .base import Capture, Matrix, join
from .recorder import Tensors
from .sweep import Sample, Sweep, Weights

Rows = dict[str, Tensor]


class Kind(NamedTuple):
    """A recurrent layer's matrices, and the gate equations that give their rows."""

    matrices: tuple[Matrix, ...]
    rows: Callable[[Sweep], Rows]


@dataclass
class Direction:
    """One direction of one layer, in one backward pass. ``sweep`` builds its inputs on demand."""

    site: Site
    index: int
    total: int
    sample: Sample
    sweep: Callable[[], Sweep]


class RecurrentCapture(Capture):
    """A capture whose sites are layers and directions. ``declare`` must set ``kind``."""

    kind: Kind

    def add_layer(
        self,
        module: nn.Module,
        name: str,
        free: set[Tensor],
        layer: int,
        reverse: bool,
        suffix: str,
    ) -> None:
        """Declare one layer and direction, whose parameters' names end in ``suffix``."""
        path = join(name, f"l{layer}")
        site = Site(path + "_reverse" * reverse, path)
        self.add_site(module, site, "recurrent", self.kind.matrices, free, suffix)

    def read(self, direction: Direction) -> None:
        """Add a direction's rows by recomputing its gates."""
        direction.site.add(self.kind.rows(direction.sweep()), direction.total, "recompute")

    def tap_layer(
        self,
        x: Tensor,
        initial: Sequence[Tensor],
        weights: Sequence[Weights],
        reverse: Sequence[bool],
        batch_sizes: list[int] | None,
        outputs: Sequence[Tensor],
        read: Callable[[Direction], None] | None = None,
    ) -> tuple[Tensor, ...]:
        """Tap the ``outputs`` of one layer: its rows, then its final states.

        ``x`` and the rows are ``[steps, batch, width]``, or packed if ``batch_sizes`` is given.
        States are ``[directions, batch, width]``; ``weights`` and ``reverse`` go by direction.
        """
        sites = [self.site_of(direction) for direction in weights]
        if not any(sites):
            return tuple(outputs)
        sizes = [x.shape[1]] * len(x) if batch_sizes is None else batch_sizes
        y = outputs[0]
        if read is None:  # Only cuDNN forbids the caller to overwrite the input and the output.
            x, y = x.detach().clone(), y.detach().clone()
        saved = [x, y, *initial, *(tensor for direction in weights for tensor in direction)]
        backward = partial(self._backward, sites, reverse, sizes, read or self.read)
        return self.recorder.tap([site for site in sites if site], outputs, saved, backward)

    def _backward(
        self,
        sites: Sequence[Site | None],
        reverse: Sequence[bool],
        sizes: list[int],
        read: Callable[[Direction], None],
        saved: Tensors,
        grads: Tensors,
    ) -> None:
        total = sum(sizes)
        for index, site in enumerate(sites):
            if site is not None and (weight := self.recorder.trained_weight(site)) is not None:
                chosen = self.recorder.choose(site, sizes[0], total / sizes[0])
                sample = Sample(sizes, chosen, weight)
                build = partial(self._sweep, saved, grads, sample, index, reverse[index], weight)
                read(Direction(site, index, total, sample, build))

    def _sweep(
        self,
        saved: Tensors,
        grads: Tensors,
        sample: Sample,
        index: int,
        reverse: bool,
        like: Tensor,
    ) -> Sweep:
        dtype = real_type(like.dtype)
        x, y, *initial = (tensor for tensor in saved[: len(grads) + 1] if tensor is not None)
        first = len(grads) + 1 + index * len(Weights._fields)
        weights = [t if t is None else t.to(dtype) for t in saved[first:][: len(Weights._fields)]]
        width = initial[0].shape[2]
        own = slice(index * width, (index + 1) * width)
        states = [sample.of_states(state[index]).to(dtype) for state in initial]
        h_prev = sample.previous(states[0], sample.of_rows(y[..., own]).to(dtype), reverse)
        dy, *finals = grads
        return Sweep(
            x=sample.of_rows(x).to(dtype),
            h_prev=h_prev,
            dy=torch.zeros_like(h_prev) if dy is None else sample.of_rows(dy[..., own]).to(dtype),
            initial=states,
            final_grads=[
                torch.zeros_like(state)
                if grad is None
                else sample.of_states(grad[index]).to(dtype, copy=True)
                for state, grad in zip(states, finals, strict=True)
            ],
            weights=Weights._make(weights),
            batch_sizes=sample.batch_sizes,
            reverse=reverse,
            through_time=self.recorder.recipe.through_time,
        )
