"""mpirun -n 2 python examples/05_mpi.py"""

import os
import sys

import sharded
import torch
from characters import CharacterModel

from kfac_gru import KFAC
from kfac_gru.distributed import local_device

device = local_device()  # Before MPI starts, so that it picks the network card next to this GPU.
from mpi4py import MPI  # noqa: E402

args, comm = sharded.parse(), MPI.COMM_WORLD
if comm.size == 1 and int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
    sys.exit("each task is alone in its MPI world: give srun the --mpi that your MPI needs")
torch.manual_seed(comm.rank)  # The optimizer gives all ranks the weights of rank 0.
model = CharacterModel(args.hidden, args.layers).to(device)
sharded.train(args, model, KFAC(model, comm=comm), comm.rank, comm.size)
