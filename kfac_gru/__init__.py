"""K-FAC for PyTorch's recurrent layers: ``optimizer = KFAC(model)``."""

from ._block import Factors
from ._optimizer import KFAC
from ._preconditioner import Preconditioner
from ._recipe import Ramp, Recipe

__all__ = ["KFAC", "Factors", "Preconditioner", "Ramp", "Recipe"]
