"""The ``torch.distributed`` back end."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ._communicator import Communicator


def in_a_world() -> bool:
    """Tell whether this process is one of several under ``torch.distributed``."""
    return dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1


def on_device(device: torch.device) -> torch.cuda.device:
    """NCCL works on the current GPU, which without ``set_device``, or in a new thread, is 0."""
    return torch.cuda.device(device if device.type == "cuda" else -1)


class TorchCommunicator(Communicator):
    """The process group of a DistributedDataParallel model, which averages its own gradients."""

    def __init__(self, group: "dist.ProcessGroup", device: torch.device) -> None:
        super().__init__()
        self._group, self._device = group, device
        self.rank = dist.get_rank(group)
        self.size = dist.get_world_size(group)
        self.transport = f"DistributedDataParallel ({group.name()})"

    def gather_objects(self, value: Any) -> list[Any]:
        values = [None] * self.size
        with on_device(self._device):
            dist.all_gather_object(values, value, group=self._group)
        return values

    def broadcast_object(self, value: Any, root: int) -> Any:
        """Return the ``value`` of rank ``root``."""
        values = [value]
        with on_device(self._device):
            dist.broadcast_object_list(values, group=self._group, group_src=root)
        return values[0]

    def _allreduce(self, purpose: str, flat: Tensor) -> None:
        dist.all_reduce(flat, group=self._group)

    def _broadcast(self, purpose: str, flat: Tensor, root: int) -> None:
        dist.broadcast(flat, group=self._group, group_src=root)
