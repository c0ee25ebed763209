"""Compare optimizers by the steps and seconds they need to reach a validation loss."""

from ._compare import compare
from ._results import Comparison
from ._task import Task

__all__ = ["Comparison", "Task", "compare"]
