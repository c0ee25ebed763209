"""The interface that every back end implements, and the back end of a single process."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ._packing import FusedBuffer


class Communicator:
    """A group of one rank. A back end overrides the three primitives.

    Each *purpose* owns one fused buffer, which is reused from step to step.
    """

    rank = 0
    size = 1
    #: False when something else, such as DistributedDataParallel, averages the gradients.
    owns_gradients = False
    #: How the gradients travel, in a few words.
    transport = "none"

    def __init__(self) -> None:
        self._buffers = defaultdict[str, FusedBuffer](FusedBuffer)

    def gather_objects(self, value: Any) -> list[Any]:
        """Return every rank's ``value``. Not for the steady state: it pickles."""
        return [value]

    def _allreduce(self, purpose: str, flat: Tensor) -> None:
        """Replace ``flat`` by its sum over ranks."""

    def _broadcast(self, purpose: str, flat: Tensor, root: int) -> None:
        """Replace ``flat`` by that of rank ``root``."""

    def sum(self, purpose: str, tensors: Sequence[Tensor], *, symmetric: bool = False) -> None:
        """Sum ``tensors`` over ranks, in place.

        With ``symmetric``, stacks of matrices ``[k, n, n]`` travel as their lower triangles.
        """
        if self.size > 1 and tensors:
            with self._buffers[purpose].holding(tensors, symmetric) as flat:
                self._allreduce(purpose, flat)

    def sum_gradients(self, grads: dict[Tensor, Tensor], weight: float, totals: Tensor) -> None:
        """Sum each parameter's gradient, which holds this rank's ``weight``, and ``totals``.

        These are on the host. A complex gradient comes as pairs of reals.
        """
        self.sum("gradients", [*grads.values(), totals])

    def share(
        self,
        purpose: str,
        tensors: Sequence[Tensor],
        owners: Sequence[int],
        *,
        symmetric: bool = False,
    ) -> None:
        """Give every rank each tensor's values on its owner, in place."""
        for root in sorted(set(owners)) if self.size > 1 else ():
            owned = [t for t, owner in zip(tensors, owners, strict=True) if owner == root]
            with self._buffers[purpose].holding(owned, symmetric) as flat:
                self._broadcast(purpose, flat, root)
