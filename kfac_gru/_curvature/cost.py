"""Choose each side's form, and how often roots are taken, by their cost against the layers' work.

With ``N`` rows, an ``m × n`` matrix takes ``6 N m n`` operations for forward and backward. Only
shapes and row counts enter here, never a clock, so a run repeats and all ranks choose alike.
"""

import math
from collections.abc import Sequence

from .._recipe import Ramp, Recipe
from .block import Block, Side
from .factor import Factor
from .site import Site

_SMALL = 160  # Up to this width, a call costs more than its arithmetic.
_WIDEST, _WIDEST_LEFT = 2048, 1024  # Of a dense factor, unless the recipe says.
_WHOLE_ROWS = 2  # A wide side has a whole root only with so many rows for each unit.
_LEAST_RANK = 8
GRADIENT_INTERVAL = 4  # Steps between two gradients that go into factors. More gain nothing.
_ROOT_INTERVAL = Ramp(1, 141, 371)  # Unless stretched, roots then meet new statistics.
_STEP_OVERHEAD = 5e7  # The operations that fit in the time which even the smallest step takes.
_ROOT_SHARE, _LONGEST_STRETCH = 0.05, 4


def is_dense(recipe: Recipe, width: int, other: int, is_left: bool = False) -> bool:
    """Tell whether a side gets a dense factor rather than a diagonal one.

    Summing it on one step in ``k`` costs ``width / (3 k other)`` of the layer's work: up to a
    tenth when it is four times as wide as the ``other`` side, as a vocabulary is. The left
    factors of a layer's gates take twice the memory of its weight, and seldom have a root if wide.
    """
    if (widest := recipe.max_dense) is None:
        widest = _WIDEST_LEFT if is_left and recipe._is_default else _WIDEST
    lopsided = recipe._is_default and width > 4 * max(other, _SMALL)
    return width <= widest and not lopsided


def root_rank(recipe: Recipe, site: Site, block: Block, factor: Factor) -> int | None:
    """Return the rank of a factor's roots: zero for whole ones, and ``None`` for none at all.

    Applying a whole root costs ``width / 3N`` of the layer's work, and one of rank ``r`` costs
    ``2r / 3N``. The rank is a power of two, so that batches of varying size seldom change it.
    A table does no arithmetic of its own, and its root meets all its rows, however few are in use.
    A left root of any rank takes three passes over memory, which so few rows cannot repay.
    """
    width, rows = factor.shape[1], site.load
    if not recipe._is_default or len(factor.shape) == 2:
        return 0
    if block.kind == "embedding" and width > _SMALL / 2 and len(block.weight) > 2 * rows:
        return _LEAST_RANK
    if width <= max(_SMALL, rows / _WHOLE_ROWS):
        return 0
    if factor is block.sides[0].factor and rows < width:
        return None
    return 1 << (max(rows // 16, _LEAST_RANK).bit_length() - 1)


def root_interval(recipe: Recipe, sites: Sequence[Site], step: int) -> int:
    """Return the steps until the next roots: the recipe's, or else what their cost allows."""
    if recipe.inverse_interval is not None:
        return int(recipe._at("inverse_interval", step))
    blocks = [(site, block) for site in sites for block in site.blocks]
    work = sum(6 * site.load * b.weight.numel() for site, b in blocks if b.kind != "embedding")
    sides = {
        side.factor: side
        for site, block in blocks
        for side in block.sides
        if root_rank(recipe, site, block, side.factor) is not None
    }
    share = sum(map(_root_work, sides.values())) / (work + _STEP_OVERHEAD)
    stretch = math.floor(share / _ROOT_INTERVAL.end / _ROOT_SHARE)
    return int(_ROOT_INTERVAL(step)) * min(max(1, stretch), _LONGEST_STRETCH)


def _root_work(side: Side) -> float:
    """Count in operations of a matrix product; an eigendecomposition runs far slower than one."""
    count, width, *dense = side.factor.shape
    return count * width**2 * (20 * side.rank or 100 * width) if dense else 0
