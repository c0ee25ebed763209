"""Which backward passes count, and which of their rows."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from enum import IntEnum
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from .. import _torch
from .._curvature.host import send
from .._curvature.site import Site
from .._recipe import Recipe
from ..kernels._memory import require_backed
from .catalog import Catalog
from .compiled import brings_rows
from .heads import HeadFinder
from .mixing import Passes

Tensors = Sequence[Tensor | None]
Reader = Callable[[Tensors, Tensors], None]
Listener = Callable[..., None]


class _Tap(torch.autograd.Function):
    """The identity, whose backward sees the gradients of all of a layer's outputs at once.

    Tensors wait in ``save_for_backward``, so they are freed, checkpointed and offloaded together
    with the rest of the graph. Outputs are aliases but not views: in-place use stays legal.
    """

    @staticmethod
    def forward(ctx: Any, read: Any, saved: Tensors, *outputs: Tensor) -> tuple[Tensor, ...]:
        ctx.read = read
        ctx.save_for_backward(*(None if t is None else t.detach() for t in saved))
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        if any(grad is not None for grad in grads):
            ctx.read(ctx, grads)
        return None, None, *grads

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> tuple[Tensor | None, ...]:
        return tangents[2:]


def _read_saved(read: Reader, ctx: Any, grads: Tensors) -> None:
    require_backed((*(saved := ctx.saved_tensors), *grads), "a layer's input or gradient")
    read(saved, grads)


def _read_graph(sites: Sequence[Site], graph: object, read: Listener, *arguments: Any) -> None:
    """Read, and note the rows that an earlier pass through the same ``graph`` has brought."""
    counts, now = [site.rows for site in sites], _torch.backward_id()
    read(*arguments)
    for site, before in zip(sites, counts, strict=True):
        if site.rows > before and site.graphs.setdefault(graph, now) != now:
            site.repeated += site.rows - before


def plain_arithmetic(like: Tensor) -> AbstractContextManager[None]:
    """Switch off autograd and autocast. Enter the result at once."""
    device = "cpu" if like.is_cpu else like.device.type
    can_cast = like.is_cpu or torch.amp.is_autocast_available(device)
    is_casting = can_cast and torch.is_autocast_enabled(device)
    return _without_casts(device) if is_casting else torch.set_grad_enabled(False)


@contextmanager
def _without_casts(device: str) -> Iterator[None]:
    with torch.no_grad(), torch.autocast(device, enabled=False):
        yield


def in_graph_capture() -> bool:
    """Tell whether operations are being recorded into a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@lru_cache(8)  # Most layers of a model have the same rows.
def _draw(step: int, call: int, count: int, wanted: int) -> NDArray[np.int64]:
    return np.sort(np.random.default_rng((step, call)).choice(count, wanted, replace=False))


class _Source(IntEnum):
    """What a backward pass is for. A step takes its rows from the highest kind that it has seen."""

    NONE = 0
    QUERY = 1  # autograd.grad, for a penalty, a log, or gradients that are then assigned by hand.
    GRADIENT = 2
    CURVATURE = 3


def _source(node: Any) -> _Source:
    """Tell what the running backward does for the leaf behind ``node``."""
    try:
        return _Source.GRADIENT if _torch.will_run(node) else _Source.NONE
    except RuntimeError:  # torch refuses to answer for a leaf that autograd.grad asks for.
        return _Source.QUERY


