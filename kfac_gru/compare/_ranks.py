"""The processes that train together: one, or all those of an MPI communicator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

from kfac_gru.distributed import local_device
from kfac_gru.distributed._mpi import MPICommunicator
from kfac_gru.distributed._replicas import average_gradients

from ._errors import SetupError

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """This process's device and, if it is not alone, its mpi4py communicator."""

    device: torch.device = field(default_factory=lambda: torch.device("cpu"))
    comm: Any = None

    @property
    def rank(self) -> int:
        return 0 if self.comm is None else int(self.comm.Get_rank())

    @property
    def size(self) -> int:
        return 1 if self.comm is None else int(self.comm.Get_size())

    def share(self, value: T) -> T:
        """Rank 0's `value`."""
        return value if self.comm is None else self.comm.bcast(value)

    def on_all(self, action: Callable[[], T]) -> T:
        """Do work that may fail on some ranks only, and raise its error on all of them."""
        if self.comm is None:
            return action()
        failure = None
        try:
            result = action()
        except (OSError, SetupError) as error:
            failure = error
        for reported in self.comm.allgather(failure):
            if reported is not None:
                raise reported
        return result

    def on_first(self, action: Callable[[], T]) -> T:
        """Do file work on rank 0 alone; every rank gets its result or its error."""
        return cast(T, self.share(self.on_all(action if self.rank == 0 else lambda: None)))

    def any(self, flag: bool) -> bool:
        return flag if self.comm is None else bool(self.comm.allreduce(int(flag)))

    def synchronize(self) -> None:
        """Wait for the device and for the other ranks."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        if self.comm is not None:
            self.comm.Barrier()

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average a rival's gradients with the very code that K-FAC uses."""
        if self.size > 1:
            average_gradients(self._group, parameters, weight=1.0, step=0)

    @cached_property
    def _group(self) -> MPICommunicator:
        return MPICommunicator(self.comm)


def choose_device(device: str | torch.device | None, comm: Any) -> torch.device:
    """The named device, or else this rank's GPU if there is one."""
    if device is not None:
        try:
            chosen = torch.device(device)
            torch.zeros(1, device=chosen).item()
        except (RuntimeError, AssertionError, ImportError) as error:
            reason = str(error).splitlines()[0]
            raise SetupError(f"cannot use device '{device}': {reason}") from error
        if chosen != torch.device("cuda"):
            return chosen
    if not torch.cuda.is_available():
        return torch.device("cpu")
    if comm is None:
        return torch.device("cuda", torch.cuda.current_device())
    return local_device(comm)
