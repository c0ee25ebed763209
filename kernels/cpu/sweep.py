"""The native sweep of one layer and direction, as a function that autograd knows."""

import ctypes
from array import array
from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from ... import _torch
from .. import _cell
from .._activation import NAMES
from .._cell import Cell, Weights
from .._memory import is_strided
from . import library

#: Called after backward with the input rows and the reserve, which then holds the gate gradients.
Observer = Callable[[Tensor, Tensor], None]

_GRADIENTS = tuple(f"d_{name}" for name in Weights._fields)
_COUNTS = "reset_after update_first flip_z reverse steps rows input hidden state kept keeps"
_ARRAYS = ("sizes", "x", *Weights._fields, "reserve", "y", "h", "c", "dx", *_GRADIENTS)


class _Activation(ctypes.Structure):
    _fields_ = (("name", ctypes.c_int64), ("slope", ctypes.c_double))


class _Layer(ctypes.Structure):
    """``Layer`` in ``layer.h``."""

    _fields_ = (
        ("kind", ctypes.c_int64),
        ("activations", _Activation * 3),
        *((name, ctypes.c_int64) for name in _COUNTS.split()),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
    )


def reserve_widths(cell: Cell, weights: Weights) -> dict[str, int]:
    """Name the parts of a row of the reserve. The header of each kind describes them."""
    hidden, state = len(weights.weight_hh) // cell.gates, weights.weight_hh.shape[1]
    if cell.kind == "rnn":
        return {"g": hidden, "h": hidden}
    if cell.kind == "gru":
        return {"g": 4 * hidden, "h": hidden}
    projected = {} if weights.weight_hr is None else {"m": hidden, "dh": state}
    return {"g": 4 * hidden, "c": hidden, "h": state} | projected


def _check(cell: Cell, x: Tensor, sizes: list[int], initial: Sequence[Tensor], w: Weights) -> None:
    if sum(sizes) != x.shape[:-1].numel() or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
        raise ValueError(
            f"batch sizes must be positive, never grow, and add up to the {x.shape[:-1].numel()} "
            f"rows of the input, but they are {sizes}"
        )
    hidden = len(w.weight_hh) // cell.gates
    state = len(w.weight_hr) if cell.kind == "lstm" and w.weight_hr is not None else hidden
    rows, width = cell.gates * hidden, hidden if w.weight_ih is None else x.shape[-1]
    shapes = [(*x.shape[:-1], width), (rows, width), (rows, state), (rows,), (rows,)]
    shapes += [(state, hidden), (1, sizes[0], state)]
    shapes += [(1, sizes[0], hidden)] * (cell.kind == "lstm")
    names = ("the input", *Weights._fields, "h", "c")[: len(shapes)]
    for name, tensor, shape in zip(names, (x, *w, *initial), shapes, strict=True):
        if tensor is not None and tensor.shape != shape:
            raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")


@cache
def _template(cell: Cell) -> _Layer:
    activations = tuple((NAMES.index(a.name), a.slope) for a in cell.activations)
    kind = ("rnn", "gru", "lstm").index(cell.kind)
    return _Layer(kind, activations, cell.reset_after, cell.update_first, cell.flip_z)


def _run(
    layer: _Layer, x: Tensor, sizes: list[int], backward: bool, arrays: dict[str, Tensor | None]
) -> None:
    """Call the library. ``arrays`` are contiguous and have the shapes that ``layer`` implies."""
    layer, counts = _Layer.from_buffer_copy(layer), array("q", sizes)
    layer.sizes = counts.buffer_info()[0]
    for name, tensor in arrays.items():
        if tensor is not None:
            setattr(layer, name, tensor.data_ptr())
    library.call("sweep", x.dtype, ctypes.byref(layer), backward)


def _dense(tensors: Iterable[Tensor | None]) -> list[Tensor | None]:
    return [None if tensor is None else tensor.contiguous() for tensor in tensors]


