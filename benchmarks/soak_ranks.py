"""Kill one of two MPI ranks, resume the job from its checkpoint, and compare with a whole run."""

import argparse
import os
import signal
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import torch
from soak import SHAPE
from workload import Model

from kfac_gru import KFAC

SAVES = 10


def job(file: Path, steps: int, kill_at: int) -> None:
    """One rank's part. It resumes from ``file`` if that exists."""
    from mpi4py import MPI

    comm = MPI.COMM_WORLD
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")))
    windows = text.unfold(0, SHAPE.length + 1, SHAPE.length + 1)
    torch.manual_seed(0)
    model, start = Model(SHAPE), 0
    optimizer = KFAC(model, comm=comm)
    if file.exists():
        start, weights, state = torch.load(file)
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(start + 1, steps + 1):
        if step == kill_at and comm.rank == 1:
            os.kill(os.getpid(), signal.SIGKILL)
        generator = torch.Generator().manual_seed(step * comm.size + comm.rank)
        model(
            windows[torch.randint(len(windows), (SHAPE.batch,), generator=generator)].T
        ).backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % (steps // SAVES) == 0 or step == steps:
            optimizer.flush()
            if comm.rank == 0:
                torch.save((step, model.state_dict(), optimizer.state_dict()), f"{file}.new")
                os.replace(f"{file}.new", file)  # A kill must never leave half a file.


def launch(file: Path, steps: int, kill_at: int = 0) -> int:
    options = ["--steps", steps, "--job", file, "--kill-at", kill_at]
    command = ["mpiexec", "-n", "2", sys.executable, __file__, *map(str, options)]
    return subprocess.run(command).returncode


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--job", type=Path, help=argparse.SUPPRESS)
    parser.add_argument("--kill-at", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args()
    torch.set_num_threads(1)
    if args.job:
        sys.exit(job(args.job, args.steps, args.kill_at))
    with TemporaryDirectory() as folder:
        cut, whole, kill_at = Path(folder, "cut.pt"), Path(folder, "whole.pt"), args.steps * 5 // 9
        if launch(cut, args.steps, kill_at) == 0:
            sys.exit("the job outlived its killed rank")
        if not cut.exists():
            sys.exit("the job failed before its first checkpoint")
        print(f"killed at step {kill_at}; resuming from step {torch.load(cut)[0]}", flush=True)
        if launch(cut, args.steps) or launch(whole, args.steps):
            sys.exit("a job failed")
        torch.testing.assert_close(torch.load(cut)[:2], torch.load(whole)[:2], rtol=0, atol=0)
        print(f"after {args.steps} steps, the weights equal those of a whole run bit for bit")
