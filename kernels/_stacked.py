"""The tables through which ``step.h`` reaches all parameters, and its calls on either device."""

import struct
from collections.abc import Mapping, Sequence
from ctypes import c_int64

import numpy as np
import torch
from torch import Tensor

from ._plain import address
from ._step import Constants, Slot, Unit
from .cpu import library
from .cuda import launch

_CHANGING, _FIXED = struct.Struct("3Q3d"), struct.Struct("6Q2q3d")  # The two parts of a Slot.
_SLOT = _CHANGING.size + _FIXED.size
_WORDS = np.dtype([("word", np.int64, 480)])
_PIECE_VALUES = {"cpu": 2**14, "cuda": 2**12}
_BEFORE_ROOTS, _AFTER_ROOTS = range(4), range(4, 6)


class Stacked:
    """Steps ``units`` natively, as :func:`._step.step` does.

    The units' trends and gains become views of two arrays. Every tensor of a slot must be plain.

    Args:
        work: for each unit with a block, its matrices before and after the roots.
        thin: where the CPU's kernel is to apply a unit's only root, a right ``I − VᵀV``, its ``V``
            as ``[gates or 1, rank, columns]``.
    """

    def __init__(
        self,
        units: Sequence[Unit],
        c: Constants,
        work: Mapping[Unit, tuple[Tensor, Tensor]],
        thin: Mapping[Unit, Tensor],
    ) -> None:
        self._slots = [slot for unit in units for slot in unit.slots]
        self._values = sum(slot.mean.numel() for slot in self._slots)
        self._trend = like = torch.cat([unit.trend for unit in units])
        gain, gates = torch.cat([unit.gain for unit in units]), [unit.gates for unit in units]
        for unit, *views in zip(units, like.split(gates), gain.split(gates), strict=True):
            unit.trend, unit.gain = views
        self._on_cuda = launch.serves(like)
        *tables, flags = _cut(units, work, _PIECE_VALUES[like.device.type])
        self._counts = [len(table) for table in tables]
        self._bytes = bytearray(
            b"".join(
                bytes(_CHANGING.size) + _fixed(unit, slot, work.get(unit))
                for unit in units
                for slot in unit.slots
            )
        )
        self._table = self._to_device(self._bytes)
        self._verdicts = like.new_zeros(len(like), 8)
        self._arrays = [
            *(torch.tensor(table, dtype=torch.int64, device=like.device) for table in tables),
            *(self._table, like, gain, self._verdicts, like.new_zeros(len(tables[0]), 4)),
            like.new_zeros(flags, dtype=torch.uint8),
        ]
        fields = (*self._counts, *map(address, self._arrays), *c)
        self._tables = self._to_device(bytearray(struct.pack(f"3q9Q{len(c)}d", *fields)))
        roots = [_thin(thin.get(unit), gate) for unit in units for gate in range(unit.gates)]
        self._thin = torch.tensor(roots, dtype=torch.int64, device="cpu")
        self._kept = work, thin  # The tables point into these.

    def _to_device(self, content: bytearray) -> Tensor:
        return torch.frombuffer(content, dtype=torch.int64).to(self._trend.device)

    def poll(self) -> Tensor:
        """Return the summed cosines and votes of the last step."""
        cosines, votes = self._verdicts[:, 2], self._verdicts[:, 3]
        return torch.stack([cosines @ votes, votes.sum()])

    def look_ahead(self, live: float | Tensor) -> None:
        """Read the slots' inputs, advance the state, and fill the matrices before the roots."""
        self._rates = [self._device_rate(slot) for slot in self._slots]  # Alive until `apply`.
        changing = [
            _CHANGING.pack(
                slot.weight.data_ptr(),
                address(slot.grad),
                address(rate),
                float(slot.rate) if rate is None else 0.0,
                slot.momentum,
                slot.weight_decay,
            )
            for slot, rate in zip(self._slots, self._rates, strict=True)
        ]
        if self._on_cuda:
            self._send(changing)
        else:
            for place, words in enumerate(changing):
                self._bytes[place * _SLOT : place * _SLOT + _CHANGING.size] = words
        self._run(_BEFORE_ROOTS, live)

    def apply(self, live: float | Tensor) -> None:
        """Move the weights along the matrices after the roots."""
        self._run(_AFTER_ROOTS, live)
        # Autograd must notice that a weight which some graph has saved is no longer the same.
        torch.autograd.graph.increment_version(
            [s.weight for s in self._slots if s.grad is not None]
        )

    def _device_rate(self, slot: Slot) -> Tensor | None:
        rate = slot.rate
        if isinstance(rate, Tensor) and not rate.is_cpu and self._on_cuda:
            return rate.to(self._trend.device, torch.float32)
        return None

    def _send(self, changing: list[bytes]) -> None:
        most, words = _WORDS.itemsize // _CHANGING.size, _CHANGING.size // 8
        with launch.kernel("write_slots", self._trend) as run:
            for first in range(0, len(changing), most):
                part = changing[first : first + most]
                argument = np.frombuffer(b"".join(part).ljust(_WORDS.itemsize, b"\0"), _WORDS)
                place = self._table.data_ptr() + first * _SLOT
                run(len(part) * words, argument, place, len(part), words, _SLOT // 8)

    def _run(self, stages: range, live: float | Tensor) -> None:
        like = self._trend
        flag = live.to(like) if isinstance(live, Tensor) else None
        if self._on_cuda:
            pieces, _, units = self._counts
            with launch.kernel("step", like) as run:
                for stage in stages:
                    run(
                        launch.WARP * (units if stage in (1, 2) else pieces),
                        self._tables,
                        flag,
                        stage,
                    )
        else:
            places = map(library.pointer, (self._tables, self._thin, flag))
            numbers = stages.start, stages.stop, c_int64(self._values)
            library.call("step", like.dtype, *places, *numbers)


def _thin(v: Tensor | None, gate: int) -> tuple[int, int]:
    return (0, 0) if v is None else (v[gate % len(v)].data_ptr(), v.shape[1])


def _fixed(unit: Unit, slot: Slot, work: tuple[Tensor, Tensor] | None) -> bytes:
    columns = slot.mean.numel() // slot.rows
    places, stride = [0, 0], 0
    if work is not None:
        stride = work[0].shape[2]
        column = 0 if slot is unit.slots[0] else stride - 1
        places = [matrices.data_ptr() + column * matrices.itemsize for matrices in work]
    state = map(address, (slot.mean, slot.square, slot.visited, unit.row_square))
    return _FIXED.pack(*state, *places, stride, columns, slot.scale, unit.shrinkage, unit.row_power)


def _cut(
    units: Sequence[Unit], work: Mapping[Unit, tuple[Tensor, Tensor]], values: int
) -> tuple[list[tuple[int, ...]], list[tuple[int, ...]], list[tuple[int, ...]], int]:
    """Return the pieces, gates and units of ``step.h``, and how many rows there are."""
    pieces: list[tuple[int, ...]] = []
    gates: list[tuple[int, ...]] = []
    table: list[tuple[int, ...]] = []
    first_slot = flags = 0
    for unit in units:
        table.append((first_slot, len(gates), unit.gates, unit.votes))
        sizes = [(slot.rows, slot.mean.numel()) for slot in unit.slots]
        by_gate, by_row = work[unit][0].stride()[:2] if unit in work else (0, 0)
        for gate in range(unit.gates):
            first_piece = len(pieces)
            for place, (all_rows, size) in enumerate(sizes, first_slot):
                # A row takes a warp's width of time, however short it is.
                rows, most = all_rows // unit.gates, max(1, values // max(32, size // all_rows))
                for row in range(0, rows, most):
                    count, start = min(most, rows - row), gate * by_gate + row * by_row
                    pieces.append((place, len(gates), gate * rows + row, count, flags, start))
                    flags += count
            gates.append((first_piece, len(pieces) - first_piece))
        first_slot += len(unit.slots)
    return pieces, gates, table, flags
