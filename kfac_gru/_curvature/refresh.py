"""Recompute the roots of all blocks: damp the factors, share out the work, share back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .. import _constants
from .._recipe import Recipe
from ..distributed._communicator import Communicator
from ..distributed._placement import assign
from ..kernels._moments import per_matrix
from .block import Block, Side
from .cost import root_rank
from .evidence import input_damping
from .factor import diagonal
from .roots import inverse_roots, low_rank_roots
from .site import Site
from .units import input_scales, scaled

_JOB_ELEMENTS = 2**13  # Smaller matrices of one factor, such as a depthwise layer's, go together.
_BATCH_ELEMENTS = 2**23  # Equal jobs are stacked up to this size, to bound the workspace.


@dataclass(eq=False)
class _Job:
    """The roots of a stack of matrices, to be written to ``roots``."""

    site: Site
    matrices: Tensor
    damping: Tensor
    power: float
    rank: int
    roots: Tensor


def refresh(
    sites: Sequence[Site],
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
    needs: list[tuple[Side, Tensor, list[int], int]] = []
    for site, block in ((s, block) for s in sites for block in s.blocks):
        for side, power, damping in dampings(site, block, recipe, step):
            rank = root_rank(recipe, site, block, side.factor)
            if keeps_forms and block.gain is not None:
                rank = None if side.roots is None else side.rank
            if rank is None:
                side.roots, side.rank = None, 0
                continue
            # π differs from gate to gate. Without it, a shared factor has shared roots.
            key = side if recipe.pi_damping else side.factor
            if key not in results:
                matrices = rooted_matrices(side, recipe)
                matrices = matrices[list(side.index)] if recipe.pi_damping else matrices
                damping = damping if recipe.pi_damping else damping[:1].expand(len(matrices))
                results[key] = matrices.new_empty(matrices[:, : rank or None].shape)
                size = max(1, _JOB_ELEMENTS // matrices[0].numel())
                parts = (stack.split(size) for stack in (matrices, damping, results[key]))
                jobs += [_Job(site, m, d, power, rank, r) for m, d, r in zip(*parts, strict=True)]
            index = range(len(side.index)) if recipe.pi_damping else side.index
            needs.append((side, results[key], list(index)[: root_count(side, recipe)], rank))
    _run(jobs, recipe, group, placement)
    for side, stack, places, rank in needs:
        roots = stack[places]
        if not roots.sum().isfinite():
            warnings.warn(
                f"no root of {side.factor.name} was found; the last one stays", stacklevel=2
            )
            continue
        side.replace_roots(roots, rank)


def root_count(side: Side, recipe: Recipe) -> int:
    """Return how many roots a side has: one if all its gates can share it."""
    return 1 if len(set(side.index)) == 1 and not recipe.pi_damping else len(side.index)


def _without_bias(side: Side, recipe: Recipe) -> Tensor:
    stack = side.factor.average
    assert stack is not None
    if side.factor.bias and not recipe.precondition_bias:
        return stack[:, :-1, :-1] if stack.dim() == 3 else stack[:, :-1]
    return stack


def rooted_matrices(side: Side, recipe: Recipe) -> Tensor:
    """Return a side's factors in the units in which they are damped and their roots taken."""
    stack = _without_bias(side, recipe)
    if side.factor.absolute is not None:
        stack = scaled(stack, input_scales(side.factor)[:, : stack.shape[1]])
    if not recipe._is_default:
        return stack
    level = diagonal(stack).mean(1)
    return stack / per_matrix(level.where(level > 0, 1), stack)


def dampings(
    site: Site, block: Block, recipe: Recipe, step: int
) -> list[tuple[Side, float, Tensor]]:
    """Return each side that has a root, with its power and each gate's damping."""
    a, g = block.inputs, block.gradients
    if a.factor.average is None or g.factor.average is None:
        return []
    pi = a.factor.average.new_ones(len(block.names))
    if recipe.pi_damping:
        level_a, level_g = (diagonal(_without_bias(s, recipe)).mean(1) for s in (a, g))
        ratio = level_a[list(a.index)] / level_g[list(g.index)]
        pi = torch.where(ratio.isfinite() & (ratio > 0), ratio.sqrt(), pi)
    unseen = input_damping(site, block, recipe, step)
    sides = [
        (a, recipe.input_power, recipe._at("input_damping", step) * pi + unseen),
        (g, recipe.gradient_power, recipe._at("gradient_damping", step) / pi),
    ]
    return [side for side in sides if side[1]]


def _run(jobs: list[_Job], recipe: Recipe, group: Communicator, placement: str) -> None:
    costs = [job.roots.numel() * job.roots.shape[-1] ** (job.roots.dim() - 2) for job in jobs]
    owners = assign(placement, costs, [job.site.layer for job in jobs], group.size)
    alike: dict[object, list[_Job]] = {}
    for job, owner in zip(jobs, owners, strict=True):
        if owner == group.rank:
            roots = job.roots
            key = (roots.shape[1:], roots.dtype, roots.device, job.power)
            alike.setdefault(key, []).append(job)
    for same in alike.values():
        size = max(1, _BATCH_ELEMENTS // same[0].matrices.numel())
        for start in range(0, len(same), size):
            _take(same[start : start + size], recipe)
    for symmetric in (True, False):
        places = [place for place, job in enumerate(jobs) if symmetric != bool(job.rank)]
        parts, holders = [jobs[i].roots for i in places], [owners[i] for i in places]
        group.share("roots", parts, holders, symmetric=symmetric)


def _take(batch: list[_Job], recipe: Recipe) -> None:
    stack = torch.cat([job.matrices for job in batch])
    damping = torch.cat([job.damping for job in batch])
    if stack.device.type not in ("cpu", "cuda", "xpu"):  # Apple's MPS has no eigh and no float64.
        stack, damping = stack.cpu(), damping.cpu()
    power, rank = batch[0].power, batch[0].rank
    knee = _constants.KNEE if recipe._is_default else None
    if rank:
        roots = low_rank_roots(stack, damping, power, rank, knee)
    else:
        roots = inverse_roots(stack, damping, power, recipe.method, knee)
    for job, part in zip(batch, roots.split([len(job.roots) for job in batch]), strict=True):
        job.roots.copy_(part)
