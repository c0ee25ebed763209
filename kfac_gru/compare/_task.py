"""What is trained in a comparison."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Task:
    """A model, its data and its loss.

    A batch is a tensor, a ``PackedSequence``, or tuples, lists and dicts of them. Under MPI it
    is split along the first dimension of every tensor. It is moved to the device, but for a
    tensor under a key or field whose name ends in "lengths", which packing wants on the CPU.

    Attributes:
        name: Names the task in tables, and its plot file.
        model: Builds a new model. It is called with torch's global generator seeded.
        batches: Gives training batches, drawing any randomness from its argument. It is called
            again whenever they run out.
        validation: Held-out batches. The validation loss is the mean of their losses.
        loss: Maps the model and a batch to a scalar, a mean over the batch.
        steps: The full budget of a run.
        version: Part of the key of saved runs. Change it when the data or the code changes.
        rate, weight_decay: Where AdamW's search starts. Muon's and SOAP's start at its best.
    """

    name: str
    _: KW_ONLY
    model: Callable[[], nn.Module]
    batches: Callable[[torch.Generator], Iterable[Any]]
    validation: Sequence[Any]
    loss: Callable[[Any, Any], Tensor]
    steps: int
    version: str = ""
    rate: float = 0.01
    weight_decay: float = 0.01

    def __post_init__(self) -> None:
        if not self.name or set(self.name) & set("/\\"):
            raise ValueError(f"name must be usable as a file name, got {self.name!r}")
        if self.steps < 1:
            raise ValueError(f"steps must be at least 1, got {self.steps}")
        if not (0 < self.rate < math.inf and 0 <= self.weight_decay < math.inf):
            raise ValueError(
                "rate must be above 0 and weight_decay at least 0, "
                f"got {self.rate} and {self.weight_decay}"
            )
        if isinstance(self.model, nn.Module):
            raise TypeError("model must be a function that builds a new module for each run")
        if len(self.validation) == 0:
            raise ValueError("validation must hold at least one batch")
