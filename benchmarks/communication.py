"""Bytes per steady-state step: mpirun -n N python benchmarks/communication.py"""

import argparse
import os
from typing import Any

from mpi4py import MPI
from workload import Run, Shape, step_seconds

from kfac_gru.distributed import local_device


class Counting(MPI.Intracomm):
    """Adds up the payloads of the collectives, with those of its duplicates."""

    bytes = 0

    def Allreduce(self, sent: Any, received: Any, op: Any = MPI.SUM) -> None:
        Counting.bytes += len(received[0])
        super().Allreduce(sent, received, op)

    def Iallreduce(self, sent: Any, received: Any, op: Any = MPI.SUM) -> MPI.Request:
        Counting.bytes += received.nbytes
        return super().Iallreduce(sent, received, op)

    def Bcast(self, buffer: Any, root: int = 0) -> None:
        Counting.bytes += len(buffer[0])
        super().Bcast(buffer, root)


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hidden", type=int, default=512)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--placement", default="all")
args, comm = parser.parse_args(), Counting(MPI.COMM_WORLD)
os.environ["KFAC_GRU_TRANSPORT"] = "mpi"  # What NCCL carries would not be counted.

shape = Shape(length=16, batch=8, hidden=args.hidden, layers=args.layers)
run = Run.on_text(shape, "kfac", local_device(comm), comm=comm, placement=args.placement)
steps, Counting.bytes = run.skip_start(), 0
(seconds,) = step_seconds([run], steps)
gradients = sum(parameter.nbytes for parameter in run.model.parameters())
if comm.rank == 0:
    print(f"{comm.size} ranks, means over {steps} steps: {seconds * 1e3:.1f} ms")
    sent = Counting.bytes // steps
    print(f"  {sent:,} bytes, {sent / gradients:.3f} of the gradient's")
