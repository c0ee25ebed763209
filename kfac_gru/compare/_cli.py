"""The ``compare`` command."""

import inspect
import os
import pkgutil
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from . import _tasks
from ._compare import compare
from ._errors import SetupError, require
from ._files import read_text
from ._models import CELLS
from ._optimizers import NAMES
from ._ranks import Ranks
from ._results import Comparison
from ._sweep import sweep
from ._sweep_results import Sweep
from ._task import Task
from ._train import SCHEDULES

_FORMATS = {"table": "results.md", "json": "results.json", "csv": "results.csv"}
# Set by the launchers of Open MPI, of MPICH and Intel MPI, and by PMIx launchers such as srun.
_LAUNCHER_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentTypeError(f"expected a positive whole number, got '{text}'")
    return int(text)


def add_arguments(parser: ArgumentParser) -> None:
    add, built_in = parser.add_argument, ", ".join(_tasks.HIDDEN)
    add("tasks", nargs="*", metavar="TASK", help=f"{built_in} (default: all), or MODULE:FUNCTION")
    add(
        "--optimizers",
        nargs="+",
        default=NAMES,
        metavar="NAME",
        help=f"{', '.join(NAMES)} (default: all; adamw always runs)",
    )
    add("--seeds", type=positive, default=3, help="seeds to measure (default: 3)")
    add("--steps", type=positive, help="the full budget (default: the task's)")
    add("--hidden", type=positive, help="hidden size (default: the task's)")
    add("--layers", type=positive, default=1, help="recurrent layers (default: 1)")
    add("--cell", choices=CELLS, default="gru", help="recurrent layer (default: gru)")
    add("--schedule", choices=SCHEDULES, default="linear", help="rate schedule (default: linear)")
    add("--device", help="such as cpu or cuda:1 (default: a GPU if there is one)")
    add("--threads", type=positive, help="CPU threads for each rank (default: torch's)")
    add("--data", type=Path, metavar="DIR", help="folder of data sets (default: download them)")
    add("--text", type=Path, metavar="FILE", help="your own UTF-8 text, for the text task")
    add(
        "--out",
        type=Path,
        default=Path("out/compare"),
        metavar="DIR",
        help="folder for the journal, results and plots (default: out/compare)",
    )
    add("--format", choices=_FORMATS, default="table", help="what to print (default: table)")
    add("--tune-only", action="store_true", help="stop after the rate grids")
    add("--batches", type=positive, nargs="+", metavar="N", help="sweep over these batch sizes")
    add("--link", type=float, metavar="GBITS", help="in a sweep, model 1 to 256 ranks on this link")
    add("--latency", type=float, default=5, help="microseconds a message on that link (default: 5)")


def run(args: Namespace) -> int:
    """Run the command and return its exit status."""
    ranks = Ranks("cpu", None)
    try:
        ranks = Ranks("cpu", comm := _communicator())  # Any other exception now ends all ranks.
        if args.threads:
            torch.set_num_threads(args.threads)
        builders = ranks.on_all(lambda: _prepare(args))
        shared = {name: getattr(args, name) for name in ("seeds", "schedule", "device", "out")}
        shared |= {"optimizers": args.optimizers, "comm": comm, "progress": True}
        result: Comparison | Sweep
        if args.batches:
            link = {"gigabits": args.link, "latency": args.latency * 1e-6}
            result = sweep(builders, args.batches, **shared, **link)
        else:
            tasks = ranks.on_all(lambda: [build() for build in builders])
            result = compare(tasks, tune_only=args.tune_only, **shared)
        ranks.on_first(lambda: _report(result, args))
    except (SetupError, OSError) as error:
        if ranks.rank == 0:
            print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return 130
    return 0


def _communicator() -> Any:
    """The world communicator, if an MPI launcher started several processes."""
    if not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        return None
    require("mpi", "mpi4py.MPI")
    from mpi4py import MPI

    return MPI.COMM_WORLD if MPI.COMM_WORLD.Get_size() > 1 else None


def _prepare(args: Namespace) -> list[Callable[..., Task]]:
    """Return what builds each task, and refuse what would otherwise fail after the training."""
    require("plot", "tqdm", "matplotlib")
    names = args.tasks or (["text"] if args.text else list(_tasks.HIDDEN))
    if args.text and "text" not in names:
        raise SetupError("--text needs the text task")
    if args.link is not None and not args.batches:
        raise SetupError("--link needs --batches")
    if args.tune_only and args.batches:
        raise SetupError("a sweep tunes as it measures: leave out --tune-only")
    text = read_text(args.text) if args.text else None
    sizes = {option: getattr(args, option) for option in ("cell", "hidden", "layers", "steps")}
    return [
        partial(_own_task, name, args.steps)
        if ":" in name
        else partial(_tasks.load, name, args.data, text=text, **sizes)
        for name in dict.fromkeys(names)
    ]


def _own_task(name: str, steps: int | None, **batch: int) -> Task:
    """Call the user's function ``module:function``, whose module may be in the current folder."""
    sys.path += {""} - set(sys.path)
    try:
        build = pkgutil.resolve_name(name)
        inspect.signature(build).bind(**batch)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise SetupError(f"cannot use '{name}' as a task: {error}") from error
    if not isinstance(task := build(**batch), Task):
        raise SetupError(f"'{name}' must return a Task, and gave {type(task).__name__}")
    return replace(task, steps=steps or task.steps)


def _report(result: Comparison | Sweep, args: Namespace) -> None:
    reports = {"table": f"{result}\n", "json": result.to_json(), "csv": result.to_csv()}
    print(reports[args.format], end="", flush=True)
    if not args.tune_only:
        for name, report in reports.items():
            (args.out / _FORMATS[name]).write_text(report, encoding="utf-8")
        result.plot(args.out)
        print(f"results and plots are in {args.out}", file=sys.stderr)
