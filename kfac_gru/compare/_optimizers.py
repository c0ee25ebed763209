"""The optimizers that can enter a comparison."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from kfac_gru import KFAC, Recipe

from ._errors import SetupError, require
from ._muon import MuonWithAdamW, adamw

REFERENCE = "adamw"
NAMES = ("kfac", "kfac-natural", "kfac-lbann", "sgd", "adamw", "muon", "soap")
FIRST_RATE = 0.01


@dataclass(frozen=True)
class Entrant:
    """A named optimizer.

    Attributes:
        build: Takes the model and, if the entrant is tuned, a rate.
        first_rate: The middle of the first grid; ``None`` for an entrant that is not tuned.
    """

    name: str
    build: Callable[..., Optimizer]
    first_rate: float | None

    def at(self, rate: float | None) -> Callable[[nn.Module], Optimizer]:
        return self.build if rate is None else lambda model: self.build(model, rate)


def built_in(name: str, comm: Any = None) -> Entrant:
    """The entrant for one of `NAMES`."""
    if name not in NAMES:
        raise SetupError(f"unknown optimizer '{name}'; choose from {', '.join(NAMES)}")
    if name == "kfac":
        return Entrant(name, lambda model: KFAC(model, comm=comm), None)
    if name.startswith("kfac-"):
        recipe = Recipe.preset(name.removeprefix("kfac-"))
        return Entrant(name, lambda model, lr: KFAC(model, lr, recipe=recipe, comm=comm), recipe.lr)
    if name == "sgd":
        return Entrant(name, _sgd, 0.4)
    if name == "soap":
        require("compare", "pytorch_optimizer")
        return Entrant(name, _soap, FIRST_RATE)
    if name == "muon":
        return Entrant(name, MuonWithAdamW, 2 * FIRST_RATE)
    return Entrant(name, lambda model, lr: adamw(list(model.parameters()), lr), FIRST_RATE)


def is_kfac(optimizer: Optimizer) -> bool:
    return isinstance(optimizer, KFAC)


def describe(optimizer: Optimizer) -> str:
    """The settings of an optimizer, in the same words in every process."""
    plain = (int, float, str, tuple)
    settings = {k: v for k, v in sorted(optimizer.defaults.items()) if isinstance(v, plain)}
    return f"{type(optimizer).__name__} {settings} {getattr(optimizer, 'recipe', '')}".strip()


def _sgd(model: nn.Module, lr: float) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True)


def _soap(model: nn.Module, lr: float) -> Optimizer:
    from pytorch_optimizer import SOAP

    optimizer: Optimizer = SOAP(
        model.parameters(), lr, betas=(0.95, 0.95), weight_decay=0.0, precondition_frequency=10
    )
    return optimizer
