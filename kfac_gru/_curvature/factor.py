"""A Kronecker factor: the sums of the current step, and their running average."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..kernels import _moments
from ..kernels._memory import real_type


def diagonal(factors: Tensor) -> Tensor:
    """View the diagonals ``[k, n]`` of a stack that is dense ``[k, n, n]`` or already diagonal."""
    return factors.diagonal(dim1=1, dim2=2) if factors.dim() == 3 else factors


class Factor:
    """A stack of ``count`` second moments of one size, such as the four ``G`` of a GRU layer.

    Attributes:
        square: ``Σ v vᵀ`` over this rank's rows of this step.
        average: the running average. With several ranks it is this rank's estimate, and the mean
            of all ranks' estimates is the true average.
        seen: for each matrix, whether ``average`` holds anything yet.
        wild: a row this many times as long as the median one counts at the median's length.
        kernels: whether native code may run.
        absolute: the first moments ``|v|`` of the same rows, if they are kept.
        nonzero: the part of the rows that are not all zero, if that is kept.
        trace: that of each ``square``, if it is kept. It is averaged as a part of the model's.
    """

    def __init__(
        self,
        name: str,
        count: int,
        width: int,
        *,
        bias: bool,
        dense: bool,
        wild: float | None,
        kernels: bool,
    ) -> None:
        self.name, self.bias, self.wild, self.kernels = name, bias, wild, kernels
        size = width + bias
        self.shape = (count, size, size) if dense else (count, size)
        self.square: Tensor | None = None
        self.average: Tensor | None = None
        self.seen: Tensor | None = None
        self.absolute: Factor | None = None
        self.nonzero: Factor | None = None
        self.trace: Factor | None = None

    def keep_absolute(self) -> None:
        """Keep the mean of ``|v|`` too."""
        self.absolute = self._means(f"|{self.name}|", *self.shape[:2])

    def keep_nonzero(self) -> None:
        """Keep the mean of ``v ≠ 0`` too."""
        self.nonzero = self._means(f"{self.name} ≠ 0", 1, 1)

    def keep_trace(self) -> None:
        """Keep the sum of ``‖v‖²`` too."""
        self.trace = self._means(f"tr {self.name}", self.shape[0], 1)

    def _means(self, name: str, count: int, size: int) -> "Factor":
        return Factor(name, count, size, bias=False, dense=False, wild=None, kernels=self.kernels)

    @property
    def companions(self) -> dict[str, "Factor"]:
        """Those of ``absolute``, ``nonzero`` and ``trace`` that are kept, by name."""
        found = {"absolute": self.absolute, "nonzero": self.nonzero, "trace": self.trace}
        return {name: own for name, own in found.items() if own is not None}

    def sums(self, like: Tensor) -> Tensor:
        """Return ``square``, which starts at zero on the device of ``like``."""
        if self.square is None:
            self.square = like.new_zeros(self.shape, dtype=real_type(like.dtype))
        return self.square

    def add(
        self, parts: Sequence[Tensor], chosen: Tensor | None, weight: float, like: Tensor
    ) -> None:
        """Add rows ``[n, count, width]``, cut along ``count``, or the indices of one-hot rows."""
        square = self.sums(like)
        if parts[0].is_floating_point():
            absolute = None if self.absolute is None else self.absolute.sums(like)
            _moments.add(square, parts, chosen, weight, self.wild, self.kernels, absolute)
            if self.nonzero is not None:
                sizes = torch.cat([torch.linalg.vector_norm(part, 1, 2) for part in parts], 1)
                rows = (sizes if chosen is None else sizes[chosen]).sum(1)
                self.nonzero.sums(like).add_(rows.count_nonzero(), alpha=weight)
        else:
            square[0].index_add_(0, parts[0], square.new_full(parts[0].shape, weight))

    def running(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``average`` and ``seen``, which start at zero and follow ``like``."""
        if self.average is None or self.seen is None:
            self.average = like.new_zeros(self.shape)
            self.seen = like.new_zeros(self.shape[0], dtype=torch.bool)
        elif (self.average.device, self.average.dtype) != (like.device, like.dtype):
            self.average, self.seen = self.average.to(like), self.seen.to(like.device)
        return self.average, self.seen

    def clear(self) -> None:
        """Drop the sums."""
        self.square = None