def _copy(tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _forward(
    cell: Cell, sizes: list[int], reverse: bool, keeps: bool, x: Tensor, *rest: Any
) -> tuple[_Layer, Tensor, tuple[Tensor, ...]]:
    weights, states = Weights(*rest[:5]), [_copy(state) for state in rest[5:]]
    layer = _Layer.from_buffer_copy(_template(cell))
    layer.reverse, layer.keeps = reverse, keeps
    layer.steps, layer.rows, layer.input = len(sizes), sum(sizes), x.shape[-1]
    layer.hidden, layer.state = len(weights.weight_hh) // cell.gates, states[0].shape[2]
    layer.kept = sum(reserve_widths(cell, weights).values())
    reserve = x.new_empty(layer.rows if keeps else sizes[0], layer.kept)
    y = x.new_empty(*x.shape[:-1], layer.state)
    arrays = dict(zip((*Weights._fields, "h", "c"), _dense((*weights, *states)), strict=False))
    _run(layer, x, sizes, False, arrays | {"x": x, "reserve": reserve, "y": y})
    return layer, reserve, (y, *states)


class _Sweep(torch.autograd.Function):
    """Takes ``(cell, sizes, reverse, observers)``, the input, the weights and the states."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Any, ...], *inputs: Any) -> tuple[Tensor, ...]:
        ctx.call = cell, sizes, reverse, _ = call
        ctx.layer, reserve, outputs = _forward(cell, sizes, reverse, True, *inputs)
        ctx.dtype = reserve.dtype
        ctx.shapes = [None if t is None else t.shape for t in (reserve, *inputs)]
        ctx.save_for_backward(reserve, *inputs)
        ctx.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        cell, sizes, reverse, observers = ctx.call
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        reserve, *inputs = saved
        fits = partial(is_strided, dtype=ctx.dtype, device=library.CPU)
        for tensor, shape in zip(saved, ctx.shapes, strict=True):
            if tensor is not None and not (tensor.shape == shape and fits(tensor)):
                raise RuntimeError(
                    "a recurrent layer's tensor changed its shape, type or device between the "
                    "forward and the backward pass"
                )
        plain = all(grad is None or fits(grad) for grad in grads)
        if plain and not torch.is_grad_enabled():
            return None, *_backward(ctx, reserve, inputs, wanted, grads)
        with torch.no_grad():
            if plain and observers:
                _backward(ctx, reserve, inputs, [False] * len(wanted), grads)
        return None, *_backward_in_torch(cell, sizes, reverse, inputs, wanted, grads)


def _backward(
    ctx: Any,
    reserve: Tensor,
    inputs: list[Any],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    _, sizes, _, observers = ctx.call
    retained = _torch.graph_is_retained()
    reserve = _copy(reserve) if retained else reserve.contiguous()
    x, initial = inputs[0], inputs[6:]
    results = [
        x.new_empty(tensor.shape) if needed else None
        for tensor, needed in zip(inputs[:6], wanted, strict=False)
    ]
    results += [
        x.new_zeros(state.shape) if grad is None else _copy(grad)
        for state, grad in zip(initial, grads[1:], strict=True)
    ]
    names = ("reserve", "y", "x", *Weights._fields, "dx", *_GRADIENTS, "h", "c")
    arrays = [reserve, *_dense((grads[0], *inputs[:6])), *results]
    _run(ctx.layer, x, sizes, True, dict(zip(names, arrays, strict=False)))
    for observe in observers:
        observe(x.flatten(0, -2), reserve)
    return results


def _backward_in_torch(
    cell: Cell,
    sizes: list[int],
    reverse: bool,
    inputs: list[Any],
    wanted: Sequence[bool],
    grads: Sequence[Tensor | None],
) -> list[Tensor | None]:
    """Differentiate the twin, for gradients that are batched or will be differentiated again."""
    again = torch.is_grad_enabled()
    with torch.enable_grad(), torch.autocast("cpu", enabled=False):
        # Aliases, so that a tensor given twice, or made from another input, counts once a place.
        own = [t.view_as(t) if needed else t for t, needed in zip(inputs, wanted, strict=True)]
        outputs = _cell.sweep(cell, own[0], sizes, own[6:], Weights(*own[1:6]), reverse)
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
) -> tuple[Tensor, ...]:
    """Do what the twin :func:`.._cell.sweep` does, for tensors that ``library.serves`` accepts."""
    _check(cell, x, sizes, initial, weights)
    inputs: tuple[Any, ...] = (x.contiguous(), *weights, *initial)
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in inputs):
        call = (cell, sizes, reverse, observers)
        return _Sweep.apply(call, *inputs)  # type: ignore[no-untyped-call,no-any-return]
    # A small batch is faster with one product for all its inputs, which needs a place for each row.
    return _forward(cell, sizes, reverse, sizes[0] < 8, *inputs)[2]
