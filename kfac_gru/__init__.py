"""K-FAC for PyTorch's recurrent layers: ``optimizer = KFAC(model)``."""

from ._capture.fused import fuse
from ._curvature.block import Factors
from ._optimizer import KFAC
from ._preconditioner import Preconditioner
from ._recipe import Recipe
from ._settings import Ramp

__all__ = ["KFAC", "Factors", "Preconditioner", "Ramp", "Recipe", "fuse"]
