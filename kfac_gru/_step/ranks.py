"""An optimizer's place among the ranks of a job, and what it does to keep the replicas equal."""

import warnings
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from .._checks import require_choice, require_number
from .._curvature.site import Site
from .._model.discovery import find_wrapper
from .._model.plan import Plan
from ..distributed import _drift, _replicas
from ..distributed._communicator import Communicator
from ..distributed._join import Joining, Stateful
from ..distributed._mpi import MPICommunicator
from ..distributed._placement import PLACEMENTS
from ..distributed._process_group import TorchCommunicator, in_a_world


class Ranks:
    """MPI's ranks, those of a DistributedDataParallel wrapper, or a single process.

    Attributes:
        settled: whether the first step has come. Until then a wrapper may still be put on.
        share: this rank's part of the gradient, once that is averaged.
        local: the parameters that are this rank's own, and take part in no exchange.
        has_local: whether any rank has such.
    """

    def __init__(self, comm: Any, placement: str, share_preconditioning: bool) -> None:
        require_choice("placement", placement, PLACEMENTS)
        self.placement, self.share_preconditioning = placement, share_preconditioning
        self.group = Communicator() if comm is None else MPICommunicator(comm)
        self.ddp: DistributedDataParallel | None = None
        self.settled = False
        self.share: float | None = None
        self.local: set[Tensor] = set()
        self.has_local = self._has_compared = False
        self._joining: Joining | None = None
        self._bystander: _drift.Bystander | None = None
        self._agreed: set[Tensor] = set()
        self._norms: list[nn.Module] = []
        self._had_batch = True

    def __getstate__(self) -> dict[str, Any]:
        """Leave out the process group. A copy finds its own wrapper, if any, at its first step."""
        group = self.group if self.ddp is None else Communicator()
        return vars(self) | {"group": group, "ddp": None, "_joining": None, "settled": False}

    @property
    def transport(self) -> str:
        """How the gradients travel, such as ``NCCL`` or ``MPI (ranks share a GPU)``."""
        return self.group.transport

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

    def synchronize(self, plan: Plan, settings: Sequence[str], local: set[Tensor]) -> None:
        """Compare the ranks' plans. Under MPI, give new tensors rank 0's values. Collective."""
        if self.group.size == 1:
            return
        self.local, self._has_compared = local, False
        self._find_local(plan, with_gradients=False)
        settled = self._agreed | self.local
        tensors = {name: p for p, name in plan.names.items() if p not in settled}
        modules = {m: path for m, path in plan.modules.items() if not self._is_local(m)}
        for module, path in () if self._agreed else modules.items():
            tensors |= module.named_buffers(path, recurse=False)
        blocks = [block for site in plan.sites if self.is_shared(site) for block in site.blocks]
        lines = [
            f"placement={self.placement}",
            f"share_preconditioning={self.share_preconditioning}",
            *settings,
            *(plan.names[p] + _replicas.IN_GROUPS for p in plan.parameters if p not in self.local),
            *(f"the block {block.names[0]}" for block in blocks),
        ]
        # ZeRO's shards may lie in different submodules, so the groups would not be compared first.
        _replicas.synchronize(self.group, tensors, lines)
        self._agreed = set(plan.names)
        self._norms = [m for m in modules if hasattr(m, "track_running_stats")]

    def _find_local(self, plan: Plan, with_gradients: bool) -> None:
        """Outside a DDP wrapper, a parameter is local unless all ranks agree on it. Collective."""
        inside = set(plan.names if self.ddp is None else _torch.replicated_parameters(self.ddp))
        outside = {name: p for p, name in plan.names.items() if p not in inside | self.local}
        prints = {name: _drift.identity(p, with_gradients) for name, p in outside.items()}
        everyone = self.group.gather_objects((prints, bool(self.local)))
        names = {name for theirs, _ in everyone for name in theirs}
        apart = {n for n in names if any(theirs.get(n) != prints.get(n) for theirs, _ in everyone)}
        self.local |= {outside[name] for name in apart & outside.keys()}
        self.has_local = bool(apart) or any(has for _, has in everyone)
        self._has_compared = with_gradients or not names - apart

    def _is_local(self, module: nn.Module) -> bool:
        own = list(module.parameters()) if self.local else []
        return bool(own) and self.local.issuperset(own)

    def is_shared(self, site: Site) -> bool:
        """Tell whether all ranks have a site."""
        return site.blocks[0].weight not in self.local

    def divide(self, sites: Sequence[Site]) -> list[tuple[list[Site], Communicator]]:
        """Return the shared sites with their ranks, and any local ones with this rank alone."""
        own = [site for site in sites if not self.is_shared(site)]
        shared = [site for site in sites if self.is_shared(site)]
        return [(shared, self.group), *([(own, Communicator())] if own else [])]

    def must_wait(self, has_statistics: bool) -> bool:
        """Tell whether this step exchanges numbers that the host reads, and so waits anyway.

        The answer is the same on all ranks, so that all skip a bad step or all mask it.
        """
        exchanges = has_statistics or self.has_local or self.group.owns_gradients
        return self.group.size > 1 and exchanges

    def all_agree(self, is_good: bool) -> bool:
        """Tell whether a step is good everywhere. Only local gradients can differ. Collective."""
        if not self.has_local or self.deserted():
            return is_good
        faults = torch.tensor([float(not is_good)], device=self.ddp.device if self.ddp else "cpu")
        self.group.sum("verdicts", [faults])
        return not faults.item()

    def average_gradients(self, parameters: Sequence[Tensor], weight: float, step: int) -> None:
        """Average the gradients over MPI ranks. Collective."""
        require_number("weight", weight)
        if self.group.owns_gradients:
            parameters = [parameter for parameter in parameters if parameter not in self.local]
            self._had_batch = weight > 0 and any(p.grad is not None for p in parameters)
            self.share = _replicas.average_gradients(self.group, parameters, weight, step)
        elif self.group.size > 1 and weight != 1:
            raise ValueError("DistributedDataParallel weighs ranks equally: scale the loss instead")

    def begin_step(self, plan: Plan, step: int) -> None:
        """Do for MPI what DistributedDataParallel does by itself. Collective."""
        if self._bystander is not None and plan.captures and in_a_world():
            self._bystander.check(plan.parameters)
        if self.group.size > 1 and not self._has_compared and not self.deserted():
            self._find_local(plan, with_gradients=True)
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
            shared -= self.local
            if weights := {plan.names[p]: p for p in plan.parameters if p in shared}:
                _drift.require_same_weights(self.group, weights)
