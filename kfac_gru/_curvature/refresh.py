"""Recompute the roots of all blocks: damp the factors, share out the work, share back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from .. import _constants, _torch
from .._recipe import Recipe
from ..distributed._communicator import Communicator
from ..distributed._placement import assign
from . import host
from .block import Block, Side
from .cost import root_rank
from .evidence import input_damping
from .host import Array, Readings
from .roots import first_attempt, inverse_roots, low_rank_roots
from .site import Site
from .units import input_scales

_JOB_ELEMENTS = 2**13  # Ranks share out a factor's matrices, but smaller ones go together.
_BATCH_ELEMENTS = 2**23  # Equal jobs are stacked up to this size, to bound the workspace.


@dataclass(eq=False)
class _Job:
    """The roots of a stack of matrices, whose ``traces`` are known, to be written to ``roots``."""

    matrices: Tensor
    damping: Array
    traces: Array
    roots: Tensor
    power: float
    rank: int
    site: Site


def refresh(
    sites: Sequence[Site],
    readings: Readings,
    recipe: Recipe,
    step: int,
    group: Communicator,
    placement: str,
    keeps_forms: bool,
) -> None:
    """Give every block of ``sites`` the roots of its current averages.

    With ``keeps_forms``, as for a CUDA graph, the ranks no longer follow the batch.
    """
    jobs: list[_Job] = []
    results: dict[object, Tensor] = {}
    needs: list[tuple[Side, Tensor, Sequence[int], int]] = []
    for site, block in ((s, block) for s in sites for block in s.blocks):
        for side, power, damping in dampings(site, block, readings, recipe, step):
            rank = root_rank(recipe, site, block, side.factor)
            if keeps_forms and block.gain is not None:
                rank = None if side.roots is None else side.rank
            if rank is None:
                side.roots, side.rank = None, 0
                continue
            # π differs from gate to gate. Without it, a shared factor has shared roots.
            key = side if recipe.pi_damping else side.factor
            if key not in results:
                matrices, traces = rooted_matrices(side, readings, recipe)
                if recipe.pi_damping:
                    matrices, traces = _picked(matrices, side.index), traces[[*side.index]]
                else:
                    damping = damping[:1].repeat(len(traces))
                count, rows, *columns = matrices.shape
                results[key] = matrices.new_empty(count, rank or rows, *columns)
                job = _Job(matrices, damping, traces, results[key], power, rank, site)
                jobs += _cut(job, _JOB_ELEMENTS if group.size > 1 else _BATCH_ELEMENTS)
            index = range(len(side.index)) if recipe.pi_damping else side.index
            needs.append((side, results[key], index[: root_count(side, recipe)], rank))
    are_finite, stacks = _run(jobs, recipe, group, placement), [*results.values()]
    lost = set() if are_finite else {stacks[place] for place in _failed(stacks)}
    for side, stack, places, rank in needs:
        if stack in lost:
            warnings.warn(
                f"no root of {side.factor.name} was found; the last one stays", stacklevel=2
            )
        else:
            side.replace_roots(_picked(stack, places), rank)


def root_count(side: Side, recipe: Recipe) -> int:
    """Return how many roots a side has: one if all its gates can share it."""
    return 1 if len(set(side.index)) == 1 and not recipe.pi_damping else len(side.index)


def _picked(stack: Tensor, index: Sequence[int]) -> Tensor:
    """Return a copy of ``stack[index]``. To index with a list would wait for a GPU."""
    if [*index] == [*range(stack.shape[0])]:
        return stack.clone()
    return stack.index_select(0, host.send(np.array(index), stack))


def _size(side: Side, recipe: Recipe) -> int:
    return side.factor.shape[1] - (side.factor.bias and not recipe.precondition_bias)


def rooted_matrices(side: Side, readings: Readings, recipe: Recipe) -> tuple[Tensor, Array]:
    """Return a side's factors in the units in which their roots are taken, and their traces."""
    factor, stack, size = side.factor, side.factor.average, _size(side, recipe)
    assert stack is not None
    squares, is_dense = readings[factor][:, :size], len(factor.shape) == 3
    if size < factor.shape[1]:
        stack = stack[:, :size, :size] if is_dense else stack[:, :size]
    if not recipe._is_default:
        return stack, squares.sum(1)
    units = np.ones(size) if factor.absolute is None else input_scales(factor, readings)[:, :size]
    traces = (squares * units**2).sum(1, keepdims=True)
    sent = host.send(units / np.sqrt(np.where(traces > 0, traces / size, 1)), stack)
    left, right = (sent.unsqueeze(2), sent.unsqueeze(1)) if is_dense else (sent, sent)
    return (stack * left).mul_(right), np.full(len(traces), float(size))


