"""A Kronecker factor: the sums of the current step, and their running average."""

import torch
from torch import Tensor

from ..kernels._averages import diagonal as diagonal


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

    def running(self, like: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``average`` and ``seen``, which start at zero and follow ``like``."""
        if self.average is None or self.seen is None:
            self.average = like.new_zeros(self.shape)
            self.seen = like.new_zeros(self.shape[0], dtype=torch.bool)
        elif (self.average.device, self.average.dtype) != (like.device, like.dtype):
            self.average, self.seen = self.average.to(like), self.seen.to(like.device)
        return self.average, self.seen
