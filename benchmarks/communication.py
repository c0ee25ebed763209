"""Bytes and time per steady-state step: mpirun -n N python benchmarks/communication.py"""

import argparse

from mpi4py import MPI
from workload import STEADY, Run, Shape

from kfac_gru.distributed import local_device

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--hidden", type=int, default=512)
parser.add_argument("--layers", type=int, default=2)
parser.add_argument("--placement", default="all")
args, comm = parser.parse_args(), MPI.COMM_WORLD

shape = Shape(length=16, batch=8, hidden=args.hidden, layers=args.layers)
run = Run(shape, True, local_device(comm), comm=comm, placement=args.placement)
engine, steps = run.optimizer._engine, STEADY["inverse_interval"]
run.seconds(1)
engine.group.traffic.clear()
engine.seconds["roots"] = 0.0
total = run.seconds(steps)

if comm.rank == 0:
    traffic = engine.group.traffic
    print(f"{comm.size} ranks, means over {steps} steps on rank 0: {total / steps * 1e3:.1f} ms")
    for purpose, sent in traffic.items():
        print(f"  {purpose}: {sent.bytes // steps:,} bytes, {sent.seconds / steps * 1e3:.2f} ms")
    sharing = sum(traffic[name].seconds for name in ("factors", "roots") if name in traffic)
    print(f"  taking roots: {(engine.seconds['roots'] - sharing) / steps * 1e3:.2f} ms")
    if traffic:
        gradients = traffic["gradients"].bytes
        others = sum(sent.bytes for sent in traffic.values()) - gradients
        print(f"  all but gradients: {others / gradients:.1%} of the gradients' bytes")
