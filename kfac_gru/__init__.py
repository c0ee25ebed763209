"""K-FAC for PyTorch's recurrent layers: ``optimizer = KFAC(model)``."""

from pathlib import Path as _Path

# In a clone with no symbolic links, as on Windows, `kernels` and `distributed` are found beside it.
if not (_Path(__file__).parent / "kernels").is_dir():
    __path__.append(str(_Path(__file__).parents[1]))

from ._capture.fused import fuse
from ._curvature.block import Factors
from ._optimizer import KFAC
from ._preconditioner import Preconditioner
from ._recipe import Ramp, Recipe

__all__ = ["KFAC", "Factors", "Preconditioner", "Ramp", "Recipe", "fuse"]
