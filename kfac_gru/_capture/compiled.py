"""Read a layer's rows from inside a ``torch.compile`` graph.

A graph break would be for good: torch keeps the pieces also for the steps that gather nothing. So a
watched layer adds opaque operations to the backward graph, and a model has two graphs in all.
"""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

_TAPS: WeakValueDictionary[int, "Tap"] = WeakValueDictionary()
_NUMBERS = itertools.count()


def brings_rows(outputs: Sequence[Tensor]) -> bool:
    """Tell whether backward can bring rows for a call's outputs, so that a tap is of use."""
    return any(y.requires_grad for y in outputs) and not any(y.numel() == 0 for y in outputs)


class Traceable(NamedTuple):
    """A module's call in a form that torch can compile.

    Attributes:
        forward: takes a :class:`Tap`, the module, and the module's arguments.
        readers: for each place that ``forward`` taps, what takes the inputs and the gradients.
    """

    forward: Callable[..., Any]
    readers: Mapping[int, Callable[[list[Tensor], list[Tensor]], None]]


class Tap:
    """While it lives, backward calls the readers of ``parts``, which stand in for ``stock``."""

    def __init__(self, parts: Sequence[Traceable], stock: Callable[..., Any]) -> None:
        self.stock = stock
        self.parts, self.forward, number = parts, parts[0].forward, next(_NUMBERS)
        # A tensor is an input of the graph, where a number would be compiled into it.
        self.key = torch.tensor(number, device="cpu")
        _TAPS[number] = self

    def __call__(self, place: int, xs: Sequence[Tensor], ys: Sequence[Tensor]) -> Sequence[Tensor]:
        if not brings_rows(ys):
            return ys
        inputs = [x.detach() for x in xs]
        return _Pass.apply(self.key, place, *inputs, *ys)  # type: ignore[no-untyped-call,no-any-return]


def tap_whole(tap: Tap, module: nn.Module, input: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """Call a stock layer whose rows are its input and the gradient at its output."""
    return tap(0, [input], [tap.stock(module, input, *args, **kwargs)])[0]


@torch.library.custom_op("kfac_gru::read_rows", mutates_args=(), tags=(torch.Tag.cudagraph_unsafe,))
def _read_rows(dys: list[Tensor], xs: list[Tensor], key: Tensor, place: int) -> list[Tensor]:
    if (tap := _TAPS.get(int(key))) is not None:
        for part in tap.parts:
            if place in part.readers:
                part.readers[place](xs, dys)
    return [dy.clone(memory_format=torch.contiguous_format) for dy in dys]


@_read_rows.register_fake
def _(dys: list[Tensor], xs: list[Tensor], key: Tensor, place: int) -> list[Tensor]:
    return [dy.new_empty(dy.shape) for dy in dys]


class _Pass(torch.autograd.Function):
    """Takes some inputs and then as many outputs, and passes the outputs on."""

    @staticmethod
    def forward(ctx: Any, key: Tensor, place: int, *both: Tensor) -> tuple[Tensor, ...]:
        ctx.place, count = place, len(both) // 2
        ctx.save_for_backward(key, *both[:count])
        return tuple(y.clone() for y in both[count:])

    @staticmethod
    def backward(ctx: Any, *dys: Tensor) -> tuple[Tensor | None, ...]:
        key, *xs = ctx.saved_tensors
        return None, None, *[None] * len(xs), *_read_rows(list(dys), xs, key, ctx.place)
