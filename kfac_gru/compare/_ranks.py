"""The processes that train together: one, or all those of an MPI communicator."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

from kfac_gru.distributed import local_device
from kfac_gru.distributed._communicator import Communicator
from kfac_gru.distributed._mpi import MPICommunicator

from ._errors import SetupError

T = TypeVar("T")


class Ranks:
    """This process's device, and its ``group``, whose buffers are its own."""

    def __init__(self, device: str | torch.device, comm: Any) -> None:
        self.device = torch.device(device)
        self.group = Communicator() if comm is None else MPICommunicator(comm)
        self.rank, self.size = self.group.rank, self.group.size

    def share(self, value: T) -> T:
        """Rank 0's `value`."""
        return cast(T, self.group.gather_objects(value)[0])

    def on_all(self, action: Callable[[], T]) -> T:
        """Do work that may fail on some ranks only, and raise its error on all of them."""
        failure = None
        try:
            result = action()
        except (OSError, SetupError) as error:
            failure = error
        for reported in filter(None, self.group.gather_objects(failure)):
            raise reported
        return result

    def on_first(self, action: Callable[[], object]) -> None:
        """Do file work on rank 0 alone; every rank gets its error."""
        self.on_all(action if self.rank == 0 else tuple)

    def synchronize(self) -> None:
        """Wait for the device and for the other ranks."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        self.group.gather_objects(None)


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
