"""Turn the sums of one step into running averages.

With ``n`` rows over all ranks, ``A = Σ aaᵀ / n`` and ``G = n Σ ggᵀ``. Normalizing is not linear,
but becomes so once ``n`` and the trace are known. Only those few numbers are reduced at each step.
Each rank then averages its own share of the matrices, which travel only when roots are due.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from .. import _torch
from .._recipe import Recipe
from ..distributed._communicator import Communicator
from ..kernels._moments import blend
from .factor import Factor, diagonal
from .site import Site


def fold(
    sites: Sequence[Site],
    recipe: Recipe,
    group: Communicator,
    g_scale: float,
    live: float | Tensor,
    complete: bool,
) -> None:
    """Fold this step's sums into the averages.

    ``g_scale`` turns this rank's ``g`` into gradients of the objective. Nothing changes where
    ``live`` is zero or a sum is not finite. A process with one device never waits for it here.
    Only a step that is ``complete``, with all layers watched, shows which of them are heads, and
    what part of the total trace each has.
    """
    sites = [site for site in sites if site.rows or group.size > 1]
    outputs = {block.gradients.factor for site in sites for block in site.blocks}
    sums: dict[Factor, Tensor] = {}
    for site in sites:
        if g_scale == 0:
            site.clear()
        for factor in site.moments:
            sums[factor] = factor.sums(site.blocks[0].weight)
            if factor in outputs and g_scale != 1:
                sums[factor].mul_(g_scale**2)
            if factor.trace is not None:
                factor.trace.square = diagonal(sums[factor]).sum(1, keepdim=True)
    levels = {factor: diagonal(square).mean(1) for factor, square in sums.items()}
    counts = [[*map(float, (s.rows, s.repeated, s.leads))] for s in sites]
    if group.size > 1 and sites:
        reduced = next(iter(levels.values())).new_tensor(counts)
        group.sum("counts", [*levels.values(), reduced])
        counts = reduced.tolist()
    # Traces are kept as parts of their total, which the scale of a step's loss does not change.
    traces = {f.trace: levels[f.trace] for f in sums if f.trace is not None}
    if parts := [*traces.values()]:
        total = torch.cat([part.to(parts[0]) for part in parts]).sum()
        levels |= {trace: torch.empty_like(own).copy_(total) for trace, own in traces.items()}
    alike: dict[tuple[object, bool], dict[Factor, float]] = {}
    for site, (rows, repeated, leads) in zip(sites, counts, strict=True):
        if not rows:
            continue
        site.take_factors_from(gradient=False)
        site.pending, site.load = False, round(rows - repeated)
        site.is_head = leads > 0 if complete else site.is_head
        for factor in site.factors.values():
            _forget_if_wild(factor, levels[factor] / rows, live)
        for factor in (f for f in site.moments if complete or f not in traces):
            # With relative factors each step counts alike, whatever the scale of its loss.
            relative = factor in traces or (factor in outputs and recipe._is_default)
            divisor = 1 if relative else 1 / rows if factor in outputs else rows
            kind = (sums[factor].device, sums[factor].dtype), relative
            alike.setdefault(kind, {})[factor] = divisor / group.size
    for (_, relative), divisors in alike.items():
        _blend(divisors, levels, relative, recipe.factor_decay, live)


def _forget_if_wild(factor: Factor, level: Tensor, live: float | Tensor) -> None:
    """Start anew where an average dwarfs the new rows, as after a whole batch of outliers."""
    if factor.absolute is not None and factor.wild is not None:
        average, seen = factor.running(level)
        is_kept = ~(diagonal(average).mean(1) * live > factor.wild**2 * level)
        seen &= is_kept
        factor.absolute.running(level)[1].logical_and_(is_kept)


def _blend(
    divisors: dict[Factor, float],
    levels: dict[Factor, Tensor],
    relative: bool,
    decay: float,
    live: float | Tensor,
) -> None:
    """Move the averages of factors of one type and device. All their rates are found at once."""
    level = torch.cat([levels[factor] for factor in divisors])
    valid = level.isfinite() & (live > 0)
    if relative:
        valid &= level > torch.finfo(level.dtype).tiny
    averages, flags = zip(*(factor.running(level) for factor in divisors), strict=True)
    seen, counts = torch.cat(flags), [factor.shape[0] for factor in divisors]
    rates = (valid * (1 - decay * seen.to(level.dtype))).split(counts)
    for (factor, divisor), average, rate in zip(divisors.items(), averages, rates, strict=True):
        own = levels[factor] if relative else None
        blend(average, factor.sums(level), rate, divisor, own, factor.kernels)
    _torch.each_copy_(flags, (seen | valid).split(counts))


def agree(sites: Sequence[Site], group: Communicator) -> None:
    """Replace every rank's estimate of the averages by their mean."""
    factors = [factor for site in sites for factor in site.moments]
    averages = [factor.average for factor in factors if factor.average is not None]
    if group.size > 1 and averages:
        group.sum("factors", averages, symmetric=True)
        _torch.each_div_(averages, group.size)
