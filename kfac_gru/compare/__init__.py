"""Compare optimizers by the steps and seconds they need to reach a validation loss."""

from ._compare import compare
from ._results import Comparison
from ._sweep import sweep
from ._sweep_results import Sweep
from ._task import Task
from ._tasks import load as load_task
from ._timing import in_turns

__all__ = ["Comparison", "Sweep", "Task", "compare", "in_turns", "load_task", "sweep"]
