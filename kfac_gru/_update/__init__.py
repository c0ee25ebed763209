"""The two update rules. Each is a module with three functions.

- ``shapes(parameter, block)`` names the tensors in ``state[parameter]``.
- ``step(step, state)`` moves every parameter that has a gradient.
- ``directions(step)`` preconditions the gradients for another optimizer, with no state.
"""

from types import ModuleType

from .._recipe import Recipe
from . import default, textbook


def rule_of(recipe: Recipe) -> ModuleType:
    """Return the module of a recipe's rule."""
    return default if recipe._is_default else textbook
