"""Start an NCCL or Gloo group among MPI ranks, on all of them or on none.

The group stands apart from ``init_process_group``, which stays the user's. Its store is in memory,
and MPI carries the entries from rank to rank, so no port is opened for it. The start itself runs
in a thread, since it blocks for good if it has failed on another rank.
"""

import atexit
import threading
import time
from contextlib import suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from ._process_group import on_device

_START_SECONDS = 300.0
_TIMEOUT = timedelta(minutes=30)  # Of a sum, which begins only once all ranks have come to it.
_GROUPS: list["OwnGroup"] = []


class StartError(Exception):
    """The group has not started. All ranks raise this together."""


def _new_backend(kind: str, store: Any, rank: int, size: int) -> Any:
    return getattr(dist, f"ProcessGroup{kind}")(store, rank, size, _TIMEOUT)


class OwnGroup:
    """One of torch's back ends. Construction is collective, and may raise :class:`StartError`."""

    def __init__(self, comm: Any, kind: str, device: torch.device) -> None:
        self._place = kind, device, comm.Get_rank(), comm.Get_size()
        self._backend: Any = None
        self._failure: str | None = None
        _GROUPS.append(self)
        self._start(comm)

    def begin_sum(self, flat: torch.Tensor) -> Any:
        """Begin to sum ``flat`` in place, after the current stream. Return torch's ``Work``."""
        return self._backend.allreduce([flat])

    def abort(self) -> None:
        """End the group on this rank, whatever the others do."""
        if self._backend is not None:
            with suppress(RuntimeError):
                self._backend.abort()

    def _start(self, comm: Any) -> None:
        store, known = dist.HashStore(), set[str]()  # type: ignore[attr-defined]
        thread = threading.Thread(target=self._connect, args=(store,), daemon=True)
        deadline = time.monotonic() + _START_SECONDS
        thread.start()
        while True:
            thread.join(0.005)
            is_done = not thread.is_alive()
            is_late = not is_done and time.monotonic() > deadline
            failure = f"no connection after {_START_SECONDS:g} s" if is_late else self._failure
            new = {key: store.get(key) for key in set(store.list_keys()) - known}
            entries, done, failures = zip(*comm.allgather((new, is_done, failure)), strict=True)
            for rank, failure in enumerate(failures):
                if failure is not None:
                    self.abort()
                    raise StartError(f"on rank {rank}, {failure}")
            if all(done):
                return
            for key, value in (entry for own in entries for entry in own.items()):
                store.set(key, value)
                known.add(key)

    def _connect(self, store: Any) -> None:
        kind, device, rank, size = self._place
        try:
            with on_device(device):
                self._backend = _new_backend(kind, store, rank, size)
                ones = torch.ones(1, dtype=torch.float32, device=device)
                self.begin_sum(ones).wait()  # NCCL connects at its first collective.
                if ones.item() != size:
                    self._failure = f"a sum of {size} ones gave {ones.item():g}"
        except Exception as error:  # Such as AttributeError, from a torch built without NCCL.
            self._failure = f"{type(error).__name__}: {error}"


@atexit.register
def _end_all() -> None:
    """Else torch warns of each NCCL group. A gentler end would wait for ranks that have failed."""
    for group in _GROUPS:
        group.abort()
