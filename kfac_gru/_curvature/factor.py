"""A Kronecker factor: the sums of the current step, and their running average."""

import math

import torch
from torch import Tensor


def real_type(dtype: torch.dtype) -> torch.dtype:
    """Return the type in which the state of a ``dtype`` parameter is kept: at least float32."""
    return dtype if dtype == torch.float64 else torch.float32


def flush_tiny(values: Tensor, *, squared: bool = False) -> Tensor:
    """Zero the values whose squares are denormal, which slows a CPU down a hundredfold.

    With ``squared``, the values are decaying squares already, and go shortly before that.
    """
    tiny = torch.finfo(values.dtype).tiny
    return torch.nn.functional.hardshrink(values, 1e3 * tiny if squared else math.sqrt(tiny))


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
    """

    def __init__(
        self, name: str, count: int, width: int, *, bias: bool, dense: bool, wild: float | None
    ) -> None:
        self.name, self.bias, self.wild = name, bias, wild
        size = width + bias
        self.shape = (count, size, size) if dense else (count, size)
        self.square: Tensor | None = None
        self.average: Tensor | None = None
        self.seen: Tensor | None = None

    def sums(self, like: Tensor) -> Tensor:
        """Return ``square``, which starts at zero on the device of ``like``."""
        if self.square is None:
            self.square = like.new_zeros(self.shape, dtype=real_type(like.dtype))
        return self.square

    def add(self, rows: Tensor, weight: float, like: Tensor) -> None:
        """Add rows ``[n, count, width]``, or the indices ``[n]`` of one-hot rows."""
        square = self.sums(like)
        if not rows.is_floating_point():
            square[0].index_add_(0, rows, square.new_full(rows.shape, weight))
            return
        rows = flush_tiny(rows.to(square))
        if self.bias:
            rows = torch.nn.functional.pad(rows, (0, 1), value=1.0)
        if self.wild is not None:
            lengths = torch.linalg.vector_norm(rows, dim=2, keepdim=True)
            usual = lengths.where(lengths > 0, math.nan).nanmedian(0).values  # Padding is zero.
            rows = rows * torch.where(lengths > self.wild * usual, usual / lengths, 1)
        if square.dim() == 3:
            square.baddbmm_(rows.permute(1, 2, 0), rows.transpose(0, 1), alpha=weight)
        else:
            square.add_(rows.square_().sum(0), alpha=weight)

    def blend(self, estimate: Tensor, valid: Tensor, decay: float) -> None:
        """Move the average towards ``estimate``, for the matrices that ``valid`` ``[k]`` marks."""
        if self.average is None or self.seen is None:
            self.average, self.seen = torch.zeros_like(estimate), torch.zeros_like(valid)
        self.average, self.seen = self.average.to(estimate), self.seen.to(valid)
        rate = valid * (1 - decay * self.seen.to(estimate.dtype))
        self.average.lerp_(estimate.nan_to_num_(0, 0, 0), per_matrix(rate, estimate))
        self.seen |= valid

    def clear(self) -> None:
        """Drop the sums."""
        self.square = None


def per_matrix(values: Tensor, stack: Tensor) -> Tensor:
    """Shape ``values`` ``[k]`` to broadcast over ``stack``."""
    return values.view(-1, *[1] * (stack.dim() - 1))
