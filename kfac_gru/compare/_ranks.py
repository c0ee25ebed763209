"""The processes that train together: one, or all those of an MPI communicator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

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

    def on_first(self, action: Callable[[], T]) -> T:
        """Do file work on rank 0 alone; every rank gets its result or its error."""
        outcome: Any = None
        if self.rank == 0:
            try:
                outcome = action()
            except (OSError, ValueError) as error:
                outcome = error
        result: T = self.share(outcome)
        if isinstance(result, Exception):
            raise result
        return result

    def any(self, flag: bool) -> bool:
        return flag if self.comm is None else bool(self.comm.allreduce(int(flag)))

    def synchronize(self) -> None:
        """Wait for the device and for the other ranks."""
        if self.device.type != "cpu":
            torch.accelerator.synchronize(self.device)
        if self.comm is not None:
            self.comm.Barrier()

    def average_gradients(self, parameters: Sequence[Tensor]) -> None:
        """Average the gradients in one allreduce through the host; a missing one counts as 0."""
        if self.size == 1:
            return
        trained = [p for p in parameters if p.requires_grad]
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in trained]
        local = torch.cat([grad.flatten() for grad in grads])
        host = local.to("cpu", torch.promote_types(local.dtype, torch.float32))
        total = torch.empty_like(host)
        self.comm.Allreduce(host.numpy(), total.numpy())
        means = total.to(local.device).div_(self.size).split([p.numel() for p in trained])
        for parameter, grad, mean in zip(trained, grads, means, strict=True):
            parameter.grad = grad.copy_(mean.view_as(grad))
