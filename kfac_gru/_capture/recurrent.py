"""What all recurrent captures share: from one layer's call to its sweeps and their rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._curvature.site import CutRows, Site
from ..kernels._cell import Weights
from ..kernels._layer_stack import Pass, run_direction
from ..kernels._memory import real_type
from ..kernels.cpu.layer import describe
from .base import Capture
from .forms import Matrix, join
from .recorder import Tensors
from .sweep import Sample, Sweep

Rows = dict[str, Tensor]


class Kind(NamedTuple):
    """A recurrent layer's matrices, and the two ways to their rows.

    Attributes:
        rows: recomputes the gates of a sweep.
        from_reserve: arranges the parts of the native kernels' reserve, each ``[rows, 1, width]``.
    """

    matrices: tuple[Matrix, ...]
    rows: Callable[[Sweep], Rows]
    from_reserve: Callable[[Rows], CutRows]


@dataclass
class Direction:
    """One direction of one layer, in one backward pass.

    Attributes:
        inputs, sweep: build on demand the rows ``x`` and ``h``, or all that recomputing takes.
    """

    site: Site
    index: int
    total: int
    sample: Sample
    inputs: Callable[[], Rows]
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

    def replace(self, function: Callable[..., Any]) -> Callable[..., Any]:
        return self.run_direction if function is run_direction else super().replace(function)

    def _sites(self, weights: Weights) -> list[Site]:
        """Return the layer's own site, and one for each weight that is computed from another."""
        return self.sites_of("recurrent", self.kind.matrices, weights._asdict())

    def run_direction(self, call: Pass) -> tuple[Tensor, ...]:
        """Run one direction, and read its rows from the reserve if it leaves them there."""
        recorder, sites = self.recorder, self._sites(call.weights)
        if call.fused and sites and recorder.path != "recompute" and recorder.recipe.through_time:
            widths = describe(call.cell, call.weights, call.reverse).parts
            read = recorder.listener(sites, partial(self._read_reserve, sites, call.sizes, widths))
            return run_direction(call._replace(observers=(*call.observers, read)) if read else call)
        return self.tap_layer(
            call.x, call.initial, [call.weights], [call.reverse], call.sizes, run_direction(call)
        )

    def _read_reserve(
        self,
        sites: list[Site],
        sizes: list[int],
        widths: dict[str, int],
        x: Tensor,
        reserve: Tensor,
    ) -> None:
        parts = reserve.unsqueeze(1).split(list(widths.values()), 2)
        named = dict(zip(widths, parts, strict=True), x=x.unsqueeze(1))
        rows = self.kind.from_reserve(named | {"h": named.get("masked", named["h"])})
        for site in sites:
            site.add(rows, len(x), "fused", self._sample(site, sizes, x).rows)

    def _sample(self, site: Site, sizes: list[int], like: Tensor) -> Sample:
        return Sample(sizes, self.recorder.choose(site, sizes[0], sum(sizes) / sizes[0]), like)

    def read(self, direction: Direction) -> None:
        """Add a direction's rows by recomputing its gates."""
        direction.site.add(self.kind.rows(direction.sweep()), direction.total, "recompute")

    def tap_layer(
        self,
        x: Tensor,
        initial: Sequence[Tensor],
        weights: Sequence[Weights],
        reverse: Sequence[bool],
        sizes: list[int],
        outputs: Sequence[Tensor],
        read: Callable[[Direction], None] | None = None,
    ) -> tuple[Tensor, ...]:
        """Tap the ``outputs`` of one layer: its rows, then its final states.

        ``x`` and the rows are ``[steps, batch, width]``, or packed as ``sizes`` says.
        States are ``[directions, batch, width]``; ``weights`` and ``reverse`` go by direction.
        """
        sites = [self._sites(direction) for direction in weights]
        if not any(sites) or not torch.is_grad_enabled():
            return tuple(outputs)
        y = outputs[0]
        # Only cuDNN forbids the caller to overwrite the output, and the input unless it casts that.
        if read is None:
            y = y.detach().clone()
        if read is None or x.dtype != y.dtype:
            x = x.detach().clone()
        # Stock layers let some weights be edited before backward, so their versions do not count.
        loose = (t if t is None else t.data for direction in weights for t in direction)
        saved = [x, y, *initial, *loose]
        backward = partial(self._backward, sites, reverse, sizes, read or self.read)
        return self.recorder.tap([site for own in sites for site in own], outputs, saved, backward)

    def _backward(
        self,
        sites: Sequence[list[Site]],
        reverse: Sequence[bool],
        sizes: list[int],
        read: Callable[[Direction], None],
        saved: Tensors,
        grads: Tensors,
    ) -> None:
        total = sum(sizes)
        for index, site in ((i, site) for i, own in enumerate(sites) for site in own):
            if (weight := self.recorder.trained_weight(site)) is not None:
                sample = self._sample(site, sizes, weight)
                given = saved, sample, index, reverse[index], real_type(weight.dtype)
                builders = partial(_inputs, *given), partial(self._sweep, grads, *given)
                read(Direction(site, index, total, sample, *builders))

    def _sweep(
        self,
        grads: Tensors,
        saved: Tensors,
        sample: Sample,
        index: int,
        reverse: bool,
        dtype: torch.dtype,
    ) -> Sweep:
        initial = [tensor for tensor in saved[2 : len(grads) + 1] if tensor is not None]
        first = len(grads) + 1 + index * len(Weights._fields)
        weights = [t if t is None else t.to(dtype) for t in saved[first:][: len(Weights._fields)]]
        named = Weights._make(weights)
        if named.mask is not None:
            named = named._replace(mask=sample.of_states(named.mask))
        width = initial[0].shape[2]
        own = slice(index * width, (index + 1) * width)
        states = [sample.of_states(state[index]).to(dtype) for state in initial]
        x, h_prev = (rows[:, 0] for rows in _inputs(saved, sample, index, reverse, dtype).values())
        dy, *finals = grads
        return Sweep(
            x=x,
            h_prev=h_prev,
            dy=torch.zeros_like(h_prev) if dy is None else sample.of_rows(dy[..., own]).to(dtype),
            initial=states,
            final_grads=[
                torch.zeros_like(state)
                if grad is None
                else sample.of_states(grad[index]).to(dtype, copy=True)
                for state, grad in zip(states, finals, strict=True)
            ],
            weights=named,
            batch_sizes=sample.batch_sizes,
            reverse=reverse,
            through_time=self.recorder.recipe.through_time,
        )


def _inputs(saved: Tensors, sample: Sample, index: int, reverse: bool, dtype: torch.dtype) -> Rows:
    """Return the sample's inputs and previous states, from a layer's ``x``, ``y`` and ``h0``."""
    x, y, h0 = (tensor for tensor in saved[:3] if tensor is not None)
    h0, width = sample.of_states(h0[index]).to(dtype), h0.shape[2]
    y = sample.of_rows(y[..., index * width : (index + 1) * width]).to(dtype)
    if sample.batch_sizes[-1] < (batch := len(h0)):
        h_prev = sample.previous(h0, y, reverse)
    else:
        h_prev = torch.cat([y[batch:], h0] if reverse else [h0, y[:-batch]])
    return {"x": sample.of_rows(x).to(dtype).unsqueeze(1), "h": h_prev.unsqueeze(1)}
