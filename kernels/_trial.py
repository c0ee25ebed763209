"""Decide whether the native step may run: a CUDA build must first agree with the twin."""

import torch
from torch import Tensor

from . import _step
from ._stacked import Stacked
from ._step import TREND, Constants, Slot, Unit
from .cpu import library
from .cuda import launch


def step_is_native(like: Tensor, c: Constants) -> bool:
    """Tell whether :class:`Stacked` can step parameters of this type and device."""
    if like.dtype not in (torch.float32, torch.float64) or type(like) is not Tensor:
        return False
    if launch.serves(like):
        return launch.proven("step", like, lambda native: _trial(like, c, native))
    return like.is_cpu and library.load() is not None


def _trial(like: Tensor, c: Constants, native: bool) -> Tensor:
    """Step a block with two gates and a bias, and a lone parameter: on, and then back."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    def slot(rows: int, columns: int, adam: bool = False) -> Slot:
        mean, square = like.new_zeros(2, rows, columns)
        state = (
            mean,
            square if adam else None,
            None if adam or columns == 1 else like.new_zeros(rows),
        )
        return Slot(draw(rows, columns), *state, rows, 0.5, momentum=0.5, weight_decay=0.1)

    def unit(gates: int, *slots: Slot) -> Unit:
        trend, rows = like.new_zeros(gates, len(TREND)), slots[0].rows
        by_rows = (like.new_zeros(rows), 0.5) if gates > 1 else ()
        return Unit([*slots], trend, like.new_ones(gates), gates > 1, 1.0, *by_rows)

    units = [unit(2, slot(140, 70), slot(140, 1)), unit(1, slot(3, 5, adam=True))]
    slots, work = [slot for unit in units for slot in unit.slots], like.new_zeros(2, 70, 71)
    stacked = Stacked(units, c, {units[0]: (work, work)}, {}) if native else None
    for rate, pull in ((1.0, 1), (0.5, 1), (0.75, 2), (0.5, 2), (0.5, -2)):
        for own in slots:
            own.grad, own.rate = draw(*own.weight.shape) + pull, rate
        if stacked is None:
            _step.step(units, c, 1.0, lambda plain: plain)
        else:
            stacked.look_ahead(1.0)
            stacked.apply(1.0)
    return torch.cat([own.weight.flatten() for own in slots])
