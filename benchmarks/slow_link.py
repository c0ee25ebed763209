"""What a slow link adds to a step on two ranks. Run as root: python -m benchmarks.slow_link

The ranks live in two private network namespaces, joined by a link that `tc` limits. This needs
iproute2 and Open MPI.
"""

import argparse
import logging
import os
import subprocess
import sys
from contextlib import ExitStack
from functools import partial
from importlib import import_module
from logging.handlers import BufferingHandler
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from kfac_gru import KFAC
from kfac_gru.compare import Conditions, load_task, measure, measure_ranks

from .workload import Run, Shape, step_seconds

SPACES, NETWORK = ("kfac-rank0", "kfac-rank1"), "10.99.0"


def launch(args: argparse.Namespace) -> None:
    def run(command: str) -> None:
        subprocess.run(command.split(), check=True)

    with ExitStack() as stack:
        for space in SPACES:
            run(f"ip netns add {space}")
            stack.callback(run, f"ip netns delete {space}")
        run(f"ip link add wire netns {SPACES[0]} type veth peer name wire netns {SPACES[1]}")
        for rank, space in enumerate(SPACES):
            run(f"ip -n {space} address add {NETWORK}.{rank + 1}/24 dev wire")
            for device in ("lo", "wire"):
                run(f"ip -n {space} link set {device} mtu 65000 up")  # Small packets cost CPU time.
            limit = f"tbf rate {args.gigabits}gbit burst 256kb latency 100ms"
            run(f"tc -n {space} qdisc add dev wire root {limit}")
        own = [sys.executable, "-m", "benchmarks.slow_link", *sys.argv[1:]]
        first, second = (["-n", "1", "ip", "netns", "exec", space, *own] for space in SPACES)
        environment = {
            **{"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"},
            **{"OMPI_MCA_btl": "tcp,self", "OMPI_MCA_btl_tcp_if_include": "wire"},
            **{"PMIX_MCA_ptl_tcp_remote_connections": "1", "PMIX_MCA_ptl_tcp_if_include": "wire"},
            **{"GLOO_SOCKET_IFNAME": "wire", "OMP_NUM_THREADS": "1"},
        }
        command = ["ip", "netns", "exec", SPACES[0], "mpirun", *first, ":", *second]
        subprocess.run(command, env=os.environ | environment, check=True)


def root_seconds(run: Run) -> float:
    """Train through one more cycle, and return the mean step's time on roots, as it is logged."""
    logger, handler = logging.getLogger("kfac_gru"), BufferingHandler(capacity=100)
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    while len(handler.buffer) < 2:
        run.train(1)
    logger.removeHandler(handler)
    (first, _, before), (last, _, after) = (record.args for record in handler.buffer)
    return (after - before) / (last - first)


def overheads(shape: Shape, comm: Any, show: Any) -> None:
    """Time each optimizer alone and on both ranks, in turns, over one cycle between roots."""
    dist.init_process_group("gloo", f"tcp://{NETWORK}.1:29500", rank=comm.rank, world_size=2)
    runs = {"Adam alone": Run.on_text(shape, "kernels")}
    for megabytes in (25, 1):
        run = runs[f"DDP with Adam, buckets of {megabytes} MiB"] = Run.on_text(shape, "kernels")
        run.model = DistributedDataParallel(run.model, bucket_cap_mb=megabytes)
    runs["K-FAC alone"] = Run.on_text(shape, "kfac", comm=comm.Split(comm.rank))
    runs["K-FAC under MPI"] = Run.on_text(shape, "kfac", comm=comm)
    # Nothing leaves during backward where MPI serves one thread only.
    mpi = import_module("mpi4py.MPI")
    with patch.object(mpi, "Query_thread", lambda: mpi.THREAD_SINGLE):
        runs["The same with no overlap"] = Run.on_text(shape, "kfac", comm=comm)
        runs["The same with no overlap"].train(1)
    steps = max(run.skip_start() for run in runs.values())
    seconds = step_seconds([*runs.values()], steps, turn=6, between=comm.Barrier)
    for name, mean in zip(runs, seconds, strict=True):
        if "alone" in name:
            alone = mean
        line = f"{name}: {mean * 1e3:.1f} ms, {(mean - alone) * 1e3:+.1f}"
        if "Adam" not in name:
            line += f"; roots {root_seconds(runs[name]) * 1e3:.1f}"
        show(line)


def model_check(gigabits: float, comm: Any, show: Any) -> None:
    """Set the sweep's model of 200 steps on two ranks against the real thing."""

    def adamw(model: torch.nn.Module) -> torch.optim.AdamW:
        return torch.optim.AdamW(
            model.parameters(), 0.01, (0.9, 0.99), weight_decay=0.1, fused=True
        )

    text, conditions = " ".join(topics.values()), Conditions(comm=comm)
    builds = [adamw, partial(KFAC, comm=comm)]
    for hidden in (128, 256):
        one, two = (load_task("text", text=text, hidden=hidden, batch=b) for b in (16, 32))
        costs = measure_ranks(one, builds, conditions)
        real = measure(two, [(build, conditions) for build in builds])
        for name, cost, own in zip(("AdamW", "K-FAC"), costs, real, strict=True):
            model = cost.on_link(200, 2, gigabits, 5e-6)
            show(f"{name}, {hidden} units: the model says {model:.2f} s, the run {own(200):.2f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabits", type=float, default=1)
    parser.add_argument("--hidden", type=int, default=320)
    parser.add_argument("--layers", type=int, default=3)
    args = parser.parse_args()
    if "OMPI_COMM_WORLD_RANK" not in os.environ:
        launch(args)
    else:
        from mpi4py.MPI import COMM_WORLD

        say = print if COMM_WORLD.rank == 0 else len
        overheads(Shape(48, 32, args.hidden, layers=args.layers), COMM_WORLD, say)
        model_check(args.gigabits, COMM_WORLD, say)
