"""Read a layer's rows from inside a ``torch.compile`` graph.

A graph break would be for good: torch keeps the pieces also for the steps that gather nothing. So a
watched layer adds one opaque operation to the backward graph, and a model has two graphs in all.
"""

import itertools
from collections.abc import Callable
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor

_TAPS: WeakValueDictionary[int, "Tap"] = WeakValueDictionary()
_NUMBERS = itertools.count()


class Tap:
    """Has ``read(input, gradient at the output)`` called in backward, for as long as it lives."""

    def __init__(self, read: Callable[[Tensor, Tensor], None]) -> None:
        self.read, number = read, next(_NUMBERS)
        # A tensor is an input of the graph, where a number would be compiled into it.
        self.key = torch.tensor(number, device="cpu")
        _TAPS[number] = self

    def __call__(self, x: Tensor, y: Tensor) -> Tensor:
        if not y.requires_grad or not y.numel():
            return y
        return _Pass.apply(y, x.detach(), self.key)  # type: ignore[no-untyped-call,no-any-return]


@torch.library.custom_op("kfac_gru::read_rows", mutates_args=())
def _read_rows(dy: Tensor, x: Tensor, key: Tensor) -> Tensor:
    if (tap := _TAPS.get(int(key))) is not None:
        tap.read(x, dy)
    return dy.clone(memory_format=torch.contiguous_format)


@_read_rows.register_fake
def _(dy: Tensor, x: Tensor, key: Tensor) -> Tensor:
    return dy.new_empty(dy.shape)


class _Pass(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, y: Tensor, x: Tensor, key: Tensor) -> Tensor:
        ctx.save_for_backward(x, key)
        return y.clone()

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        return _read_rows(dy, *ctx.saved_tensors), None, None
