"""Compare optimizers by the steps and seconds they need to reach a validation loss."""

from ._averaging import Averaging
from ._compare import compare
from ._results import Comparison
from ._sweep import sweep
from ._sweep_results import Sweep
from ._task import Task
from ._tasks import load as load_task
from ._timing import in_turns, measure
from ._traffic import measure_ranks
from ._train import Conditions, train

__all__ = ["Comparison", "Sweep", "Task", "compare", "load_task", "sweep"]
__all__ += ["Averaging", "Conditions", "in_turns", "measure", "measure_ranks", "train"]  # Parts.
