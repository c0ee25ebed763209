"""One layer and direction as ``layer.h`` describes it, from the shapes of its weights."""

from array import array
from collections.abc import Sequence
from functools import lru_cache
from struct import Struct, pack

import torch
from torch import Size, Tensor

from .._activation import NAMES, Activation
from .._cell import Cell, Weights
from . import library

FORWARD, BACKWARD, WEIGHT_GRADIENTS = range(3)
_EXTRAS = ("masked", "norm_ih", "norm_hh", "g_hh", "norm_c", "g_c")
_WIDE = 128  # From this many units on, products in bfloat16 repay their conversions.


class Layer:
    """All that the calls of a layer share. It holds no tensor, so :func:`describe` can keep it.

    Attributes:
        shapes: by name, those of the weights that it has.
        input, widths: those of a row of the input, and of each state.
        parts, kept: the widths of the parts of a row of the reserve, and their sum.
    """

    def __init__(
        self, cell: Cell, shapes: Sequence[Size | None], reverse: bool, in_bfloat16: bool
    ) -> None:
        self.cell, self.reverse, self._in_bfloat16 = cell, reverse, in_bfloat16
        named = zip(Weights._fields, shapes, strict=True)
        self.shapes = own = {name: shape for name, shape in named if shape is not None}
        hidden = own["weight_hh"][0] // cell.gates
        state = own["weight_hr"][0] if cell.kind == "lstm" and "weight_hr" in own else hidden
        self.input = own["weight_ih"][-1] if "weight_ih" in own else hidden
        self.widths = (state, hidden)[: 1 + (cell.kind == "lstm")]
        rows = cell.gates * hidden
        expected = [(rows, self.input), (rows, state), (rows,), (rows,), (state, hidden)]
        expected += [(rows,), (rows,), (hidden,), (hidden,)]
        for name, shape in zip(Weights._fields, expected, strict=False):
            _require_shape(name, own.get(name, shape), shape)

        self.parts, self.kept, places = self._parts(hidden, state), 0, {}
        for name, width in self.parts.items():
            places[name] = self.kept
            self.kept += width
        activations = (*cell.activations, *[Activation("none")] * 3)[:3]
        self._fixed = pack(
            "q" + "qd" * 3 + "14q",
            ("rnn", "gru", "lstm").index(cell.kind),
            *(value for own in activations for value in (NAMES.index(own.name), own.slope)),
            *(cell.reset_after, cell.update_first, cell.flip_z),
            *(reverse, self.input, hidden, state, self.kept),
            *(places.get(name, 0) for name in _EXTRAS),
        )
        # What a layer lacks is padding, which reads as a null pointer.
        states = "PP" if cell.kind == "lstm" else "P8x"
        weights = "".join("8x" if shape is None else "P" for shape in shapes)
        self._record = Struct(f"{len(self._fixed)}s3q4P{states}{weights}P{weights}")

    def _parts(self, hidden: int, state: int) -> dict[str, int]:
        """Name the parts of a row of the reserve. The header of each kind describes the first ones.

        After those, ``masked`` is a GRU's masked state, and a ``norm`` has what ``norm.h`` keeps.
        ``g_hh`` is the gradient before the state's norm, and ``g_c`` the one after the cell's.
        """
        gates = self.cell.gates * hidden
        line = 16  # A norm's one more value would misalign the rest.
        if self.cell.kind == "rnn":
            return {"g": hidden, "h": hidden}
        if self.cell.kind == "gru":
            widths = {"g": 4 * hidden, "h": hidden}
            if "mask" in self.shapes:
                widths["masked"] = hidden
        else:
            widths = {"g": 4 * hidden, "c": hidden, "h": state}
            if "weight_hr" in self.shapes:
                widths |= {"m": hidden, "dh": state}
        if "norm_ih" in self.shapes:
            widths["norm_ih"] = gates + line
        if "norm_hh" in self.shapes:
            widths |= {"norm_hh": gates + line, "g_hh": gates}
        if "norm_c" in self.shapes:
            widths |= {"norm_c": hidden + line, "g_c": hidden}
        return widths

    def check(self, x: Tensor, sizes: list[int], initial: Sequence[Tensor]) -> None:
        """Raise unless a call's tensors have the shapes that the weights imply."""
        steps, batch = x.shape[:-1], sizes[0]
        if sum(sizes) != steps.numel() or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True):
            raise ValueError(
                f"batch sizes must be positive, never grow, and add up to the {steps.numel()} rows "
                f"of the input, but they are {sizes}"
            )
        _require_shape("the input", x.shape, (*steps, self.input))
        if "mask" in self.shapes:
            _require_shape("mask", self.shapes["mask"], (batch, self.widths[0]))
        for name, state, width in zip("hc"[: len(self.widths)], initial, self.widths, strict=True):
            _require_shape(name, state.shape, (1, batch, width))

    def run(
        self,
        job: int,
        sizes: list[int],
        reserve: Tensor,
        y: Tensor | None,
        inputs: Sequence[Tensor | None],
        gradients: Sequence[Tensor | None] = (),
        keeps: bool = True,
    ) -> None:
        """Call the library, with contiguous tensors that have the shapes that they should.

        Args:
            inputs: the input, the states and the weights.
            gradients: where to leave those of the input and the weights, if they are wanted.
        """
        counts = array("q", sizes)
        tensors = reserve, y, *inputs, *(gradients or [None] * (1 + len(self.shapes)))
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        record = self._record.pack(
            self._fixed, len(sizes), sum(sizes), keeps, counts.buffer_info()[0], *addresses
        )
        library.call("sweep", torch.bfloat16 if self._in_bfloat16 else reserve.dtype, record, job)


_cached = lru_cache(256)(Layer)


def describe(cell: Cell, weights: Weights, reverse: bool, may_round: bool = False) -> Layer:
    """Return the layer that has these weights, or raise if their shapes do not agree."""
    shapes = tuple([w if w is None else w.shape for w in weights])
    return _cached(cell, shapes, reverse, may_round and _in_bfloat16(weights.weight_hh))


def _in_bfloat16(weight: Tensor) -> bool:
    """Tell whether torch's products would be in bfloat16, and ours may gain by that."""
    if weight.shape[-1] < _WIDE:
        return False
    is_cast = torch.is_autocast_enabled("cpu") and weight.dtype != torch.float64
    return (torch.get_autocast_dtype("cpu") if is_cast else weight.dtype) == torch.bfloat16


def _require_shape(name: str, shape: tuple[int, ...], expected: tuple[int, ...]) -> None:
    if shape != expected:
        raise ValueError(f"{name} must have the shape {expected}, not {tuple(shape)}")
