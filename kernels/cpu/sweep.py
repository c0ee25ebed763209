"""The native sweep of one layer and direction, as a function that autograd knows."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ... import _torch
from .. import _cell
from .._cell import Cell, Weights
from .._memory import is_strided, require_backed
from . import library
from .layer import BACKWARD, FORWARD, Layer, describe
from .loop import Loop, find

#: Called after backward with the input rows and the reserve, which then holds the gate gradients.
Observer = Callable[[Tensor, Tensor], None]

_INFERENCE_ROWS = 2048


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _arrays(layer: Layer, tensors: Sequence[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
    """Return the states and then the weights as forward needs them, since it overwrites states."""
    count = len(layer.widths)
    return [_copy(t) for t in tensors[:count]], [t.contiguous() for t in tensors[count:]]


def _infer(layer: Layer, sizes: list[int], x: Tensor, *rest: Tensor) -> tuple[Tensor, ...]:
    """Sweep with no reserve for backward."""
    states, weights = _arrays(layer, rest)
    y = x.new_empty(*x.shape[:-1], layer.widths[0])
    # A small batch is faster with one product for many time steps' inputs, which need their places.
    keeps = sizes[0] < 8
    steps = min(len(sizes), _INFERENCE_ROWS // sizes[0]) if keeps else len(sizes)
    reserve = x.new_empty(sizes[0] * (steps if keeps else 1), layer.kept)
    spans = [(sizes, x, y)]
    if steps < len(sizes):
        own = [sizes[first : first + steps] for first in range(0, len(sizes), steps)]
        parts = (rows.flatten(0, -2).split(list(map(sum, own))) for rows in (x, y))
        spans = list(zip(own, *parts, strict=True))
    for own_sizes, own_x, own_y in spans[:: -1 if layer.reverse else 1]:
        layer.run(FORWARD, own_sizes, reserve, own_y, (own_x, *states, *weights), keeps=keeps)
    return y, *states


class _Call(NamedTuple):
    """What a sweep needs besides its tensors."""

    layer: Layer
    sizes: list[int]
    observers: Sequence[Observer]
    loop: Loop | None


class _Sweep(torch.autograd.Function):
    """Takes a :class:`_Call` and its loop's token, the input, the states and the weights."""

    @staticmethod
    def forward(ctx: Any, call: _Call, _: Tensor | None, *inputs: Tensor) -> tuple[Tensor, ...]:
        layer, x = call.layer, inputs[0]
        states, weights = _arrays(layer, inputs[1:])
        ctx.shape, rows = x.shape, sum(call.sizes)
        reserve, y = x.new_empty(rows, layer.kept), x.new_empty(*x.shape[:-1], layer.widths[0])
        layer.run(FORWARD, call.sizes, reserve, y, (x, *states, *weights))

        # What torch's layers do not need in backward may be edited before it, here as there.
        wanted, first = ctx.needs_input_grad[2:], 1 + len(states)
        loose = [i for i, name in enumerate(layer.shapes, first) if name in ("bias_ih", "bias_hh")]
        if "weight_ih" in layer.shapes:
            loose = [0] * (not wanted[first]) + [first] * (not wanted[0]) + loose
        ctx.loose = [(place, inputs[place], _torch.version(inputs[place])) for place in loose]
        ctx.call, ctx.dtype = call, x.dtype
        ctx.save_for_backward(reserve, *[t for i, t in enumerate(inputs) if i not in loose])
        ctx.set_materialize_grads(False)
        return y, *states

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        call, wanted, (reserve, *inputs) = ctx.call, ctx.needs_input_grad[2:], ctx.saved_tensors
        for place, tensor, _ in ctx.loose:
            inputs.insert(place, tensor)
        layer, dtype = call.layer, ctx.dtype
        in_use = reserve, inputs[0], *inputs[1 + len(layer.widths) :]
        shapes = (sum(call.sizes), layer.kept), ctx.shape, *layer.shapes.values()
        for tensor, shape in zip(in_use, shapes, strict=True):
            if tensor.shape != shape or not is_strided(tensor, dtype, library.CPU):
                raise RuntimeError(
                    "a recurrent layer's tensor changed its shape, type, device or storage between "
                    "the forward and the backward pass"
                )
        plain = all(grad is None or is_strided(grad, dtype, library.CPU) for grad in grads)
        if plain and not torch.is_grad_enabled():
            return None, None, *_backward(call, reserve, inputs, wanted, grads)
        require_backed((*inputs, *grads), "a recurrent layer's tensor")
        if any(_torch.version(tensor) != version for _, tensor, version in ctx.loose):
            raise RuntimeError(
                "a recurrent layer's input, weight or bias was modified in place after the forward "
                "pass, which rules out batched gradients and gradients of gradients"
            )
        with torch.no_grad():
            if plain and call.observers:
                _backward(call._replace(loop=None), reserve, inputs, [False] * len(wanted), grads)
        return None, None, *_backward_in_torch(call, inputs, wanted, grads)


