"""Communication between ranks, over mpi4py or ``torch.distributed``."""

from ._mpi import local_device

__all__ = ["local_device"]
