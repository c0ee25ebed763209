"""What an update rule is given, and what the two rules share."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from .._curvature.block import Block, as_real
from .._curvature.products import Matrices, Products
from .._recipe import Recipe
from ..kernels._memory import real_type

State = dict[Tensor, dict[str, Tensor]]
Shapes = dict[str, tuple[int, ...]]
Gradients = dict[Tensor, Tensor]


@dataclass
class Checked:
    """The gradients of a step that goes ahead, though the device may yet mask it.

    Attributes:
        raw: dense or coalesced, and in a masked step not finite.
        live: 1 if the step counts, else 0: a tensor on the device unless the host has seen it.
        norm: of all gradients together.
        loss_terms, loss_scale: what the gradients have been divided by, and the rows have not.
    """

    raw: Gradients
    live: float | Tensor
    norm: float | Tensor
    loss_terms: float = 1
    loss_scale: Tensor | None = None

    @cached_property
    def grads(self) -> Gradients:
        """The gradients as dense tensors, which in a masked step are zero."""
        grads = {parameter: grad.to_dense() for parameter, grad in self.raw.items()}
        if not isinstance(self.live, Tensor):
            return grads
        good = self.live > 0
        return {parameter: grad.where(good, 0) for parameter, grad in grads.items()}

    @cached_property
    def moving(self) -> float | Tensor:
        """Whether the step counts and, besides, any gradient differs from zero."""
        if isinstance(self.norm, Tensor):
            return (self.norm > 0) * self.live
        return float(self.norm > 0)


@dataclass
class Step:
    """One step's inputs.

    Attributes:
        index: how many steps came before it.
        revision: changes whenever the blocks or their roots may have.
        every_block: those of the model, trained or not.
        precondition: multiplies each block's matrices by its roots. Collective.
        groups: each parameter's group.
        kernels: whether native code may run.
        workspace: the rule's own, until the parameters or their state are replaced.
    """

    recipe: Recipe
    index: int
    revision: int
    checked: Checked
    every_block: list[Block]
    precondition: Products
    groups: dict[Tensor, dict[str, Any]]
    kernels: bool
    workspace: dict[str, Any]

    def join(self) -> Matrices:
        """Arrange the gradients as the blocks' matrices."""
        grads = self.checked.grads
        return {block: block.join(grads) for block in self.every_block if block.weight in grads}

    def split(self, directions: Matrices) -> Gradients:
        """Undo :meth:`join`, and apply ``recurrent_rate``."""
        found: Gradients = {}
        for block, matrices in directions.items():
            if block.kind == "recurrent" and self.recipe.recurrent_rate != 1:
                matrices = matrices * self.recipe.recurrent_rate
            found |= block.split(matrices)
        return {p: part for p, part in found.items() if p in self.checked.grads}


def owners(blocks: Iterable[Block], trained: Container[Tensor]) -> dict[Tensor, Block]:
    """Map weights and biases to their blocks. A bias has none unless its weight is trained."""
    blocks = [block for block in blocks if block.weight in trained]
    return {p: block for block in blocks for p in (block.weight, block.bias) if p is not None}


def saved_tensors(entry: dict[str, Tensor], parameter: Tensor, shapes: Shapes) -> dict[str, Tensor]:
    """Return a parameter's state. It starts at zero, and follows a model that is moved or cast."""
    dtype = real_type(as_real(parameter).dtype)
    for name, shape in shapes.items():
        if name not in entry or entry[name].shape != shape:
            entry[name] = torch.zeros(shape, dtype=dtype, device=parameter.device)
        entry[name] = entry[name].to(parameter.device, dtype).contiguous()
    return {name: entry[name] for name in shapes}


def unless_pruned(direction: Tensor, parameter: Tensor, grad: Tensor) -> Tensor:
    """Drop what the roots have mixed into the entries that are zero and have no gradient."""
    return direction * grad.logical_or(parameter)
