"""Recompute the roots of all blocks: damp the factors, share out the work, share back."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from .._settings import Settings
from ..distributed._communicator import Communicator
from ..distributed._placement import assign
from .block import Block, Side, Site
from .factor import diagonal, per_matrix
from .roots import inverse_roots

_BATCH_ELEMENTS = 2**23  # Equal matrices are stacked up to this size, to bound the workspace.


@dataclass(eq=False)
class _Job:
    """One root to take. ``matrix`` and ``root`` are stacks of one."""

    site: Site
    matrix: Tensor
    damping: Tensor
    power: float
    root: Tensor


def refresh(
    sites: Sequence[Site],
    recipe: Settings,
    relative: bool,
    step: int,
    group: Communicator,
    placement: str,
) -> None:
    """Give every block of ``sites`` the roots of its current averages."""
    jobs: dict[object, _Job] = {}
    needs: dict[Side, list[_Job]] = {}
    for site in sites:
        for block in site.blocks:
            for side, power, matrices, damping in _damped_sides(block, recipe, relative, step):
                # π differs from gate to gate. Without it, a shared factor has one root.
                keys = [
                    (side, gate) if recipe.pi_damping else (side.factor, index)
                    for gate, index in enumerate(side.index)
                ]
                for gate, (key, index) in enumerate(zip(keys, side.index, strict=True)):
                    if key not in jobs:
                        matrix = matrices[index : index + 1]
                        root = matrix.new_empty(matrix.shape)
                        jobs[key] = _Job(site, matrix, damping[gate], power, root)
                needs[side] = [jobs[key] for key in (keys[:1] if len(set(keys)) == 1 else keys)]
    _run(list(jobs.values()), recipe.method, group, placement)
    for side, needed in needs.items():
        roots = torch.cat([job.root for job in needed])
        if roots.sum().isfinite():
            side.roots = roots
        else:
            warnings.warn(
                f"no root of {side.factor.name} was found; the last one stays", stacklevel=2
            )


def _damped_sides(
    block: Block, recipe: Settings, relative: bool, step: int
) -> list[tuple[Side, float, Tensor, Tensor]]:
    """Return each side that has a root, with its power, its stack and each gate's damping."""
    a, g = block.inputs.factor.average, block.gradients.factor.average
    if a is None or g is None:
        return []
    if block.bias is not None and not recipe.precondition_bias:
        a = a[:, :-1, :-1] if a.dim() == 3 else a[:, :-1]
    level_a, level_g = diagonal(a).mean(1), diagonal(g).mean(1)
    if relative:
        a, g = (m / per_matrix(s.where(s > 0, 1), m) for m, s in ((a, level_a), (g, level_g)))
    pi = a.new_ones(len(block.names))
    if recipe.pi_damping and not relative:
        ratio = level_a[list(block.inputs.index)] / level_g[list(block.gradients.index)]
        pi = torch.where(ratio.isfinite() & (ratio > 0), ratio.sqrt(), pi)
    sides = [
        (block.inputs, recipe.input_power, a, recipe._at("input_damping", step) * pi),
        (block.gradients, recipe.gradient_power, g, recipe._at("gradient_damping", step) / pi),
    ]
    return [side for side in sides if side[1]]


def _run(jobs: list[_Job], method: str, group: Communicator, placement: str) -> None:
    costs = [
        job.matrix.numel() * (job.matrix.shape[1] if job.matrix.dim() == 3 else 1) for job in jobs
    ]
    owners = assign(placement, costs, [job.site.layer for job in jobs], group.size)
    alike: dict[object, list[_Job]] = {}
    for job, owner in zip(jobs, owners, strict=True):
        if owner == group.rank:
            matrix = job.matrix
            alike.setdefault((matrix.shape, matrix.dtype, matrix.device, job.power), []).append(job)
    for same in alike.values():
        size = max(1, _BATCH_ELEMENTS // same[0].matrix.numel())
        for start in range(0, len(same), size):
            batch = same[start : start + size]
            stack = torch.cat([job.matrix for job in batch])
            damping = torch.stack([job.damping for job in batch])
            roots = inverse_roots(stack, damping, batch[0].power, method)
            for job, root in zip(batch, roots, strict=True):
                job.root.copy_(root)
    group.share("roots", [job.root for job in jobs], owners, symmetric=True)
