"""How little a block's rows have shown so far. Until they have, it is damped and decays more."""

from .. import _constants as c
from .._recipe import Recipe
from .block import Block
from .host import Readings
from .site import Site


def doubt(site: Site, block: Block, readings: Readings, step: int) -> float:
    """Return a number that falls from 1 to 0 as rows come in, and within ``HORIZON`` steps.

    A new model should learn the strong directions first: on little data, that is its best state.
    One that is trained already has, which shows in steps that do not warm up.
    """
    left = 1 - step / c.HORIZON - step * site.load / c.EARLY_ROWS
    return left * float(readings[block].mean()) if left > 0 and block in readings else 0.0


def input_damping(site: Site, block: Block, readings: Readings, recipe: Recipe, step: int) -> float:
    """Return what is added to the recipe's damping of a dense ``A``, from 0 to 1."""
    _, width, *dense = block.inputs.factor.shape
    if not (dense and recipe._is_default):
        return 0
    # An average of too few rows has small eigenvalues only by chance.
    needed = c.ROWS_PER_INPUT * width * (1 - recipe.factor_decay) / (1 + recipe.factor_decay)
    return max(1 - site.load / needed, c.EARLY_DAMPING * doubt(site, block, readings, step))
