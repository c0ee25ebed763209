"""What an update rule is given, and what it must provide."""

from collections.abc import Container, Iterable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.products import Matrices, Products
from .._curvature.site import Site
from .._guard import Checked, Gradients
from .._settings import Needs, Schedule, Settings

State = dict[Tensor, dict[str, Tensor]]
Shapes = dict[str, tuple[int, ...]]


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

    recipe: Settings
    index: int
    revision: int
    checked: Checked
    every_block: list[Block]
    precondition: Products
    groups: dict[Tensor, dict[str, Any]]
    kernels: bool
    workspace: dict[str, Any]

    def gradient(self, parameter: Tensor) -> Tensor | None:
        """Return a parameter's gradient, dense or coalesced, if it has one."""
        grad = self.checked.raw.get(parameter)
        if grad is not None and grad.shape != parameter.shape:
            raise RuntimeError(
                f"a parameter of shape {list(parameter.shape)} has a gradient of shape "
                f"{list(grad.shape)}: resize parameters between steps, after zero_grad()"
            )
        return grad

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


class Rule(Protocol):
    """An update rule: a module with these names."""

    NEEDS: Needs
    #: Whether all that changes from step to step is on the device, as a CUDA graph needs.
    CAPTURABLE: bool
    #: Its values for the fields of a recipe whose default depends on the rule.
    DEFAULTS: dict[str, Schedule]
    #: The fields of a recipe that have no effect on it.
    IGNORED: tuple[str, ...]

    def set_gains(self, trained: list[Site], every_site: list[Site], /) -> None:
        """Give the blocks of the ``trained`` sites the ``gain`` to keep until the next roots."""

    def shapes(self, parameter: Tensor, block: Block | None) -> Shapes:
        """Name the tensors in ``state[parameter]``. ``block`` has it as its weight or bias."""

    def step(self, step: Step, state: State) -> None:
        """Move every parameter that has a gradient."""

    def directions(self, step: Step) -> Gradients:
        """Precondition the gradients for another optimizer, with no state."""


def owners(blocks: Iterable[Block], trained: Container[Tensor]) -> dict[Tensor, Block]:
    """Map weights and biases to their blocks. A bias has none unless its weight is trained."""
    blocks = [block for block in blocks if block.weight in trained]
    return {p: block for block in blocks for p in (block.weight, block.bias) if p is not None}


def buffer(saved: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Return a state tensor that starts at zero, and follows a model that is moved or cast."""
    saved[name] = saved[name].to(like) if name in saved else like.new_zeros(like.shape)
    return saved[name]


def unless_pruned(direction: Tensor, parameter: Tensor, grad: Tensor) -> Tensor:
    """Drop what the roots have mixed into the entries that are zero and have no gradient."""
    return direction * grad.logical_or(parameter)


def gate_norms(matrices: Tensor) -> Tensor:
    """Return the norms ``[gates, 1, 1]``."""
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


def at_norms_of(grads: Matrices, directions: Matrices) -> Matrices:
    """Give each gate's direction the norm of its gradient."""
    return {
        block: direction * (gate_norms(grads[block]) / gate_norms(direction)).nan_to_num_(0, 0)
        for block, direction in directions.items()
    }


def at_gradient_norm(step: Step) -> Gradients:
    """Precondition each gate's gradient, and give it its former norm."""
    grads = step.join()
    return step.split(at_norms_of(grads, step.precondition(grads)))
