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


class StartError(Exception):
    """The group has not started. All ranks raise this together."""


def _new_backend(kind: str, store: Any, rank: int, size: int) -> Any:
    return getattr(dist, f"ProcessGroup{kind}")(store, rank, size, _TIMEOUT)


def start(comm: Any, kind: str, device: torch.device) -> Any:
    """Return one of torch's back ends, or raise :class:`StartError`. Collective."""
    store, known = dist.HashStore(), set[str]()  # type: ignore[attr-defined]
    rank, size, backends, errors = comm.Get_rank(), comm.Get_size(), list[Any](), list[str]()

    def connect() -> None:
        try:
            with on_device(device):
                backends.append(_new_backend(kind, store, rank, size))
                ones = torch.ones(1, dtype=torch.float32, device=device)
                backends[0].allreduce([ones]).wait()  # NCCL connects at its first collective.
                if ones.item() != size:
                    errors.append(f"a sum of {size} ones gave {ones.item():g}")
        except Exception as error:  # Such as AttributeError, from a torch built without NCCL.
            errors.append(f"{type(error).__name__}: {error}")

    # Else torch warns of each NCCL group. A gentler end would wait for ranks that have failed.
    atexit.register(_abort, backends)
    thread = threading.Thread(target=connect, daemon=True)
    deadline = time.monotonic() + _START_SECONDS
    thread.start()
    while True:
        thread.join(0.005)
        is_done = not thread.is_alive()
        if not is_done and time.monotonic() > deadline:
            errors.append(f"no connection after {_START_SECONDS:g} s")
        new = {key: store.get(key) for key in set(store.list_keys()) - known}
        entries, done, failures = zip(*comm.allgather((new, is_done, errors)), strict=True)
        for failed, own in enumerate(failures):
            if own:
                _abort(backends)
                raise StartError(f"on rank {failed}, {own[0]}")
        if all(done):
            return backends[0]
        for key, value in (entry for own in entries for entry in own.items()):
            store.set(key, value)
            known.add(key)


def _abort(backends: list[Any]) -> None:
    """End a group on this rank, if it has one yet, whatever the others do."""
    for backend in backends:
        with suppress(RuntimeError):
            backend.abort()
