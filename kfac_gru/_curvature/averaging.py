"""Turn the sums of one step into running averages.

With ``n`` rows over all ranks, ``A = Σ aaᵀ / n`` and ``G = n Σ ggᵀ``. Normalizing is not linear,
but becomes so once ``n`` and the trace are known. Only those few numbers are reduced at each step.
Each rank then averages its own share of the matrices, which travel only when roots are due.
"""

from collections.abc import Sequence

from torch import Tensor

from .. import _torch
from .._recipe import Recipe
from ..distributed._communicator import Communicator
from ..kernels._averages import Fold, blend, traces
from .factor import Factor
from .site import Site

_Tensors = dict[Factor, Tensor]


def fold(
    sites: Sequence[Site],
    recipe: Recipe,
    group: Communicator,
    g_scale: float,
    loss_scale: Tensor | None,
    live: float | Tensor,
    complete: bool,
) -> None:
    """Fold this step's sums into the averages.

    ``g_scale / loss_scale`` turns this rank's ``g`` into gradients of the objective. Nothing
    changes where ``live`` is zero or a sum is not finite. A single process never waits for a GPU
    here. Only a step that is ``complete``, with all layers watched, shows which of them are heads,
    and what part of the total trace each has.
    """
    if not (sites := [site for site in sites if site.rows or group.size > 1]):
        return
    for site in sites if g_scale == 0 else ():
        site.clear()
    sums = {factor: own for site in sites for factor, own in site.sums().items()}
    outputs = {block.gradients.factor for site in sites for block in site.blocks}
    traced = {factor.trace: factor for factor in sums if factor.trace is not None}
    kinds: dict[object, list[Factor]] = {}
    for factor in sorted(sums, key=lambda factor: factor.trace is None):
        if factor not in traced:
            kinds.setdefault((sums[factor].device, sums[factor].dtype), []).append(factor)
    kernels, vectors = next(iter(sums)).kernels, []
    for factors in kinds.values():
        _rescale([sums[factor] for factor in factors if factor in outputs], g_scale, loss_scale)
        vectors.append(traces([sums[factor] for factor in factors], kernels))
    own = _by_factor(kinds, [vector.clone() for vector in vectors] if group.size > 1 else vectors)
    sums |= {trace: own[factor].unsqueeze(1) for trace, factor in traced.items()}
    counts = [[*map(float, (s.rows, s.repeated, s.leads))] for s in sites]
    if group.size > 1:
        group.sum("counts", [*vectors, reduced := vectors[0].new_tensor(counts)])
        counts, own = reduced.tolist(), _by_factor(kinds, vectors)
    # Traces are kept as parts of their total, which the scale of a step's loss does not change.
    if traced and complete:
        lengths = (sum(f.shape[0] for f in factors if f.trace) for factors in kinds.values())
        first, *rest = (vector[:n].sum() for vector, n in zip(vectors, lengths, strict=True))
        total = sum((part.to(first) for part in rest), first)
        own |= {trace: total.to(sums[trace]) for trace in traced}
    folds: dict[Factor, Fold] = {}
    for site, (rows, repeated, leads) in zip(sites, counts, strict=True):
        if rows:
            site.take_factors_from(gradient=False)
            site.pending, site.load = False, round(rows - repeated)
            site.is_head = leads > 0 if complete else site.is_head
            for factor in filter(own.__contains__, site.moments):
                # With relative factors each step counts alike, whatever the scale of its loss.
                relative = factor in traced or (factor in outputs and recipe._is_default)
                divisor = 1 if relative else 1 / rows if factor in outputs else rows
                given = sums[factor], own[factor], *factor.running(sums[factor])
                folds[factor] = Fold(
                    *given, divisor / group.size, relative, *_outliers(factor, sums[factor], rows)
                )
    for kind in kinds:
        if alike := [f for f in folds.values() if (f.sums.device, f.sums.dtype) == kind]:
            blend(alike, recipe.factor_decay, live, kernels)


def _rescale(squares: list[Tensor], g_scale: float, loss_scale: Tensor | None) -> None:
    if squares and loss_scale is not None:
        _torch.each_div_(squares, loss_scale.to(squares[0]).reshape(()).square())
    if squares and g_scale not in (0, 1):
        _torch.each_div_(squares, g_scale**-2)


def _by_factor(kinds: dict[object, list[Factor]], vectors: list[Tensor]) -> _Tensors:
    found: _Tensors = {}
    for factors, vector in zip(kinds.values(), vectors, strict=True):
        parts = vector.split_with_sizes([factor.shape[0] for factor in factors])
        found.update(zip(factors, parts, strict=True))
    return found


def _outliers(factor: Factor, like: Tensor, rows: float) -> tuple[float, Tensor | None]:
    """An average starts anew if it dwarfs the new rows, as after a whole batch of outliers."""
    if factor.absolute is None or factor.wild is None:
        return 0.0, None
    return factor.wild**2 / rows, factor.absolute.running(like)[1]


def agree(sites: Sequence[Site], group: Communicator) -> None:
    """Replace every rank's estimate of the averages by their mean."""
    factors = [factor for site in sites for factor in site.moments]
    averages = [factor.average for factor in factors if factor.average is not None]
    if group.size > 1 and averages:
        group.sum("factors", averages, symmetric=True)
        _torch.each_div_(averages, group.size)
