"""Choose each side's form, and how often roots are taken, by their cost against the layers' work.

With ``N`` rows, an ``m × n`` matrix takes ``6 N m n`` operations for forward and backward. Only
shapes and row counts enter here, never a clock, so a run repeats and all ranks choose alike.
"""

import math
from collections.abc import Sequence

from .._settings import Settings
from .block import Block, Side
from .factor import Factor
from .site import Site

_SMALL = 160  # Up to this width, a call costs more than its arithmetic.
_LEAST_RANK = 8
_STEP_OVERHEAD = 5e7  # The operations that fit in the time which even the smallest step takes.
_ROOT_SHARE, _LONGEST_STRETCH = 0.05, 4


def is_dense(recipe: Settings, width: int, other: int, is_left: bool = False) -> bool:
    """Tell whether a side gets a dense factor rather than a diagonal one.

    Summing it on one step in ``k`` costs ``width / (3 k other)`` of the layer's work: up to a
    tenth when it is four times as wide as the ``other`` side, as a vocabulary is. The left
    factors of a layer's gates take twice the memory of its weight, and seldom have a root if wide.
    """
    if is_left and width > recipe._needs.widest_left and recipe.max_dense == Settings.max_dense:
        return False
    lopsided = recipe._needs.frugal and width > 4 * max(other, _SMALL)
    return width <= recipe.max_dense and not lopsided


def root_rank(recipe: Settings, site: Site, block: Block, factor: Factor) -> int | None:
    """Return the rank of a factor's roots: zero for whole ones, and ``None`` for none at all.

    Applying a whole root costs ``width / 3N`` of the layer's work, and one of rank ``r`` costs
    ``2r / 3N``. The rank is a power of two, so that batches of varying size seldom change it.
    A table does no arithmetic of its own, and its root meets all its rows, however few are in use.
    A left root of any rank takes three passes over memory, which so few rows cannot repay.
    Dropout on a weight adds white noise to its gradient, which any root would amplify.
    """
    width, rows = factor.shape[1], site.load
    if site.is_dropped:
        return None
    if not recipe._needs.frugal or len(factor.shape) == 2:
        return 0
    if block.kind == "embedding" and width > _SMALL / 2 and len(block.weight) > 2 * rows:
        return _LEAST_RANK
    if width <= max(_SMALL, rows / recipe._needs.whole_rows):
        return 0
    if factor is block.sides[0].factor and recipe._needs.spares_left_root(rows, width):
        return None
    return 1 << (max(rows // 16, _LEAST_RANK).bit_length() - 1)


def root_interval(recipe: Settings, sites: Sequence[Site], step: int) -> int:
    """Return the steps until the next roots: the recipe's, or longer if its default is dear."""
    interval = int(recipe._at("inverse_interval", step))
    if not recipe._needs.frugal or recipe.inverse_interval != recipe._defaults["inverse_interval"]:
        return interval
    blocks = [(site, block) for site in sites for block in site.blocks]
    work = sum(6 * site.load * b.weight.numel() for site, b in blocks if b.kind != "embedding")
    sides = {
        side.factor: side
        for site, block in blocks
        for side in block.sides
        if root_rank(recipe, site, block, side.factor) is not None
    }
    share = sum(map(_root_work, sides.values())) / (work + _STEP_OVERHEAD)
    longest = recipe._at("inverse_interval", 10**9)
    return interval * min(max(1, math.floor(share / longest / _ROOT_SHARE)), _LONGEST_STRETCH)


def _root_work(side: Side) -> float:
    """Count in operations of a matrix product; an eigendecomposition runs far slower than one."""
    count, width, *dense = side.factor.shape
    return count * width**2 * (20 * side.rank or 100 * width) if dense else 0
