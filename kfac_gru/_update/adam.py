"""Adam's moments, for the parameters that have no block. Both rules step them so."""

from torch import Tensor

from .rule import Shapes


def shapes(parameter: Tensor) -> Shapes:
    """Name the state: the two means, already free of their bias, and the steps in them."""
    return {"momentum": parameter.shape, "square": parameter.shape, "steps": (1, 1, 1)}


def moments(
    grad: Tensor, state: dict[str, Tensor], betas: tuple[float, float], moves: Tensor | float
) -> tuple[Tensor, Tensor]:
    """Take in a gradient that ``steps`` has counted, and return the momentum and the RMS."""
    steps = state["steps"].reshape(())
    first, second = (((1 - beta) / (1 - beta**steps)).where(steps > 1, 1) for beta in betas)
    momentum = state["momentum"].lerp_(grad, first * moves)
    return momentum, state["square"].lerp_(grad * grad, second * moves).sqrt()