def _backward(
    call: _Call,
    reserve: Tensor,
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    layer, sizes, observers, loop = call
    reserve = _copy(reserve) if _torch.graph_is_retained() else reserve.contiguous()
    x, (dy, *finals), first = inputs[0].contiguous(), grads, len(grads)
    states = [
        x.new_zeros(1, sizes[0], width) if grad is None else _copy(grad)
        for width, grad in zip(layer.widths, finals, strict=True)
    ]
    weights = [weight.contiguous() for weight in inputs[first:]]
    dx = torch.empty_like(x) if wanted[0] else None
    own = [
        torch.empty_like(weight) if needed and not loop else None
        for weight, needed in zip(weights, wanted[first:], strict=True)
    ]
    dy = dy if dy is None else dy.contiguous()
    layer.run(BACKWARD, sizes, reserve, dy, (x, *states, *weights), (dx, *own))
    if loop:
        loop.leave(x.flatten(0, -2), reserve, weights)
    for observe in observers:
        observe(x.flatten(0, -2), reserve)
    return [dx, *states, *own]


def _backward_in_torch(
    call: _Call, inputs: list[Tensor], wanted: Sequence[bool], grads: Sequence[Tensor | None]
) -> list[Tensor | None]:
    """Differentiate the twin, for gradients that are batched or will be differentiated again."""
    again, layer = torch.is_grad_enabled(), call.layer
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases, so that a tensor given twice, or made from another input, counts once a place.
        own = [t.view_as(t) if needed else t for t, needed in zip(inputs, wanted, strict=True)]
        initial = own[1 : len(grads)]
        named: dict[str, Any] = dict(zip(layer.shapes, own[len(grads) :], strict=True))
        weights = Weights(named.pop("weight_ih", None), **named)
        outputs = _cell.sweep(layer.cell, own[0], call.sizes, initial, weights, layer.reverse)
    pairs = [(y, dy) for y, dy in zip(outputs, grads, strict=True) if dy is not None]
    leaves = [tensor for tensor, needed in zip(own, wanted, strict=True) if needed]
    ys, dys = [y for y, _ in pairs], [dy for _, dy in pairs]
    results = iter(torch.autograd.grad(ys, leaves, dys, create_graph=again, allow_unused=True))
    return [next(results) if needed else None for needed in wanted]


def sweep(
    cell: Cell,
    x: Tensor,
    sizes: list[int],
    initial: Sequence[Tensor],
    weights: Weights,
    reverse: bool,
    observers: Sequence[Observer] = (),
    loop: Loop | None = None,
) -> tuple[Tensor, ...]:
    """Do what the twin :func:`.._cell.sweep` does, for tensors that ``library.fits`` accepts.

    The weights may have a narrower type than the rest.
    """
    loop = loop or (find(cell, weights) if len(sizes) == 1 else None)
    layer = loop.layer if loop else describe(cell, weights, reverse, may_round=True)
    layer.check(x, sizes, initial)
    present = [w if w.dtype == x.dtype else w.to(x.dtype) for w in weights if w is not None]
    inputs = x.contiguous(), *initial, *present
    if not loop and not (torch.is_grad_enabled() and any(t.requires_grad for t in inputs)):
        return _infer(layer, sizes, *inputs)
    call = _Call(layer, sizes, observers, loop)
    return _Sweep.apply(call, loop and loop.token, *inputs)  # type: ignore[no-untyped-call,no-any-return]
