"""Turn the sums of one step into running averages.

With ``n`` rows over all ranks, ``A = Σ aaᵀ / n`` and ``G = n Σ ggᵀ``. Centring and normalizing are
not linear, but become so once ``n``, ``Σ g`` and the trace are known. Only those few numbers are
reduced here. Each rank then averages its own share of the matrices, which travel when roots are due.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from ._block import Site
from ._factor import Factor, diagonal, per_matrix
from ._recipe import Recipe
from .distributed._communicator import Communicator


def fold(
    sites: Sequence[Site], recipe: Recipe, group: Communicator, g_scale: float, live: Tensor
) -> list[Site]:
    """Fold this step's sums into the averages, and return the sites that had rows on any rank.

    ``g_scale`` turns this rank's ``g`` into gradients of the objective. Nothing changes where
    ``live`` is false or a sum is not finite. A single process never waits for its device here.
    """
    sites = [site for site in sites if site.rows or group.size > 1]
    moments: dict[Factor, tuple[Tensor, Tensor, Tensor]] = {}
    for site in sites:
        if g_scale == 0:
            site.clear()
        outputs = {block.gradients.factor for block in site.blocks}
        for factor in site.factors.values():
            square, total = factor.sums(site.blocks[0].weight)
            if factor in outputs and g_scale != 1:
                square.mul_(g_scale**2)
                total.mul_(g_scale)
            moments[factor] = square, total, diagonal(square).mean(1)
    counts = [float(site.rows) for site in sites]
    if group.size > 1 and sites:
        small = [tensor for _, *tensors in moments.values() for tensor in tensors]
        reduced = small[0].new_tensor(counts)
        group.sum("counts", [*small, reduced])
        counts = reduced.tolist()
    fed = [(site, rows) for site, rows in zip(sites, counts, strict=True) if rows]
    for site, rows in fed:
        outputs = {block.gradients.factor for block in site.blocks}
        for factor in site.factors.values():
            square, total, level = moments[factor]
            valid = level.isfinite() & live.to(level.device)
            if factor not in outputs:
                square.mul_(group.size / rows)
            else:
                _center(square, total, recipe.centering / rows / group.size)
                if recipe._relative:  # Each step counts alike, whatever the scale of its loss.
                    valid &= level > torch.finfo(level.dtype).tiny
                    square.div_(per_matrix(level / group.size, square))
                else:
                    square.mul_(group.size * rows)
            factor.blend(square, valid, recipe.factor_decay)
    return [site for site, _ in fed]


def _center(square: Tensor, total: Tensor, weight: float) -> None:
    if weight and square.dim() == 3:
        square.baddbmm_(total.unsqueeze(2), total.unsqueeze(1), alpha=-weight)
    elif weight:
        square.addcmul_(total, total, value=-weight)


def agree(sites: Sequence[Site], group: Communicator) -> None:
    """Replace every rank's estimate of the averages by their mean."""
    factors = [factor for site in sites for factor in site.factors.values()]
    averages = [factor.average for factor in factors if factor.average is not None]
    if group.size > 1 and averages:
        group.sum("factors", averages, symmetric=True)
        torch._foreach_div_(averages, group.size)
