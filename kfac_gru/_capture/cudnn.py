"""The two capture paths that read cuDNN's reserve space, and the check that guards them."""

import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .. import _torch
from .._curvature.site import CutRows
from ..kernels._layer_stack import Stack
from ..kernels._reserve import reserve_slots, unpack_reserve_space
from .recorder import Recorder, plain_arithmetic
from .recurrent import Direction, Rows
from .sweep import Sweep

_AFTER_BACKWARD = slice(2, 3), slice(0, 2), slice(5, 6)  # The slots of g_Wh, g_Wr and g_Wi, g_Rh.
_MOST_TRIALS = 8

# Relative errors that rounding stays under, TF32's included. A wrong layout gives about 1.4.
_TOLERANCE = {torch.float64: 1e-6, torch.float32: 0.03, torch.float16: 0.1, torch.bfloat16: 0.25}


class Equations(NamedTuple):
    """The ways to a GRU's rows: from its sweep alone, or with cuDNN's gates."""

    recompute: Callable[[Sweep], Rows]
    from_gates: Callable[..., Rows]


class ReserveReader:
    """Reads the rows of one cuDNN call of one GRU layer."""

    def __init__(
        self,
        recorder: Recorder,
        gru: Equations,
        reserve: Tensor,
        layout: dict[str, Any],
        setup: tuple[Any, ...],
    ) -> None:
        self._recorder, self._gru, self._layout, self._setup = recorder, gru, layout, setup
        self._reserve: Tensor | None = reserve
        self._waiting: list[Direction] = []

    @classmethod
    def attach(
        cls, recorder: Recorder, gru: Equations, stack: Stack, x: Tensor, y: Tensor
    ) -> "ReserveReader | None":
        """Return a reader if cuDNN computed ``y`` and its reserve space may be used."""
        node: Any = y.grad_fn
        if recorder.path == "recompute" or not _torch.is_cudnn_node(node):
            return None
        if (reserve := _torch.cudnn_reserve(node)) is None:
            return None
        directions, sizes = 1 + stack.bidirectional, stack.sizes()
        hidden = y.shape[-1] // directions
        rows = y.shape[:-1].numel()
        layout = {"dtype": y.dtype, "rows": rows, "hidden": hidden, "directions": directions}
        # All that may lead cuDNN to another algorithm. Lengths are told apart by doubling.
        setup = (y.device, y.dtype, x.shape[-1], hidden, directions, x.dim(), sizes[0])
        reader = cls(recorder, gru, reserve, layout, (*setup, len(sizes).bit_length()))
        node.register_hook(reader._after_backward)
        return reader

    def __call__(self, direction: Direction) -> None:
        """Just before cuDNN's backward, while the buffer holds the gates: pick a path."""
        recorder = self._recorder
        # With a retained graph, cuDNN works on a copy and the gradients never appear here.
        overwritten = not _torch.graph_is_retained()
        if (
            overwritten
            and recorder.path != "gates"
            and recorder.recipe.through_time
            and recorder.layouts.get(self._key("gradients", direction), True)
        ):
            self._waiting.append(direction)
        else:
            self._add("gates", direction)

    def _after_backward(self, *_: Any) -> None:
        waiting, self._waiting = self._waiting, []
        for direction in waiting:
            with plain_arithmetic(direction.site.blocks[0].weight):
                self._add("gradients", direction)
        if not _torch.graph_is_retained():
            self._reserve = None  # The graph's nodes can outlive their buffers.

    def _key(self, path: str, direction: Direction) -> tuple[Any, ...]:
        return path, direction.index, *self._setup

    def _add(self, path: str, direction: Direction) -> None:
        """Add rows from the buffer once its layout is proven, and recomputed ones otherwise."""
        key, layouts = self._key(path, direction), self._recorder.layouts
        rows = self._read(path, direction) if layouts.get(key, True) else None
        if key not in layouts or rows is None:
            recomputed = self._gru.recompute(direction.sweep())
            # On the gates path, g never passes through the buffer's type.
            dtype = self._layout["dtype"]
            held_in = dtype if path == "gradients" else recomputed["g"].dtype
            verdict = rows is not None and _matches(rows, recomputed, dtype, held_in)
            if verdict is False and not self._recorder.mismatched:
                self._recorder.mismatched = True
                warnings.warn(
                    "cuDNN's reserve space is not laid out as expected, so the gates are "
                    "recomputed: the result is the same, at a small cost in time",
                    stacklevel=2,
                )
            self._recorder.trials[key] += 1
            # Gradients that keep vanishing in the buffer are better recomputed in any case.
            if verdict is not None or self._recorder.trials[key] >= _MOST_TRIALS:
                layouts[key] = bool(verdict)
            if rows is None or not verdict:
                rows, path = recomputed, "recompute"
        direction.site.add(rows, direction.total, path)

    def _read(self, path: str, direction: Direction) -> CutRows | None:
        assert self._reserve is not None
        select = direction.sample.rows
        try:
            slots = reserve_slots(self._reserve, **self._layout)[0, direction.index]
        except ValueError:  # Too small a buffer.
            return None
        if path == "gradients":
            rows = direction.inputs()
            slots = (slots if select is None else slots[select]).to(rows["x"].dtype)
            return {**rows, "g": tuple(slots[:, own] for own in _AFTER_BACKWARD)}
        gates = unpack_reserve_space(
            self._reserve, **self._layout, direction=direction.index, select=select
        )
        return self._gru.from_gates(direction.sweep(), *gates)


def _matches(
    rows: CutRows, expected: Rows, dtype: torch.dtype, held_in: torch.dtype
) -> bool | None:
    """Compare ``g`` row by row, which implies an equal ``Σ g aᵀ``; ``None`` if it cannot tell."""
    wanted = expected["g"].double()
    sizes = torch.linalg.vector_norm(wanted, dim=(0, 2))
    # Gradients that vanish in the buffer's type, or overflow it, say nothing about its layout.
    limits = torch.finfo(held_in)
    if not limits.tiny < wanted.abs().max() < limits.max / 16:
        return None
    found = own if isinstance(own := rows["g"], Tensor) else torch.cat(own, 1)
    errors = torch.linalg.vector_norm(found - wanted, dim=(0, 2))
    return bool((errors <= _TOLERANCE[dtype] * (sizes + 0.01 * sizes.max())).all())
