"""Sum gradients over MPI ranks while backward is still running.

Every rank sums the same buckets in the same order at every step, on a channel of their own.
Only the moment differs: a rank sends a bucket early if it guesses, from the step before, that the
gradients in it are final. It checks that guess afterwards, and a wrong one is sent again. So no
loop needs to say when it accumulates or edits gradients, and no result depends on a guess.
"""

import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .. import _torch
from ._flights import Flight
from ._packing import FusedBuffer, as_real

_BUCKET = 2**18  # Elements, at least.
_STEPS_FOR_A_MISS = 20  # Wrong guesses may add this part to the traffic.


def cut(parameters: Sequence[Tensor]) -> list[list[Tensor]]:
    """Return buckets in the order in which backward usually ends them: the last layers first."""
    buckets: list[list[Tensor]] = [[]]
    for parameter in reversed(parameters):
        if sum(map(torch.numel, buckets[-1])) >= _BUCKET:
            buckets.append([])
        buckets[-1].append(parameter)
    return buckets


class _Bucket:
    def __init__(self, parameters: list[Tensor]) -> None:
        sent, summed = (FusedBuffer().lay_out([*map(as_real, parameters)]) for _ in range(2))
        self.parameters, self.sent, self.summed = parameters, sent.parts, summed.parts
        self.vectors = sent.flat, summed.flat


class Overlap:
    """The sums of the gradients of ``parameters``, which are on one device."""

    def __init__(self, parameters: Sequence[Tensor], flight: Flight, mpi: Any) -> None:
        self._buckets, self._flight = [*map(_Bucket, cut(parameters))], flight
        self._passes, self._expected = Counter[Tensor](), Counter[Tensor]()
        self._started = self._steps = self.misses = 0
        self._weight = 1.0
        own = weakref.ref(self)

        def arrived(parameter: Tensor) -> None:
            if (overlap := own()) is not None and not mpi.Is_finalized():
                overlap._arrived(parameter)

        weakref.finalize(self, flight.release)
        for parameter in parameters if mpi.Query_thread() == mpi.THREAD_MULTIPLE else ():
            weakref.finalize(self, parameter.register_post_accumulate_grad_hook(arrived).remove)

    def _arrived(self, parameter: Tensor) -> None:
        self._passes[parameter] += 1
        if not self._expected or self.misses * _STEPS_FOR_A_MISS > self._steps:
            return
        before = self._started
        for bucket in self._buckets[before:-1]:  # Nothing is left to compute after the last.
            if any(self._passes[p] != self._expected[p] for p in bucket.parameters):
                break
            for p, sent in zip(bucket.parameters, bucket.sent, strict=True):
                grad = None if p.grad is None else as_real(p.grad.detach().to_dense())
                sent.copy_(grad) if grad is not None and grad.shape == sent.shape else sent.zero_()
                if self._weight != 1:
                    sent.mul_(self._weight)
            self._flight.add(*bucket.vectors)
            self._started += 1
        if self._started > before:
            self._flight.poll()

    def sum(self, grads: dict[Tensor, Tensor], weight: float, any_: Callable[[bool], bool]) -> None:
        """Replace the weighted ``grads`` by their sums. ``any_`` is an "or" over the ranks."""
        early = self._buckets[: self._started]
        self._send(self._buckets[self._started :], grads)
        pairs = (pair for b in early for pair in zip(b.parameters, b.sent, strict=True))
        changed = [(grads[p] != sent).any() for p, sent in pairs]
        is_wrong = bool(changed and torch.stack(changed).any())  # One wait for the device, at most.
        self._flight.wait()
        if any_(is_wrong):
            self.misses += 1
            self._send(self._buckets, grads)
            self._flight.wait()
        for bucket in self._buckets:
            _torch.each_copy_([grads[p] for p in bucket.parameters], bucket.summed)
        self._expected, self._passes, self._weight = self._passes, Counter(), weight
        self._started, self._steps = 0, self._steps + 1

    def abandon(self) -> None:
        """Complete whatever any rank has begun, before other parameters take over. Collective."""
        for bucket in self._buckets[self._started :]:
            self._flight.add(*bucket.vectors)
        self._flight.wait()

    def _send(self, buckets: Sequence[_Bucket], grads: dict[Tensor, Tensor]) -> None:
        for bucket in buckets:
            _torch.each_copy_(bucket.sent, [grads[p].detach() for p in bucket.parameters])
            self._flight.add(*bucket.vectors)