class Recorder:
    """The state that all captures share.

    Attributes:
        path: the capture path that the user asked for.
        kernels: whether native code may run.
        layouts: for each cuDNN configuration checked so far, whether its layout held.
        trials: how often each has been checked.
        mismatched: whether any has been found wrong.
        trained: the parameters that the optimizer owns.
        has_ddp: whether the model is in a DistributedDataParallel wrapper.
    """

    def __init__(self, recipe: Recipe, path: str, kernels: bool) -> None:
        self.recipe, self.path, self.kernels = recipe, path, kernels
        self.step = 0
        self.sites: list[Site] = []
        self.catalog = Catalog(recipe, kernels)
        self.trained: set[Tensor] = set()
        self.layouts: dict[object, bool] = {}
        self.trials: Counter[object] = Counter()
        self.mismatched = self.has_ddp = False
        self._in_curvature = self._is_paused = False
        self._flushing = -1
        self._heads: HeadFinder | None = None
        self._source, self._passes = _Source.NONE, Passes()
        # A weight whose .grad the rows belong to, and that gradient's version after backward.
        self._witness: tuple[Tensor, int] | None = None

    @property
    def every_site(self) -> list[Site]:
        """The plan's sites, and those that this step has found."""
        return [*self.sites, *(self.catalog.found[weight][1] for weight in self.catalog.new)]

    def trained_weight(self, site: Site) -> Tensor | None:
        """Return a weight of ``site`` that is being trained, if there is one."""
        weights = (block.weight for block in site.blocks)
        return next((w for w in weights if w.requires_grad and w in self.trained), None)

    def tap(
        self, sites: Sequence[Site], outputs: Sequence[Tensor], saved: Tensors, read: Reader
    ) -> tuple[Tensor, ...]:
        """Pass ``outputs`` on, and call ``read(saved, gradients)`` in each backward that counts."""
        if not brings_rows(outputs):
            return tuple(outputs)
        backward = self.listener(sites, partial(_read_saved, read))
        if backward is None:
            return tuple(outputs)
        return tuple(_Tap.apply(backward, saved, *outputs))  # type: ignore[no-untyped-call]

    def listener(self, sites: Sequence[Site], read: Listener) -> Listener | None:
        """During forward, wrap ``read`` so that it runs only in a backward pass that counts."""
        weight = next((w for w in map(self.trained_weight, sites) if w is not None), None)
        if weight is None or weight.is_meta or not torch.is_grad_enabled() or in_graph_capture():
            return None
        node = torch.autograd.graph.get_gradient_edge(weight).node
        read = partial(_read_graph, sites, object(), read)
        return partial(self._backward, weight, node, self._in_curvature, read)

    def read_now(self, site: Site, read: Reader, saved: Tensors, grads: Tensors) -> None:
        """During a compiled backward, call ``read(saved, grads)`` if this pass counts."""
        if (weight := self.trained_weight(site)) is not None and not in_graph_capture():
            with _torch.outside_operator():
                node = torch.autograd.graph.get_gradient_edge(weight).node
                graph = _torch.running_node_id()
                listen = partial(_read_graph, [site], graph, read)
                self._backward(weight, node, self._in_curvature, listen, saved, grads)
                with plain_arithmetic(weight):
                    site.flush()  # The compiled graph will use that memory again.

    def _backward(
        self, weight: Tensor, node: Any, own_forward: bool, read: Listener, *arguments: Any
    ) -> None:
        source = _source(node)
        if not source or self._is_paused:
            return
        if self._in_curvature:
            source = _Source.CURVATURE
            if self.has_ddp and not own_forward:
                raise RuntimeError(
                    "DistributedDataParallel allows one backward for each forward pass: "
                    "run a forward pass of its own inside `with optimizer.curvature():`"
                )
        else:
            self._drop_orphans()
            _torch.after_backward(partial(self._note_gradient, weight))
        if source > self._source:
            self._source = source
            self._heads = HeadFinder(self.every_site) if self.recipe._is_default else None
            for site in self.every_site:
                site.clear()
        if source == self._source:
            with plain_arithmetic(weight):
                read(*arguments)
            if self._heads is not None:
                self._heads.note()
            if self._flushing != (now := _torch.backward_id()):
                self._flushing = now
                _torch.after_backward(partial(self._flush, weight))

    def _flush(self, like: Tensor) -> None:
        with plain_arithmetic(like):
            for site in self.every_site:
                site.flush()
                if site.rows and self._source == _Source.GRADIENT:
                    self._passes.note(site, self.trained_weight(site))

    def _note_gradient(self, weight: Tensor) -> None:
        if weight.grad is not None:
            self._witness = weight, _torch.version(weight.grad)

    def _drop_orphans(self) -> None:
        """Drop rows whose gradients were cleared without a step, as after an overflow."""
        if self._witness is not None:
            weight, version = self._witness
            grad = weight.grad
            if grad is None or (_torch.version(grad) != version and not grad.to_dense().any()):
                self._drop_rows()

    def gradients_cleared(self) -> None:
        """Drop the rows, unless none of the passes behind them has touched a ``.grad``."""
        if self._witness is not None or self._source == _Source.GRADIENT:
            self._drop_rows()

    def settle(self) -> None:
        """Before a step, bring back the rows of cleared passes that are part of its gradient."""
        if self._source in (_Source.NONE, _Source.GRADIENT):
            self._passes.settle()

    def clear(self, was_watched: bool = True) -> None:
        """Drop all that this step has brought. An unwatched one has sums only if rows came."""
        self._witness, self._passes = None, Passes()
        if was_watched or self._source:
            self._drop_rows()

    def _drop_rows(self) -> None:
        self._passes.cleared()
        self._witness, self._source, self._heads = None, _Source.NONE, None
        for site in self.every_site:
            site.clear()

    @contextmanager
    def curvature(self) -> Iterator[None]:
        """Take this step's rows from the backward passes inside the block, and from no others."""
        self._drop_orphans()
        before, self._in_curvature = self._in_curvature, True
        try:
            yield
        finally:
            self._in_curvature = before

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take no rows from the backward passes inside the block."""
        before, self._is_paused = self._is_paused, True
        try:
            yield
        finally:
            self._is_paused = before

    def choose(self, site: Site, count: int, rows_each: float = 1) -> NDArray[np.int64] | None:
        """Pick which of ``count`` items to read, in order, or ``None`` for all of them.

        The draw depends on the step and the call alone: it resumes exactly, and leaves the user's
        random streams as they are.
        """
        site.calls += 1
        limit = self.recipe.sample_rows
        if limit is None or count <= (wanted := math.ceil(limit / rows_each)):
            return None
        return _draw(self.step, site.calls, count, wanted)

    def sample(
        self, site: Site, a: Tensor, g: Tensor, rows_each: int = 1
    ) -> tuple[Tensor, Tensor, int]:
        """Pick rows along all but the last dimension of ``g``, and count how many there were."""
        positions = g.shape[:-1]
        chosen = self.choose(site, positions.numel(), rows_each)
        if chosen is None:
            return a.flatten(0, len(positions) - 1), g.flatten(0, -2), positions.numel()
        if a.is_contiguous() and g.is_contiguous():
            index, flat = send(chosen, g), (own.flatten(0, len(positions) - 1) for own in (a, g))
            a, g = (own.index_select(0, index) for own in flat)
            return a, g, positions.numel()
        places = send(np.stack(np.unravel_index(chosen, positions)), g).unbind()
        return a[places], g[places], positions.numel()
