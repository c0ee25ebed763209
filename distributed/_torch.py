"""The ``torch.distributed`` back end."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from ._communicator import Communicator


class TorchCommunicator(Communicator):
    """The process group of a DistributedDataParallel model, which averages its own gradients."""

    def __init__(self, group: "dist.ProcessGroup") -> None:
        super().__init__()
        self._group = group
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        dist.all_gather_object(values, value, group=self._group)
        return values

    def _allreduce(self, purpose: str, flat: Tensor) -> None:
        dist.all_reduce(flat, group=self._group)

    def _broadcast(self, purpose: str, flat: Tensor, root: int) -> None:
        dist.broadcast(flat, dist.get_global_rank(self._group, root), group=self._group)
