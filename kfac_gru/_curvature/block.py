"""Blocks: a weight tensor and its bias, tied to the Kronecker factors that precondition them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from .factor import Factor

Kind = Literal["recurrent", "dense", "embedding", "attention"]


def overwritten(old: Tensor | None, new: Tensor) -> Tensor:
    """Return the values of ``new``, in the memory of ``old`` if that is of the same kind."""
    if old is None or (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
        return new
    return old.copy_(new)


def as_real(tensor: Tensor) -> Tensor:
    """Return an alias of a complex tensor as pairs of reals, and any other as it is."""
    return torch.view_as_real(tensor.detach()) if tensor.is_complex() else tensor


class Arrangement(NamedTuple):
    """How a weight is a stack ``shape`` of matrices: cut into ``sizes``, and put in ``order``."""

    sizes: tuple[int, ...]
    order: tuple[int, ...]
    shape: tuple[int, int, int]

    @staticmethod
    def stacked(weight: Tensor, gates: int) -> "Arrangement":
        """Return that of a weight whose first dimension runs through the gates' rows."""
        shape = gates, len(weight) // gates, weight.shape[1:].numel()
        return Arrangement(tuple(weight.shape), tuple(range(weight.dim())), shape)

    @property
    def is_plain(self) -> bool:
        """Whether the entries keep their order."""
        return list(self.order) == sorted(self.order)

    def view(self, tensor: Tensor) -> Tensor:
        """Return an alias of a tensor like the weight, whose entries are in the stack's order."""
        tensor = as_real(tensor)
        return tensor if self.is_plain else tensor.reshape(self.sizes).permute(self.order)

    def matrices(self, tensor: Tensor) -> Tensor:
        """Return the entries of a tensor like the weight as ``[gates, rows, columns]``."""
        return self.view(tensor).reshape(self.shape)

    def restore(self, matrices: Tensor, like: Tensor) -> Tensor:
        """Undo :meth:`matrices`."""
        turned = matrices.reshape([self.sizes[dim] for dim in self.order])
        return turned.movedim(tuple(range(turned.dim())), self.order).reshape(as_real(like).shape)


class Factors(NamedTuple):
    """Undamped running averages for one matrix. A diagonal factor is the vector of its diagonal."""

    A: Tensor
    G: Tensor


@dataclass(eq=False)
class Side:
    """One side of a block: for each gate, a matrix of ``factor``, and its damped inverse root.

    Attributes:
        roots: one for each gate, or a single one that all share. ``None`` stands for the identity.
        rank: if not zero, a root is ``I − VᵀV``, and ``V`` is that many of its first rows.
    """

    factor: Factor
    index: tuple[int, ...]
    roots: Tensor | None = None
    rank: int = 0

    def replace_roots(self, roots: Tensor, rank: int) -> None:
        """Keep the memory of the old roots where the new ones fit it: a CUDA graph may read it."""
        self.roots, self.rank = overwritten(self.roots, roots), rank

    def multiply(self, matrices: Tensor, *, left: bool) -> Tensor:
        """Multiply ``[gates, rows, columns]`` by the roots."""
        if self.roots is None:
            return matrices
        roots = self.roots = self.roots.to(matrices)
        if roots.dim() == 2:
            return matrices * roots.unsqueeze(2 if left else 1)
        roots = roots[0] if len(roots) == 1 else roots
        if self.rank:
            v = roots[..., : self.rank, :]
            return matrices - (v.mT @ (v @ matrices) if left else matrices @ v.mT @ v)
        return roots @ matrices if left else matrices @ roots


@dataclass(eq=False)
class Block:
    """A weight tensor that stacks one matrix for each of ``names``, such as Wr, Wi and Wh."""

    names: tuple[str, ...]
    kind: Kind
    weight: Tensor
    bias: Tensor | None
    inputs: Side
    gradients: Side
    arrangement: Arrangement
    #: The size of each gate's update, ``[gates, 1, 1]``. It is set together with the roots.
    gain: Tensor | None = None
    #: The part of the usual decay that it gets, in that shape.
    decay: Tensor | None = None
    #: ``[gates, 1, columns]``, if the right roots are meant for columns times these.
    scales: Tensor | None = None
    #: How far each gate's steps have warmed up, if the default rule takes them.
    warmup: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int]:
        """The shape of what :meth:`join` returns."""
        gates, rows, columns = self.arrangement.shape
        return gates, rows, columns + (self.bias is not None)

    @property
    def sides(self) -> tuple[Side, Side]:
        """The left and the right side of what :meth:`join` returns."""
        table = self.kind == "embedding"
        return (self.inputs, self.gradients) if table else (self.gradients, self.inputs)

    def join(self, values: dict[Tensor, Tensor]) -> Tensor:
        """Arrange the values of weight and bias as ``[gates, outputs, inputs + bias]``.

        An embedding keeps the transposed order of its table.
        """
        matrix = self.arrangement.matrices(values[self.weight]).flatten(0, 1)
        if self.bias is not None:
            column = values[self.bias] if self.bias in values else matrix.new_zeros(len(matrix))
            matrix = torch.cat([matrix, column.unsqueeze(1)], 1)
        return matrix.reshape(len(self.names), -1, matrix.shape[1])

    def split(self, matrices: Tensor) -> dict[Tensor, Tensor]:
        """Undo :meth:`join`: map each parameter to its part."""
        matrix = matrices.flatten(0, 1)
        if self.bias is None:
            return {self.weight: self.arrangement.restore(matrix, self.weight)}
        weights = self.arrangement.restore(matrix[:, :-1], self.weight)
        return {self.weight: weights, self.bias: matrix[:, -1]}

    @property
    def goes_by_rows(self) -> bool:
        """Whether the left side is diagonal, so that the roots never mix two rows."""
        return len(self.sides[0].factor.shape) == 2

    def precondition(self, matrices: Tensor, with_bias: bool, with_left: bool = True) -> Tensor:
        """Return ``G^-q · matrices · A^-p``; without ``with_bias``, the last column passes by."""
        if self.bias is not None and not with_bias:
            weights = self.precondition(matrices[..., :-1], True, with_left)
            return torch.cat([weights, matrices[..., -1:]], 2)
        left, right = self.sides
        matrices = right.multiply(matrices, left=False)
        return left.multiply(matrices, left=True) if with_left else matrices

    def factors(self) -> dict[str, Factors]:
        """Return copies of each gate's running averages, or nothing before its first rows."""
        a, g = self.inputs.factor.average, self.gradients.factor.average
        if a is None or g is None:
            return {}
        pairs = zip(self.names, self.inputs.index, self.gradients.index, strict=True)
        return {name: Factors(a[i].clone(), g[j].clone()) for name, i, j in pairs}
