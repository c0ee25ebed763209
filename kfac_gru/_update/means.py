"""Exchange the model's weights with their running means."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from .. import _torch
from .._curvature.block import Block, as_real
from . import rounding
from .rule import State


@torch.no_grad()
def swap_averages(parameters: Iterable[Tensor], blocks: Iterable[Block], state: State) -> None:
    """Swap each entry with its mean. A second call, in the reverse order, undoes that exactly.

    An entry stays if either is zero: it is then pruned, or has not been stepped.
    """
    arrangements = {block.weight: block.arrangement for block in blocks}
    for parameter in parameters:
        if (mean := state.get(parameter, {}).get("average")) is not None:
            weight = as_real(parameter)
            weight = arrangements[parameter].view(weight) if parameter in arrangements else weight
            copy = rounding.copy_of(weight, state[parameter])
            with rounding.widened(weight, copy, state[parameter].get("previous")) as weight:
                theirs, ours = mean.to(weight, copy=True), weight.to(mean, copy=True)
                swapped = (theirs != 0) & (weight != 0)
                weight.copy_(theirs.where(swapped, weight))
                mean.copy_(ours.where(swapped.to(mean.device), mean))


class Edits:
    """Notices weights that were replaced since the last step, as by ``load_state_dict``.

    Their mean is then that of another model. An edit that also came before the last step, such as
    a clamp, is part of the training.
    """

    def __init__(self) -> None:
        self._versions: list[int] = []
        self._around_edits: tuple[list[int], list[int]] = [], []

    def __reduce__(self) -> tuple[object, ...]:
        return Edits, ()

    def before_step(self, parameters: Sequence[Tensor]) -> None:
        self._around_edits = self._versions, [*map(_torch.version, parameters)]

    def accept(self, parameters: Sequence[Tensor]) -> None:
        """Take the weights as they are now for the optimizer's own."""
        self._versions = [*map(_torch.version, parameters)]

    def are_unusual(self, parameters: Sequence[Tensor]) -> bool:
        edited = _changed(self._versions, [*map(_torch.version, parameters)])
        return any(parameters[i].requires_grad for i in edited - _changed(*self._around_edits))


def _changed(then: list[int], now: list[int]) -> set[int]:
    return {place for place, (a, b) in enumerate(zip(then, now, strict=False)) if a != b}
