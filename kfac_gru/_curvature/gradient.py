"""Factors from the gradient itself, for the sites that have no rows.

A noisy gradient ``D = Σ g aᵀ`` has the covariance ``G ⊗ A``. With the roots ``L`` and ``R`` of the
two factors, ``(L D)ᵀ (L D)`` then estimates ``A``, and ``(D R) (D R)ᵀ`` estimates ``G``. This is
the iteration of KL-Shampoo. It cannot tell the factors' sizes, and gives them a mean diagonal of 1.
"""

from collections.abc import Mapping

import torch
from torch import Tensor

from .. import _constants
from ..kernels._averages import per_matrix
from .factor import Factor, diagonal
from .site import Site


def adopt(site: Site) -> None:
    """Note that a site has had a gradient and no rows. A first time, it is watched once more."""
    site.pending = not site.from_gradient
    site.take_factors_from(gradient=True)
    site.load, site.is_head = _constants.ASSUMED_ROWS, False


def fold(site: Site, grads: Mapping[Tensor, Tensor], decay: float, live: float | Tensor) -> None:
    """Fold a step's gradients into a site's averages. They are the same on every rank."""
    sums: dict[Factor, Tensor] = {}
    for block in (block for block in site.blocks if block.weight in grads):
        left, right = block.sides
        own = (p for p in (block.weight, block.bias) if p is not None and p in grads)
        grad = block.join({p: grads[p].to_dense() for p in own})
        # A square of the gradient as it is might leave the range of its type.
        grad = grad / grad.abs().amax().clamp(min=torch.finfo(grad.dtype).tiny)
        rows = right.multiply(grad, left=False).mT, left.multiply(grad, left=True)
        for side, part in zip(block.sides, rows, strict=True):
            square = part.mT @ part if len(side.factor.shape) == 3 else part.square().sum(1)
            if side.factor not in sums:
                sums[side.factor] = square.new_zeros(side.factor.shape)
            if side.index == tuple(range(side.factor.shape[0])):
                sums[side.factor] += square
            else:
                for place, gate in zip(side.index, square, strict=True):
                    sums[side.factor][place] += gate
    for factor, square in sums.items():
        level = diagonal(square).mean(1)
        average, seen = factor.running(level)
        valid = (level > 0) & (live > 0)
        rate = valid * (1 - decay * seen.to(level))
        average.lerp_((square / per_matrix(level, square)).nan_to_num_(0), per_matrix(rate, square))
        seen |= valid
        if factor.absolute is not None:  # So every input counts as one of size 1.
            factor.absolute.running(level)[0].copy_(diagonal(average))
