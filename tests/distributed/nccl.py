"""One rank for each GPU under NCCL, or a rehearsal: python -m tests.distributed.nccl BACKEND"""

import os
import sys
from unittest.mock import patch

import torch
import torch.distributed as dist

from kfac_gru import KFAC
from kfac_gru._step import ranks
from kfac_gru.distributed._process_group import TorchCommunicator

from .. import loops

rank = int(os.environ["LOCAL_RANK"])
device = torch.device("cuda", rank) if sys.argv[1] == "nccl" else torch.device("cpu")
dist.init_process_group(sys.argv[1])
size = dist.get_world_size()


class Counted(TorchCommunicator):
    """Notes its collectives. One rank would make none, so it has a twin with the same batches."""

    def __init__(self, group, device):
        super().__init__(group, device)
        self.copies = 2 if self.size == 1 else 1
        self.size *= self.copies

    def gather_objects(self, value):
        with patch.object(self, "size", size):
            return super().gather_objects(value) * self.copies

    def _allreduce(self, purpose, flat):
        purposes.add(purpose)
        super()._allreduce(purpose, flat.mul_(self.copies))

    def _broadcast(self, purpose, flat, root):
        purposes.add(purpose)
        super()._broadcast(purpose, flat, root)


model, alone = (loops.new_model().to(device) for _ in range(2))
wrapped, purposes = torch.nn.parallel.DistributedDataParallel(model), set()
with patch.object(ranks, "TorchCommunicator", Counted):
    optimizer = KFAC(wrapped, placement="all" if size > 1 else "root", share_preconditioning=True)
loops.run(wrapped, optimizer, range(6), lambda m, words: loops.backward(m, words.chunk(size)[rank]))
# The twin doubles the rows, so one process is given each batch twice.
copies = optimizer._engine.group.copies
loops.run(alone, KFAC(alone), range(6), lambda m, words: loops.backward(m, words.repeat(copies, 1)))
loops.assert_same(model, alone)
print(" ".join(["collectives:", *sorted(purposes)]))
dist.destroy_process_group()
