"""Take part in ``DistributedDataParallel.join()``.

A rank that has run out of batches answers DDP's collectives, and no others. So it leaves a mark in
the process group's store before it answers the first. The other ranks see the mark by the end of
that backward pass, and communicate nothing more. At the end, all take the last rank's state.
"""

import uuid
import weakref
from typing import Any, Protocol

import torch
from torch.distributed.algorithms.join import JoinHook
from torch.nn.parallel import DistributedDataParallel

from .. import _torch
from ._process_group import TorchCommunicator


class Stateful(Protocol):
    def state_dict(self) -> dict[str, Any]: ...

    def load_state_dict(self, state_dict: dict[str, Any]) -> None: ...


class Joining(JoinHook):
    """Stands in for one wrapper's ``join_hook`` method, and wraps the hook that it returns."""

    def __init__(self, ddp: DistributedDataParallel, group: TorchCommunicator) -> None:
        self._ddp, self._group = weakref.ref(ddp), group
        self._store, self._device = ddp.process_group.get_group_store(), ddp.device
        self._name = f"kfac_gru/join/{group.broadcast_object(uuid.uuid4().hex, 0)}"
        self._members: list[weakref.ref[Stateful]] = []
        self._rounds = 0
        self._stock: JoinHook | None = None  # DDP's own hook, from ``join()`` until its end.

    @staticmethod
    def enrol(member: Stateful, ddp: DistributedDataParallel) -> "Joining":
        """Have ``member`` brought up to date after every uneven ``ddp.join()``. Collective."""
        joining = vars(ddp).get("join_hook")
        if not isinstance(joining, Joining):
            group = TorchCommunicator(ddp.process_group, ddp.device)
            joining = vars(ddp)["join_hook"] = Joining(ddp, group)
        joining._members.append(weakref.ref(member))
        return joining

    def __reduce__(self) -> tuple[Any, ...]:
        return getattr, (self._ddp(), "join_hook")  # A copy of the wrapper gets the stock method.

    def __call__(self, **options: Any) -> JoinHook:
        ddp = self._ddp()
        assert ddp is not None
        self._stock = type(ddp).join_hook(ddp, **options)
        self._rounds += 1
        return self

    def deserted(self) -> bool:
        """Tell whether a rank has left the loop. Ask only once the backward pass has finished."""
        if self._stock is None:
            return False
        torch.zeros((), device=self._device).item()  # Under NCCL, backward has only been enqueued.
        return self._store.check([f"{self._name}/{self._rounds}"])

    def main_hook(self) -> None:
        assert self._stock is not None
        self._store.add(f"{self._name}/{self._rounds}", 1)  # Unlike set, it awaits the reply.
        self._stock.main_hook()

    def post_hook(self, is_last_joiner: bool) -> None:
        assert self._stock is not None
        self._stock.post_hook(is_last_joiner)
        self._stock = None
        if all(last := self._group.gather_objects(is_last_joiner)):
            return
        root = last.index(True)
        for reference in self._members:
            member, sends = reference(), self._group.rank == root
            state = member.state_dict() if member is not None and sends else None
            state = _torch.map_only(torch.Tensor, torch.Tensor.cpu, state)
            state = self._group.broadcast_object(state, root)
            if member is not None and state is not None:
                member.load_state_dict(state)
