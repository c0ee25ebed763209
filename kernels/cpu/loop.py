"""What the calls of a cell in a loop share: the checks of its weights, and their gradients.

These calls all depend on one node, which stands between them and the weights. Each leaves its rows
on that node's pile, for one product over many time steps. Autograd runs the node after the last of
them, so the gradients arrive as any others do: hooks, ``autograd.grad`` and DDP see no difference.

No values are kept from call to call, since an edit through ``.data`` leaves no trace.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from ... import _torch
from .._cell import Cell, Weights
from . import library
from .layer import WEIGHT_GRADIENTS, Layer, describe

_ENOUGH_ROWS = 1024  # More would make the product no faster, and only hold memory.


@dataclass
class _Pile:
    """The rows of one backward pass, and the gradients of those before them."""

    layer: Layer
    weights: Sequence[Tensor]
    wanted: Sequence[bool]
    rows: list[tuple[Tensor, Tensor]] = field(default_factory=list)
    count: int = 0
    totals: Sequence[Tensor | None] = ()

    def gradients(self) -> Sequence[Tensor | None]:
        if self.rows:
            x, reserve = map(torch.cat, zip(*self.rows, strict=True))
            pairs = zip(self.layer.shapes.values(), self.wanted, strict=True)
            own = [x.new_empty(shape) if needed else None for shape, needed in pairs]
            inputs = x, *[None] * len(self.layer.widths), *self.weights
            self.layer.run(WEIGHT_GRADIENTS, [len(x)], reserve, None, inputs, [None, *own])
            for new, old in zip(own, self.totals, strict=False):
                if new is not None and old is not None:
                    new.add_(old)
            self.rows, self.count, self.totals = [], 0, own
        return self.totals


class _Node(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, *weights: Tensor) -> Tensor:
        ctx.piles = {}
        ctx.set_materialize_grads(False)
        return torch.empty(0, device="cpu")

    @staticmethod
    def backward(ctx: Any, _: None) -> tuple[Tensor | None, ...]:
        pile = ctx.piles.pop(_torch.backward_id(), None)
        return tuple(pile.gradients() if pile else [None] * len(ctx.needs_input_grad))


def _memory(tensors: Sequence[Tensor]) -> list[Any]:
    """Return what stays equal for as long as tensors are the same arrays, at the same place."""
    return [
        (t.data_ptr(), t.shape, t.stride(), t.dtype, t.untyped_storage().nbytes())
        if type(t) in (Tensor, nn.Parameter)
        else object()
        for t in tensors
    ]


class Loop:
    """Lives as long as a graph holds one of its calls. ``token`` is the node's output."""

    def __init__(self, layer: Layer, weights: Sequence[Tensor]) -> None:
        self.layer, self.weights, self.memory = layer, weights, _memory(weights)
        self.token: Tensor = _Node.apply(*weights)  # type: ignore[no-untyped-call]

    def leave(self, x: Tensor, reserve: Tensor, weights: Sequence[Tensor]) -> None:
        """During backward, add a call's rows to the pile, if the weights' gradients are wanted."""
        node: Any = self.token.grad_fn
        if _torch.will_run(node):
            if (pile := node.piles.get(now := _torch.backward_id())) is None:
                pile = node.piles[now] = _Pile(self.layer, weights, node.needs_input_grad)
            pile.rows.append((x, reserve))
            pile.count += x.shape[0]
            if pile.count >= _ENOUGH_ROWS:
                pile.gradients()


_LOOPS: WeakValueDictionary[Any, Loop] = WeakValueDictionary()


def find(cell: Cell, weights: Weights) -> Loop | None:
    """Return the loop of these weights, if they are being trained and the library takes them."""
    present = [weight for weight in weights if weight is not None]
    # A loop holds its weights, so that no other tensor can have their ids.
    key = threading.get_ident(), *((id(w), w.requires_grad, w.grad_fn) for w in present)
    if not torch.is_grad_enabled() or weights.norm_hh is not None or weights.mask is not None:
        return None
    loop = _LOOPS.get(key)
    if loop is not None and loop.layer.cell == cell and loop.memory == _memory(present):
        return loop
    if not (any(w.requires_grad for w in present) and library.fits(present[0], present, True)):
        return None
    loop = _LOOPS[key] = Loop(describe(cell, weights, False), present)
    return loop
