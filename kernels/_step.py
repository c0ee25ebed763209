"""Fill the records of the native step, and run its stages on either device."""

import ctypes
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ._memory import address
from ._records import numbering, record
from .cpu import library
from .cuda import launch

_Constants, _Input, _Part, _Item = map(record, ("Constants", "Input", "Part", "Item"))
_SUMS_BYTES, _CONTROL_BYTES = (ctypes.sizeof(record(name)) for name in ("Sums", "Control"))
_STAGES = numbering("Stage")
_RESIDENT_WARPS = 24  # On each multiprocessor, as the bounds in `step.cu` allow.
_WORDS = np.dtype([("word", np.int64, 480)])


@dataclass
class Layout:
    """One ``Part`` of ``records.h``.

    Attributes:
        parameters: its weight, and its bias if it has one.
        fields: all that is not working memory. Tensors must be plain, and keep their memory.
    """

    parameters: list[Tensor]
    fields: dict[str, Tensor | float | None]


class NativeStep:
    """Steps all parameters of one type and device, which are those of ``like``.

    A step is :meth:`read` for each parameter, and then :meth:`run`.
    """

    def __init__(
        self, layouts: Sequence[Layout], constants: Mapping[str, float], like: Tensor
    ) -> None:
        self._layouts, self._like, self._on_cuda = layouts, like, launch.serves(like)
        parameters = [parameter for layout in layouts for parameter in layout.parameters]
        self._host_inputs = (_Input * len(parameters))()
        self._input_of = dict(zip(parameters, self._host_inputs, strict=True))
        self._inputs = self._on_device(self._host_inputs)
        self._constants = self._on_device(
            _Constants(*(constants[name] for name, _ in _Constants._fields_))
        )
        self._memory: list[Tensor] = []
        self._in_use: list[Tensor] = []
        self._moving: list[Tensor] = []
        parts = [self._part(layout) for layout in layouts]
        self._parts = self._on_device((_Part * len(parts))(*parts))
        self._items = self._list_items(parts) if self._on_cuda else {}

    def _on_device(self, records: Any) -> Tensor:
        return torch.frombuffer(records, dtype=torch.uint8).to(self._like.device)

    def _allocate(self, size: int) -> int:
        self._memory.append(self._like.new_zeros(size, dtype=torch.uint8))
        return self._memory[-1].data_ptr()

    def _part(self, layout: Layout) -> Any:
        fields = {n: v for n, v in layout.fields.items() if v is not None}
        part = _Part(**{n: address(v) if isinstance(v, Tensor) else v for n, v in fields.items()})
        for name, parameter in zip(("weight", "bias"), layout.parameters, strict=False):
            offset = ctypes.addressof(self._input_of[parameter]) - ctypes.addressof(
                self._host_inputs
            )
            setattr(part, name, self._inputs.data_ptr() + offset)
        if part.length:
            part.columns = -(-part.length // part.rows)
        values, least_rows = 2**14, 24  # A CPU's products want many rows.
        if self._on_cuda:  # A gate is spread over as many warps as the GPU holds at once.
            warps = launch.multiprocessors(self._like) * _RESIDENT_WARPS
            values, least_rows = 2**8, -(-part.rows // warps)
        # A row takes a warp's width of time, however short it is.
        part.piece_rows = max(least_rows, values // max(32, part.columns))
        part.sums = self._allocate(part.gates * _pieces(part) * _SUMS_BYTES)
        part.control = self._allocate(part.gates * _CONTROL_BYTES)
        part.row_kind = self._allocate(part.gates * part.rows)
        part.row_sums = self._allocate(part.gates * part.rows * 8)
        return part

    def _list_items(self, parts: Sequence[Any]) -> dict[str, Tensor]:
        """Return what the warps of each stage take on."""
        gates = [_Item(part=i, gate=g) for i, part in enumerate(parts) for g in range(part.gates)]
        pieces = [
            _Item(part=item.part, gate=item.gate, piece=piece)
            for item in gates
            for piece in range(_pieces(parts[item.part]))
        ]
        by_gate, by_piece = (
            self._on_device((_Item * len(items))(*items)).view(len(items), -1)
            for items in (gates, pieces)
        )
        return dict.fromkeys(_STAGES, by_piece) | {"kSettle": by_gate, "kRescale": by_gate}

    def read(self, parameter: Tensor, grad: Tensor | None, group: Mapping[str, Any]) -> None:
        """Note a parameter's plain gradient, which on the CPU may be sparse by rows instead."""
        own, rate = self._input_of[parameter], group["lr"]
        own.weight, own.named, own.rate_at = parameter.data_ptr(), None, None
        own.momentum, own.weight_decay = group["momentum"], group["weight_decay"]
        if isinstance(rate, Tensor) and not rate.is_cpu and self._on_cuda:
            self._in_use.append(rate := rate.to(self._like.device, torch.float32))
            own.rate_at = rate.data_ptr()
        else:
            own.rate = float(rate)
        if grad is not None and grad.is_sparse:
            self._in_use.append(rows := grad.indices()[0].contiguous())
            own.named, own.named_count, grad = (
                rows.data_ptr(),
                len(rows),
                grad.values().contiguous(),
            )
        own.grad = address(grad)
        if grad is not None:
            self._in_use.append(grad)
            self._moving.append(parameter)

    def run(self, live: float | Tensor, multiply: Any = None) -> None:
        """Take the step. ``multiply()`` applies the roots, unless the CPU's kernel is to."""
        flag = live.to(self._like) if isinstance(live, Tensor) else None
        try:
            if self._on_cuda:
                self._send_inputs()
                self._launch(flag, "kMeasure", "kSettle", "kLookAhead")
                multiply()
                self._launch(flag, "kMeasureDirection", "kRescale", "kApply")
            elif multiply is None:
                self._call(flag, before_roots=True, after_roots=True)
            else:
                self._call(flag, before_roots=True, after_roots=False)
                multiply()
                self._call(flag, before_roots=False, after_roots=True)
            # Autograd must notice that a weight which some graph has saved is no longer the same.
            torch.autograd.graph.increment_version(self._moving)
        finally:
            self._in_use, self._moving = [], []

    def _send_inputs(self) -> None:
        content = bytes(self._host_inputs)
        with launch.kernel("write_words", self._like) as run:
            for first in range(0, len(content), _WORDS.itemsize):
                some = content[first : first + _WORDS.itemsize]
                words, count = np.frombuffer(some.ljust(_WORDS.itemsize), _WORDS), len(some) // 8
                run(count, words, self._inputs.data_ptr() + first, count)

    def _launch(self, flag: Tensor | None, *stages: str) -> None:
        with launch.kernel("step", self._like) as run:
            for stage in stages:
                items = self._items[stage]
                arguments = self._parts, self._constants, flag, _STAGES[stage], items, len(items)
                run(launch.WARP * len(items), *arguments)

    def _call(self, flag: Tensor | None, *, before_roots: bool, after_roots: bool) -> None:
        parts, constants, live = map(library.pointer, (self._parts, self._constants, flag))
        count = ctypes.c_int64(len(self._layouts))
        library.call(
            "step", self._like.dtype, parts, count, constants, live, before_roots, after_roots
        )


def _pieces(part: Any) -> int:
    return int(-(-part.rows // part.piece_rows))
