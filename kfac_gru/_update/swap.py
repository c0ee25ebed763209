"""Exchange the model's weights with their running means."""

from collections.abc import Iterable

import torch
from torch import Tensor

from .._curvature.block import Block, as_real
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
            theirs, ours = mean.to(weight, copy=True), weight.to(mean, copy=True)
            swapped = (theirs != 0) & (weight != 0)
            weight.copy_(theirs.where(swapped, weight))
            mean.copy_(ours.where(swapped.to(mean.device), mean))
