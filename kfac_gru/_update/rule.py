"""What an update rule is given, and what it must provide."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from .._curvature.block import Block
from .._guard import Checked, Gradients
from .._settings import Settings

State = dict[Tensor, dict[str, Tensor]]
Matrices = dict[Block, Tensor]
Shapes = dict[str, tuple[int, ...]]


@dataclass
class Step:
    """One step's inputs.

    Attributes:
        index: how many steps came before it.
        blocks: those whose weights have a gradient.
        precondition: multiplies each block's matrices by its roots. Collective.
        groups: each parameter's group.
    """

    recipe: Settings
    index: int
    checked: Checked
    blocks: list[Block]
    precondition: Callable[[Matrices], Matrices]
    groups: dict[Tensor, dict[str, Any]]

    def join(self) -> Matrices:
        """Arrange the gradients as the blocks' matrices."""
        return {block: block.join(self.checked.grads) for block in self.blocks}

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

    #: Whether only the shapes of the factors matter, and not their scales.
    RELATIVE: bool
    #: The fields of a recipe that have no effect on it.
    IGNORED: tuple[str, ...]

    def gain(self, block: Block) -> float | Tensor | None:
        """Return what to keep as ``block.gain`` until the next roots."""

    def shapes(self, parameter: Tensor, block: Block | None) -> Shapes:
        """Name each tensor that ``state[parameter]`` may hold. ``block`` has it as its weight."""

    def step(self, step: Step, state: State) -> None:
        """Move every parameter that has a gradient."""

    def directions(self, step: Step) -> Gradients:
        """Precondition the gradients for another optimizer, with no state."""


def buffer(saved: dict[str, Tensor], name: str, like: Tensor) -> Tensor:
    """Return a state tensor that starts at zero, and follows a model that is moved or cast."""
    saved[name] = saved[name].to(like) if name in saved else like.new_zeros(like.shape)
    return saved[name]


def gate_norms(matrices: Tensor) -> Tensor:
    """Return the norms ``[gates, 1, 1]``."""
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms


def at_gradient_norm(step: Step) -> Gradients:
    """Precondition each gate's gradient, and give it its former norm."""
    plain = step.join()
    return step.split(
        {
            block: result * (gate_norms(plain[block]) / gate_norms(result)).nan_to_num_(0, 0)
            for block, result in step.precondition(plain).items()
        }
    )
