"""torchrun --nproc-per-node 2 examples/06_ddp.py"""

import os

import sharded
import torch
import torch.distributed as dist
from characters import CharacterModel
from torch.nn.parallel import DistributedDataParallel

from kfac_gru import KFAC

args = sharded.parse()
# NCCL needs a GPU of its own for each rank.
on_gpu = torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"])
if on_gpu:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
dist.init_process_group("nccl" if on_gpu else "gloo")
torch.manual_seed(dist.get_rank())
model = CharacterModel(args.hidden, args.layers).to("cuda" if on_gpu else "cpu")
model = DistributedDataParallel(model)
sharded.train(args, model, KFAC(model), dist.get_rank(), dist.get_world_size())
dist.barrier()
dist.destroy_process_group()
