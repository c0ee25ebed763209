"""Sum gradients over MPI ranks while backward is still running.

Every rank sums the same buckets in the same order at every step, on a communicator of their own.
Only the moment differs: a rank sends a bucket early if it guesses, from the step before, that the
gradients in it are final. It checks that guess afterwards, and a wrong one is sent again. So no
loop needs to say when it accumulates or edits gradients, and no result depends on a guess.
"""

import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

_BUCKET = 2**18  # Elements, at least.
_MESSAGE = 2**13  # So small that MPI sends it at once, with no handshake to wait for.
_POLL_SECONDS = 2e-3
_STEPS_FOR_A_MISS = 20  # Wrong guesses may add this part to the traffic.
_UNFINISHED: list[object] = []  # MPI may still write to the buffers of a sum that nobody awaited.


def cut(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return buckets in the order in which backward usually ends them: the last layers first."""
    buckets: list[list[Tensor]] = [[]]
    for parameter in reversed(parameters):
        if sum(map(torch.numel, buckets[-1])) >= _BUCKET:
            buckets.append([])
        buckets[-1].append(parameter)
    return buckets


@cache
def _flights(mpi: Any) -> "weakref.WeakSet[_Flight]":
    """Return the set whose threads are stopped when the program calls ``MPI.Finalize``."""
    flights = weakref.WeakSet[_Flight]()

    def stop(*_: Any) -> None:
        for flight in flights:
            flight.stop_polling()

    mpi.COMM_SELF.Set_attr(mpi.Comm.Create_keyval(delete_fn=stop), None)
    return flights


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        self.parameters, sizes = parameters, [p.numel() for p in parameters]
        wide = any(p.dtype == torch.float64 for p in parameters)
        both = torch.empty(2, sum(sizes), dtype=torch.float64 if wide else torch.float32)
        self.messages = [pair.numpy() for pair in both.split(_MESSAGE, 1)]
        self.sent, self.summed = (
            [part.view(p.shape) for part, p in zip(flat.split(sizes), parameters, strict=True)]
            for flat in both
        )


class _Flight:
    """Sums under way. MPI moves them only while it is being called, so a thread keeps asking."""

    def __init__(self, comm: Any, mpi: Any) -> None:
        self._comm, self._mpi, self._requests = comm.Dup(), mpi, list[Any]()
        self._thread: threading.Thread | None = None
        self._halt = threading.Event()
        _flights(mpi).add(self)

    def add(self, bucket: _Bucket) -> None:
        self.stop_polling()
        self._requests += [self._comm.Iallreduce(sent, summed) for sent, summed in bucket.messages]

    def poll(self) -> None:
        def ask() -> None:
            while not (self._mpi.Request.Testall(self._requests) or self._halt.wait(_POLL_SECONDS)):
                pass

        self._halt.clear()
        self._thread = threading.Thread(target=ask, name="kfac_gru gradients", daemon=True)
        self._thread.start()

    def wait(self) -> None:
        self.stop_polling()
        self._mpi.Request.Waitall(self._requests)
        self._requests = []

    def close(self, hooks: Sequence[Any]) -> None:
        for hook in hooks:
            hook.remove()
        self.stop_polling()
        if any(self._requests):
            _UNFINISHED.append(self._requests)
        elif not self._mpi.Is_finalized():
            self._comm.Free()

    def stop_polling(self) -> None:
        self._halt.set()
        if self._thread not in (None, threading.current_thread()):
            self._thread.join()
        self._thread = None


class Overlap:
    """The sums of the gradients of ``parameters``. Construction is collective."""

    def __init__(self, parameters: Sequence[Tensor], comm: Any, mpi: Any) -> None:
        self._buckets, self._flight = [*map(_Bucket, cut(parameters))], _Flight(comm, mpi)
        self._passes, self._expected = Counter[Tensor](), Counter[Tensor]()
        self._started = self._steps = self.misses = 0
        self._weight = 1.0
        own = weakref.ref(self)

        def arrived(parameter: Tensor) -> None:
            if (overlap := own()) is not None and not mpi.Is_finalized():
                overlap._arrived(parameter)

        hooks = [p.register_post_accumulate_grad_hook(arrived) for p in parameters]
        weakref.finalize(self, self._flight.close, hooks)

    def _arrived(self, parameter: Tensor) -> None:
        self._passes[parameter] += 1
        if not self._expected or self.misses * _STEPS_FOR_A_MISS > self._steps:
            return
        before = self._started
        for bucket in self._buckets[before:-1]:  # Nothing is left to compute after the last.
            if any(self._passes[p] != self._expected[p] for p in bucket.parameters):
                break
            for p, sent in zip(bucket.parameters, bucket.sent, strict=True):
                fits = p.grad is not None and p.grad.shape == sent.shape
                sent.copy_(p.grad.detach().to_dense() if fits else 0)  # type: ignore[union-attr]
                if self._weight != 1:
                    sent.mul_(self._weight)
            self._flight.add(bucket)
            self._started += 1
        if self._started > before:
            self._flight.poll()

    def sum(self, grads: dict[Tensor, Tensor], weight: float, any_: Callable[[bool], bool]) -> None:
        """Replace the weighted ``grads`` by their sums. ``any_`` is an "or" over the ranks."""
        early = self._buckets[: self._started]
        self._send(self._buckets[self._started :], grads)
        pairs = (pair for b in early for pair in zip(b.parameters, b.sent, strict=True))
        is_wrong = not all(torch.equal(grads[p].to(sent), sent) for p, sent in pairs)
        self._flight.wait()
        if any_(is_wrong):
            self.misses += 1
            self._send(self._buckets, grads)
            self._flight.wait()
        for bucket in self._buckets:
            for parameter, summed in zip(bucket.parameters, bucket.summed, strict=True):
                grads[parameter].copy_(summed)
        self._expected, self._passes, self._weight = self._passes, Counter(), weight
        self._started, self._steps = 0, self._steps + 1

    def abandon(self) -> None:
        """Complete whatever any rank has begun, before other parameters take over. Collective."""
        for bucket in self._buckets[self._started :]:
            self._flight.add(bucket)
        self._flight.wait()

    def _send(self, buckets: Sequence[_Bucket], grads: dict[Tensor, Tensor]) -> None:
        for bucket in buckets:
            for parameter, sent in zip(bucket.parameters, bucket.sent, strict=True):
                sent.copy_(grads[parameter].detach())
            self._flight.add(bucket)
