"""Sums that are under way while the program goes on: over MPI, or over a group of torch's."""

import atexit
import threading
import uuid
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._own_group import start
from ._process_group import on_device

_MESSAGE = 2**13  # So small that MPI sends it at once, with no handshake to wait for.
_POLL_SECONDS = 2e-3
# Ranks drop an optimizer at times of their own, at which neither a communicator nor a group can be
# ended safely: another rank may still send to it. So flights last, and are used again.
_FLIGHTS: dict[str, tuple[object, "Flight"]] = {}


def take(comm: Any, mpi: Any, kind: str, device: torch.device) -> "Flight":
    """Return a flight that is idle on all ranks, or else a new one. Collective."""
    place = kind, device, comm.Get_rank(), comm.Get_size()
    idle = {name for name, (own, flight) in _FLIGHTS.items() if own == place and flight.is_idle}
    if common := set.intersection(*comm.allgather(idle)):
        _, flight = _FLIGHTS[min(common)]
        flight.is_idle = False
        return flight
    flight = Flight(comm, mpi) if kind == "MPI" else TorchFlight(comm, mpi, kind, device)
    _FLIGHTS[comm.bcast(uuid.uuid4().hex)] = place, flight
    return flight


class Flight:
    """Sums over MPI, which moves them only while it is being called, so a thread keeps asking."""

    def __init__(self, comm: Any, mpi: Any) -> None:
        self._comm, self._mpi = comm.Dup(), mpi
        #: For each sum, MPI's requests and what is to follow them.
        self._pending = deque[tuple[list[Any], Callable[[], object]]]()
        self._thread: threading.Thread | None = None
        self._halt = threading.Event()
        self.is_idle = False
        # The thread must stop when MPI or the program ends, and before a group does.
        mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=self.stop_polling), None)
        atexit.register(self.stop_polling)

    def add(self, sent: Tensor, summed: Tensor) -> None:
        """Have the sum of the vector ``sent`` written to ``summed``. Collective, in order."""
        self.stop_polling()
        self._pending.append(self._post(sent, summed))

    def _post(self, sent: Tensor, summed: Tensor) -> tuple[list[Any], Callable[[], object]]:
        pairs = zip(sent.split(_MESSAGE), summed.split(_MESSAGE), strict=True)
        return [self._comm.Iallreduce(own.numpy(), total.numpy()) for own, total in pairs], tuple

    def _advance(self, are_done: Callable[[list[Any]], bool]) -> bool:
        while self._pending and are_done(self._pending[0][0]):
            self._pending[0][1]()  # If this raises in the thread, it does so again in wait().
            self._pending.popleft()
        return not self._pending

    def poll(self) -> None:
        """Keep the sums moving until the next call. This needs ``MPI_THREAD_MULTIPLE``."""

        def ask() -> None:
            while not (self._advance(self._mpi.Request.Testall) or self._halt.wait(_POLL_SECONDS)):
                pass

        self._halt.clear()
        self._thread = threading.Thread(target=ask, name="kfac_gru gradients", daemon=True)
        self._thread.start()

    def stop_polling(self, *_: object) -> None:
        self._halt.set()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        self._thread = None

    def wait(self) -> None:
        """Let whatever comes next see all the sums."""
        self.stop_polling()
        self._advance(self._mpi.Request.Waitall)

    def release(self) -> None:
        """Make way for another user, unless a sum is under way, which other ranks may yet join."""
        self.is_idle = not self._pending


class TorchFlight(Flight):
    """Sums over NCCL or Gloo, each of which begins when MPI says that all ranks have come to it.

    A sum that some rank has not begun would hold the GPU. The program could then hang at its next
    ``torch.cuda.synchronize()``, or NCCL time out while rank 0 writes a checkpoint.
    """

    def __init__(self, comm: Any, mpi: Any, kind: str, device: torch.device) -> None:
        self._group, self._works = start(comm, kind, device), list[Any]()
        super().__init__(comm, mpi)
        self._streams = torch.get_device_module(device)
        with on_device(device):
            self._aside = self._streams.Stream()

    def _post(self, sent: Tensor, summed: Tensor) -> tuple[list[Any], Callable[[], object]]:
        summed.copy_(sent)
        filled = self._streams.current_stream(summed.device).record_event()

        def begin() -> None:
            # On backward's own stream, the sum would wait for all that has been enqueued since.
            with on_device(summed.device), self._streams.stream(self._aside):
                self._aside.wait_event(filled)
                self._works.append(self._group.allreduce([summed]))

        return [self._comm.Ibarrier()], begin

    def wait(self) -> None:
        super().wait()
        works, self._works = self._works, []
        for work in works:
            work.wait()  # Under NCCL the current stream waits, and the host does not.

    def release(self) -> None:
        self.is_idle = not (self._pending or self._works)
