"""One rank for each GPU under NCCL, or a rehearsal: python -m tests.distributed.nccl BACKEND"""

import os
import sys

import torch
import torch.distributed as dist

from kfac_gru import KFAC
from kfac_gru.distributed._process_group import TorchCommunicator

from .. import loops

rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank) if sys.argv[1] == "nccl" else torch.device("cpu")
dist.init_process_group(sys.argv[1])
size = dist.get_world_size()

# A group of one rank makes no collective by itself, so each kind is called here.
group, values = TorchCommunicator(dist.group.WORLD, device), torch.ones(3, device=device)
group._allreduce("test", values)
group._broadcast("test", values, 0)
assert (values.tolist(), group.gather_objects(rank)) == ([size] * 3, list(range(size)))

model, alone = (loops.new_model().to(device) for _ in range(2))
wrapped = torch.nn.parallel.DistributedDataParallel(model)
loops.run(
    wrapped, KFAC(wrapped), range(6), lambda m, words: loops.backward(m, words.chunk(size)[rank])
)
loops.assert_same(model, loops.run(alone, KFAC(alone), range(6)))
dist.destroy_process_group()
