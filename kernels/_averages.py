"""Move running averages towards a step's sums, for all stacks of one type and device at once."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from . import _tables
from ._memory import address, is_plain, is_strided
from ._records import record

_Fold = record("Fold")


class Fold(NamedTuple):
    """Each matrix of ``average`` moves towards that of ``sums / divisor``, if its trace is finite.

    Attributes:
        traces: those of the sums over all ranks, or a single one for all matrices.
        seen: for each matrix, whether it holds anything yet. If not, it moves all the way.
        is_relative: whether to divide by the mean diagonal too, as ``traces`` gives it.
        limit: unless zero, an average whose trace is over so many times the new one starts anew,
            and is marked so in ``also_seen`` as well.
    """

    sums: Tensor
    traces: Tensor
    average: Tensor
    seen: Tensor
    divisor: float
    is_relative: bool = False
    limit: float = 0.0
    also_seen: Tensor | None = None


def diagonal(factors: Tensor) -> Tensor:
    """View the diagonals ``[k, n]`` of a stack that is dense ``[k, n, n]`` or already diagonal."""
    return factors.diagonal(dim1=1, dim2=2) if factors.dim() == 3 else factors


def per_matrix(values: Tensor, stack: Tensor) -> Tensor:
    """Shape ``values`` ``[k]`` to broadcast over ``stack``."""
    return values.view(-1, *[1] * (stack.dim() - 1))


def traces(stacks: Sequence[Tensor], kernels: bool) -> Tensor:
    """Return the traces of all matrices of ``stacks``, which are contiguous, in one vector."""
    return _traces(stacks, kernels and _tables.is_native("averages", stacks[0], _trial))


def _traces(stacks: Sequence[Tensor], native: bool) -> Tensor:
    if not native:
        return torch.cat([diagonal(stack).sum(1) for stack in stacks])
    records = [_described(stack) for stack in stacks]
    found = stacks[0].new_empty(sum(own.matrices for own in records))
    place, itemsize = found.data_ptr(), found.itemsize
    for own in records:
        own.traces, place = place, place + own.matrices * itemsize
    _tables.run("traces", ["kTraces"], records, found)
    return found


def _described(sums: Tensor, **fields: Any) -> Any:
    matrices, size, *dense = sums.shape
    return _Fold(sums=sums.data_ptr(), matrices=matrices, size=size, is_dense=len(dense), **fields)


def blend(folds: Sequence[Fold], decay: float, live: float | Tensor, kernels: bool) -> None:
    """Move the averages, unless ``live`` is a tensor that holds zero.

    An entry that is not finite counts as zero.
    """
    like = folds[0].sums
    native = kernels and _tables.is_native("averages", like, _trial)
    native = native and all(
        is_plain(own.average, like) and is_strided(own.seen, torch.bool, like.device)
        for own in folds
    )
    native = native and all(own.seen.is_contiguous() for own in folds)
    _blend(folds, decay, live.to(like) if isinstance(live, Tensor) else None, native)


def _blend(folds: Sequence[Fold], decay: float, live: Tensor | None, native: bool) -> None:
    if native:
        records = [
            _described(
                own.sums,
                traces=own.traces.data_ptr(),
                trace_stride=own.traces.dim(),
                average=own.average.data_ptr(),
                seen=own.seen.data_ptr(),
                also_seen=address(own.also_seen),
                is_relative=own.is_relative,
                divisor=own.divisor,
                limit=own.limit,
                decay=decay,
            )
            for own in folds
        ]
        _tables.run("blend", ["kForget", "kBlend", "kMarkSeen"], records, folds[0].sums, live)
        return
    counts = True if live is None else live > 0
    for own in folds:
        if own.limit and own.also_seen is not None:
            is_kept = ~((diagonal(own.average).sum(1) > own.limit * own.traces) & counts)
            own.seen.logical_and_(is_kept)
            own.also_seen.logical_and_(is_kept)
    for sums, trace, average, seen, divisor, is_relative, *_ in folds:
        level = trace / sums.shape[1]
        valid = level.isfinite() & counts
        if is_relative:
            valid &= level > torch.finfo(level.dtype).tiny
        sums = sums / (per_matrix(level * divisor, sums) if is_relative else divisor)
        rates = valid * (1 - decay * seen.to(level.dtype))
        average.lerp_(sums.nan_to_num_(0, 0, 0), per_matrix(rates, sums))
        seen.logical_or_(valid)


def _trial(like: Tensor, native: bool) -> Tensor:
    sums = torch.arange(3 * 40 * 40, device=like.device).sin().abs().view(3, 40, 40).to(like.dtype)
    stacks, average = [sums, sums[:, 0].clone()], sums.flip(0)
    average[1] *= 100
    first, second = _traces(stacks, native).split(3)
    other, (seen, also_seen) = average[:, 0].clone(), like.new_ones(2, 3, dtype=torch.bool)
    folds = [
        Fold(stacks[0], first, average, seen, 3.0, False, 10.0, also_seen),
        Fold(stacks[1], second.sum(), other, also_seen, 0.5, True),
    ]
    _blend(folds, 0.5, None, native)
    return torch.cat([average.flatten(), other.flatten(), seen, also_seen])
