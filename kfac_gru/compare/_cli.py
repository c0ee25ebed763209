"""The ``compare`` command."""

import os
import sys
import traceback
from argparse import ArgumentParser, ArgumentTypeError, Namespace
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
    add = parser.add_argument
    add("tasks", nargs="*", metavar="TASK", help=f"{', '.join(_tasks.HIDDEN)} (default: all)")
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


def run(args: Namespace) -> int:
    """Run the command and return its exit status."""
    ranks = Ranks()
    try:
        ranks = Ranks(comm=_communicator())
        if args.threads:
            torch.set_num_threads(args.threads)
        result = compare(
            ranks.on_all(lambda: _prepare(args)),
            args.optimizers,
            seeds=args.seeds,
            schedule=args.schedule,
            device=args.device,
            comm=ranks.comm,
            out=args.out,
            tune_only=args.tune_only,
            progress=True,
        )
        ranks.on_first(lambda: _report(result, args))
    except (SetupError, OSError) as error:
        if ranks.rank == 0:
            print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        print("interrupted; the same command resumes", file=sys.stderr)
        return 130
    except Exception:
        if ranks.comm is not None:  # The other ranks would wait for this one forever.
            traceback.print_exc()
            ranks.comm.Abort(1)
        raise
    return 0


def _communicator() -> Any:
    """The world communicator, if an MPI launcher started several processes."""
    if not any(name in os.environ for name in _LAUNCHER_VARIABLES):
        return None
    require("mpi", "mpi4py.MPI")
    from mpi4py import MPI

    return MPI.COMM_WORLD if MPI.COMM_WORLD.Get_size() > 1 else None


def _prepare(args: Namespace) -> list[Task]:
    """Load the tasks, and refuse what would otherwise fail after the training."""
    require("plot", "tqdm", "matplotlib")
    names = args.tasks or (["text"] if args.text else list(_tasks.HIDDEN))
    if args.text and "text" not in names:
        raise SetupError("--text needs the text task")
    text = read_text(args.text) if args.text else None
    sizes = {option: getattr(args, option) for option in ("cell", "hidden", "layers", "steps")}
    return [_tasks.load(name, args.data, text=text, **sizes) for name in dict.fromkeys(names)]


def _report(result: Comparison, args: Namespace) -> None:
    reports = {"table": f"{result}\n", "json": result.to_json(), "csv": result.to_csv()}
    print(reports[args.format], end="", flush=True)
    if not args.tune_only:
        for name, report in reports.items():
            (args.out / _FORMATS[name]).write_text(report, encoding="utf-8")
        result.plot(args.out)
        print(f"results and plots are in {args.out}", file=sys.stderr)