def dampings(
    site: Site, block: Block, readings: Readings, recipe: Recipe, step: int
) -> list[tuple[Side, float, Array]]:
    """Return each side that has a root, with its power and each gate's damping."""
    a, g = block.inputs, block.gradients
    if a.factor not in readings or g.factor not in readings:
        return []
    pi = np.ones(len(block.names))
    if recipe.pi_damping:
        over, under = (readings[s.factor][[*s.index], : _size(s, recipe)].mean(1) for s in (a, g))
        pi = np.sqrt(np.divide(over, under, out=pi, where=(over > 0) & (under > 0)))
    unseen = input_damping(site, block, readings, recipe, step)
    sides = [
        (a, recipe.input_power, recipe._at("input_damping", step) * pi + unseen),
        (g, recipe.gradient_power, recipe._at("gradient_damping", step) / pi),
    ]
    return [side for side in sides if side[1]]


def _cut(job: _Job, elements: int) -> list[_Job]:
    count, stacks = len(job.traces), (job.matrices, job.damping, job.traces, job.roots)
    if (size := max(1, elements * count // job.matrices.numel())) >= count:
        return [job]
    cuts = ([stack[first : first + size] for stack in stacks] for first in range(0, count, size))
    return [_Job(*cut, job.power, job.rank, job.site) for cut in cuts]  # type: ignore[arg-type, call-arg]


def _failed(stacks: Sequence[Tensor]) -> list[int]:
    """Return the places of the stacks that are not finite."""
    sizes = host.read(_torch.each_norm(stacks, 1)) if stacks else []
    return [place for place, size in enumerate(sizes) if not size < np.inf]


def _run(jobs: list[_Job], recipe: Recipe, group: Communicator, placement: str) -> bool:
    """Take and share the roots, and tell whether all are known to be finite."""
    costs = [job.roots.numel() * job.roots.shape[-1] ** (job.roots.dim() - 2) for job in jobs]
    owners = assign(placement, costs, [job.site.layer for job in jobs], group.size)
    own = [job for job, owner in zip(jobs, owners, strict=True) if owner == group.rank]
    alike: dict[object, list[_Job]] = {}
    for job in own:
        roots = job.roots
        alike.setdefault((roots.shape[1:], roots.dtype, roots.device, job.power), []).append(job)
    for same in alike.values():
        size = max(1, _BATCH_ELEMENTS // same[0].matrices.numel())
        for start in range(0, len(same), size):
            _take(same[start : start + size], recipe, again=False)
    for place in (failed := _failed([job.roots for job in own])):
        _take([own[place]], recipe, again=True)
    for symmetric in (True, False) if group.size > 1 else ():
        places = [place for place, job in enumerate(jobs) if symmetric != bool(job.rank)]
        parts, holders = [jobs[i].roots for i in places], [owners[i] for i in places]
        group.share("roots", parts, holders, symmetric=symmetric)
    return group.size == 1 and not failed


def _take(batch: list[_Job], recipe: Recipe, again: bool) -> None:
    stack = torch.cat([job.matrices for job in batch]) if batch[1:] else batch[0].matrices
    if not (
        stack.is_cpu or stack.is_cuda or stack.is_xpu
    ):  # Apple's MPS has no eigh and no float64.
        stack = stack.cpu()
    amounts = np.concatenate([job.damping for job in batch])
    damping, power, rank = host.send(amounts, stack), batch[0].power, batch[0].rank
    knee = _constants.KNEE if recipe._is_default else None
    if rank:
        roots = low_rank_roots(stack, damping, power, rank, knee)
    elif again:
        roots = inverse_roots(stack, damping, power, recipe.method, knee)
    else:
        spectra = amounts, np.concatenate([job.traces for job in batch])
        kernels = batch[0].site.moments[0].kernels
        roots = first_attempt(stack, damping, power, recipe.method, knee, spectra, kernels)
    parts = roots.split_with_sizes([len(job.traces) for job in batch])
    for job, part in zip(batch, parts, strict=True):
        job.roots.copy_(part)
