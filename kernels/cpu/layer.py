"""One layer and direction as ``layer.h`` describes it, with its weights checked and bound."""

import ctypes
from array import array
from collections.abc import Iterable, Sequence
from functools import cache
from typing import Any

from torch import Tensor, nn

from .._activation import NAMES
from .._cell import Cell, Weights
from . import library

FORWARD, BACKWARD, WEIGHT_GRADIENTS = range(3)
_GRADIENTS = tuple(f"d_{name}" for name in Weights._fields if name != "mask")
_EXTRAS = ("masked", "norm_ih", "norm_hh", "g_hh", "norm_c", "g_c")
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
        *((f"at_{name}", ctypes.c_int64) for name in _EXTRAS),
        *((name, ctypes.c_void_p) for name in _ARRAYS),
    )


def reserve_widths(cell: Cell, weights: Weights) -> dict[str, int]:
    """Name the parts of a row of the reserve. The header of each kind describes the first ones.

    After those, ``masked`` is a GRU's masked state, and a ``norm`` has what ``norm.h`` keeps.
    ``g_hh`` is the gradient before the state's norm, and ``g_c`` the one after the cell's.
    """
    gates, state = weights.weight_hh.shape
    hidden, line = gates // cell.gates, 16  # A norm's one more value would misalign the rest.
    if cell.kind == "rnn":
        return {"g": hidden, "h": hidden}
    if cell.kind == "gru":
        widths = {"g": 4 * hidden, "h": hidden}
        if weights.mask is not None:
            widths["masked"] = hidden
    else:
        widths = {"g": 4 * hidden, "c": hidden, "h": state}
        if weights.weight_hr is not None:
            widths |= {"m": hidden, "dh": state}
    if weights.norm_ih is not None:
        widths["norm_ih"] = gates + line
    if weights.norm_hh is not None:
        widths |= {"norm_hh": gates + line, "g_hh": gates}
    if weights.norm_c is not None:
        widths |= {"norm_c": hidden + line, "g_c": hidden}
    return widths


@cache
def _template(cell: Cell) -> _Layer:
    activations = tuple((NAMES.index(a.name), a.slope) for a in cell.activations)
    kind = ("rnn", "gru", "lstm").index(cell.kind)
    return _Layer(kind, activations, cell.reset_after, cell.update_first, cell.flip_z)


def memory(tensors: Iterable[Tensor]) -> list[Any]:
    """Return what stays equal for as long as tensors are the same arrays, at the same place."""
    return [
        (t.data_ptr(), t.shape, t.stride(), t.dtype, t.untyped_storage().nbytes())
        if type(t) in (Tensor, nn.Parameter)
        else object()
        for t in tensors
    ]


class Layer:
    """Takes weights that ``library.fits`` accepts, and holds while their ``memory`` does.

    Attributes:
        weights: by name, those that it has.
        is_in_place: whether it reads them where they are, and not a contiguous copy.
        kept, widths: those of a row of the reserve, and of each state.
    """

    def __init__(self, cell: Cell, weights: Weights, reverse: bool) -> None:
        self.cell, self.reverse = cell, reverse
        self.weights = {name: w for name, w in weights._asdict().items() if w is not None}
        hidden = len(weights.weight_hh) // cell.gates
        state = (
            hidden if cell.kind != "lstm" or weights.weight_hr is None else len(weights.weight_hr)
        )
        self.input = hidden if weights.weight_ih is None else weights.weight_ih.shape[-1]
        self.widths = (state, hidden)[: 1 + (cell.kind == "lstm")]
        rows, batch = cell.gates * hidden, 0 if weights.mask is None else len(weights.mask)
        shapes = [(rows, self.input), (rows, state), (rows,), (rows,), (state, hidden)]
        shapes += [(rows,), (rows,), (hidden,), (hidden,), (batch, state)]
        for name, weight, shape in zip(Weights._fields, weights, shapes, strict=True):
            _require_shape(name, weight, shape)

        self._record = record = _Layer.from_buffer_copy(_template(cell))
        record.reverse, record.keeps = reverse, True
        record.input, record.hidden, record.state = self.input, hidden, state
        for name, width in reserve_widths(cell, weights).items():
            if name in _EXTRAS:
                setattr(record, f"at_{name}", record.kept)
            record.kept += width
        self.kept: int = record.kept
        self._shapes = {name: weight.shape for name, weight in self.weights.items()}
        self.is_in_place = all(map(Tensor.is_contiguous, self.weights.values()))
        self._dense = {name: weight.contiguous() for name, weight in self.weights.items()}
        for name, weight in self._dense.items():
            setattr(record, name, weight.data_ptr())

    def check(self, x: Tensor, sizes: list[int], initial: Sequence[Tensor]) -> None:
        """Raise unless a call's tensors have the shapes that the weights imply."""
        *steps, _ = shape = x.shape
        rows = shape[:-1].numel()
        if sum(sizes) != rows or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
            raise ValueError(
                f"batch sizes must be positive, never grow, and add up to the {rows} rows of the "
                f"input, but they are {sizes}"
            )
        _require_shape("the input", x, (*steps, self.input))
        _require_shape("mask", self.weights.get("mask"), (sizes[0], self.widths[0]))
        for name, state, width in zip("hc"[: len(self.widths)], initial, self.widths, strict=True):
            _require_shape(name, state, (1, sizes[0], width))

    def run(self, job: int, sizes: list[int], arrays: dict[str, Any], keeps: bool = True) -> None:
        """Call the library. ``arrays`` are contiguous, and have the shapes that they should."""
        record, counts = _Layer.from_buffer_copy(self._record), array("q", sizes)
        record.sizes, record.steps, record.rows = counts.buffer_info()[0], len(sizes), sum(sizes)
        record.keeps = keeps
        for name, tensor in arrays.items():
            if tensor is not None:
                setattr(record, name, tensor.data_ptr())
        library.call("sweep", arrays["reserve"].dtype, ctypes.byref(record), job)

    def gradient_arrays(self, like: Tensor, wanted: Sequence[bool]) -> dict[str, Tensor | None]:
        """Return a place for the gradient of each weight that is ``wanted``."""
        pairs = zip(self._shapes.items(), wanted, strict=True)
        return {f"d_{n}": like.new_empty(shape) if own else None for (n, shape), own in pairs}


def _require_shape(name: str, tensor: Tensor | None, shape: tuple[int, ...]) -> None:
    if tensor is not None and tensor.shape != shape:
        raise ValueError(f"{name} must have the shape {shape}, not {tuple(tensor.shape)}")
