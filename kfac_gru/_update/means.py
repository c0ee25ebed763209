"""Tell whether the weights' running means are still theirs, and exchange the two.

A parameter's entries, in its block's order, are cut into equal *spans*: a block's rows, or pieces
of a parameter that has none. Each step notes a span's ``lead``, the largest distance of an entry
from its mean. If that differs later, other code has loaded or changed the span, and its mean is
that of another model. A maximum is exact in any order and the same after a swap, so the test needs
no tolerance, and serves on any device, in either mode and after a checkpoint. It may miss an
edit that is smaller than the lead, and so within the steps' own jitter.
"""

from collections.abc import Iterable, Mapping

import torch
from torch import Tensor

from .._curvature.block import Block, as_real
from . import rounding
from .rule import State

Entry = Mapping[str, Tensor]


def spread(values: Tensor, like: Tensor) -> Tensor:
    """Give each entry of ``like`` the value of its span."""
    width = -(-like.numel() // values.numel())
    return values.reshape(-1, 1).expand(-1, width).flatten()[: like.numel()].view(like.shape)


def lead(weight: Tensor, entry: Entry) -> Tensor:
    """Return each span's lead. It is rounded to float32, so that a cast to float64 keeps it."""
    mean, known = entry["average"], entry["lead"]
    distances = (weight.to(mean) - mean).abs().where(_are_paired(weight, mean), 0).flatten()
    padded = torch.nn.functional.pad(distances, (0, -len(distances) % known.numel()))
    return padded.view(known.numel(), -1).amax(1).view(known.shape).float()


def is_replaced(weight: Tensor, entry: Entry) -> Tensor:
    """Tell for each span whether it is no longer as the last step has left it."""
    return lead(weight, entry) != entry["lead"].float()


def restart(weight: Tensor, entry: Entry, spans: Tensor) -> None:
    """Before a step changes some ``spans``, forget the means of those that were replaced."""
    replaced = is_replaced(weight, entry) & spans
    entry["average"].masked_fill_(spread(replaced, weight), 0)
    if "row_visits" in entry:  # A bias goes by its weight's.
        entry["row_visits"].masked_fill_(replaced, 0)


def note_lead(weight: Tensor, entry: Entry, spans: Tensor) -> None:
    """After that step, take those ``spans`` for the optimizer's own."""
    entry["lead"].copy_(lead(weight, entry).where(spans, entry["lead"]))


def has_mean(weight: Tensor, entry: Entry) -> Tensor:
    """Tell for each entry whether ``average`` holds its counterpart."""
    mean = entry["average"]
    return _are_paired(weight, mean) & ~spread(is_replaced(weight, entry), mean)


def _are_paired(weight: Tensor, mean: Tensor) -> Tensor:
    """If either is zero, the entry is pruned, or has not been stepped."""
    return (weight != 0).to(mean.device) & (mean != 0)


@torch.no_grad()
def swap(parameters: Iterable[Tensor], blocks: Iterable[Block], state: State) -> None:
    """Swap each entry that has a mean with it. A second call, in reverse order, undoes that."""
    arrangements = {block.weight: block.arrangement for block in blocks}
    for parameter in parameters:
        entry = state.get(parameter, {})
        if (mean := entry.get("average")) is None or not mean.numel():
            continue
        weight = as_real(parameter)
        weight = arrangements[parameter].view(weight) if parameter in arrangements else weight
        copy = rounding.copy_of(weight, entry)
        with rounding.widened(weight, copy, entry.get("previous")) as own:
            swapped, theirs = has_mean(own, entry), mean.to(own, copy=True)
            mean.copy_(own.to(mean).where(swapped, mean))
            own.copy_(theirs.where(swapped.to(own.device), own))
