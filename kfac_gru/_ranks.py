"""An optimizer's place among the ranks of a job, and what it does to keep the replicas equal."""

import warnings
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import _torch
from ._checks import require_choice, require_number
from ._discovery import find_wrapper
from ._plan import Plan
from .distributed import _drift, _replicas
from .distributed._communicator import Communicator
from .distributed._join import Joining, Stateful
from .distributed._mpi import MPICommunicator
from .distributed._placement import PLACEMENTS
from .distributed._process_group import TorchCommunicator, in_a_world


class Ranks:
    """MPI's ranks, those of a DistributedDataParallel wrapper, or a single process.

    Attributes:
        settled: whether the first step has come. Until then a wrapper may still be put on.
        share: this rank's part of the gradient, once that is averaged.
    """

    def __init__(self, comm: Any, placement: str, share_preconditioning: bool) -> None:
        require_choice("placement", placement, PLACEMENTS)
        self.placement, self.share_preconditioning = placement, share_preconditioning
        self.group = Communicator() if comm is None else MPICommunicator(comm)
        self.ddp: DistributedDataParallel | None = None
        self.settled = False
        self.share: float | None = None
        self._joining: Joining | None = None
        self._bystander: _drift.Bystander | None = None
        self._agreed: set[Tensor] = set()
        self._norms: list[nn.Module] = []
        self._had_batch = True

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the process group. A copy finds its own wrapper, if any, at its first step."""
        group = self.group if self.ddp is None else Communicator()
        return vars(self) | {"group": group, "ddp": None, "_joining": None, "settled": False}

    def connect(self, owner: Stateful, plan: Plan, model: nn.Module | None = None) -> bool:
        """Look for a wrapper around the parameters, and tell if one is new. Collective."""
        if self.ddp is not None:
            return False
        inside = plan.modules if model is None else model.modules()
        ddp = next((m for m in inside if isinstance(m, DistributedDataParallel)), None)
        if isinstance(self.group, MPICommunicator):
            if ddp is not None:
                raise ValueError(
                    "a DistributedDataParallel model has its own ranks: leave comm out"
                )
        elif (ddp := ddp or (find_wrapper(plan.parameters) if in_a_world() else None)) is not None:
            self.ddp, self.group = ddp, TorchCommunicator(ddp.process_group, ddp.device)
            self._joining = Joining.enrol(owner, ddp)
        return self.ddp is not None

    def settle(self, owner: Stateful, plan: Plan) -> bool:
        """Look for a wrapper a last time, as :meth:`connect` does. Collective."""
        self.settled = True
        if found := self.connect(owner, plan):
            assert self.ddp is not None
            if _torch.is_joining(self.ddp):
                raise RuntimeError(
                    "join() began before the optimizer knew the DistributedDataParallel wrapper: "
                    "wrap the model first, then build the optimizer"
                )
        alone = self.ddp is None and not isinstance(self.group, MPICommunicator)
        self._bystander = _drift.Bystander() if alone and in_a_world() else None
        if alone and not in_a_world() and (size := _drift.mpi_world_size()) > 1:
            warnings.warn(
                f"this is one of {size} MPI ranks, but the optimizer has no comm. If they train "
                "one model, their replicas will drift apart even with averaged gradients: pass "
                "comm=MPI.COMM_WORLD. If each trains its own, pass comm=MPI.COMM_SELF",
                stacklevel=2,
            )
        return found

    def synchronize(self, plan: Plan, settings: Sequence[str]) -> None:
        """Compare the ranks' plans. Under MPI, give new tensors rank 0's values. Collective."""
        if self.group.size == 1:
            return
        tensors = {name: p for p, name in plan.names.items() if p not in self._agreed}
        for module, path in () if self._agreed else plan.modules.items():
            tensors |= module.named_buffers(path, recurse=False)
        lines = [
            f"placement={self.placement}",
            f"share_preconditioning={self.share_preconditioning}",
            *settings,
            *(plan.names[p] + _replicas.IN_GROUPS for p in plan.parameters),
            *(f"the block {block.names[0]}" for site in plan.sites for block in site.blocks),
        ]
        # ZeRO's shards may lie in different submodules, so the groups would not be compared first.
        _replicas.synchronize(self.group, tensors, lines)
        self._agreed = set(plan.names)
        self._norms = [m for m in plan.modules if hasattr(m, "track_running_stats")]

    def average_gradients(self, parameters: Sequence[Tensor], weight: float, step: int) -> None:
        """Average the gradients over MPI ranks. Collective."""
        require_number("weight", weight)
        if self.group.owns_gradients:
            self._had_batch = weight > 0 and any(p.grad is not None for p in parameters)
            self.share = _replicas.average_gradients(self.group, parameters, weight, step)
        elif self.group.size > 1 and weight != 1:
            raise ValueError("DistributedDataParallel weighs ranks equally: scale the loss instead")

    def begin_step(self, plan: Plan, step: int) -> None:
        """Do for MPI what DistributedDataParallel does by itself. Collective."""
        if self._bystander is not None and plan.captures and in_a_world():
            self._bystander.check(plan.parameters)
        if self.group.owns_gradients:
            if self.share is None:
                self.average_gradients(plan.parameters, 1.0, step)
            if buffers := [b for module in self._norms for b in module.buffers(recurse=False)]:
                _replicas.share_buffers(self.group, buffers, self._had_batch)

    def deserted(self) -> bool:
        """Tell whether a rank has left the loop of a ``join()``, so that no collective can run."""
        return self._joining is not None and self._joining.deserted()

    def check_replicas(self, plan: Plan) -> None:
        """Raise on every rank if their weights differ. Collective."""
        if self.group.size > 1:
            shared = set(
                plan.parameters if self.ddp is None else _torch.replicated_parameters(self.ddp)
            )
            if weights := {plan.names[p]: p for p in plan.parameters if p in shared}:
                _drift.require_same_weights(self.group, weights)
