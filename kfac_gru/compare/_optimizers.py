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
from ._search import Point

REFERENCE = "adamw"
NAMES = ("kfac", "kfac-natural", "kfac-lbann", "sgd", "adamw", "muon", "soap")
FIRST_RATE = 0.01
_VOCABULARY = 1000


@dataclass(frozen=True, eq=False)
class Entrant:
    """A named optimizer.

    Attributes:
        build: Takes the model and whatever is tuned: a rate, or a rate and a weight decay.
        first: From the best point known for AdamW, where the search starts; ``None`` for an entrant
            that is not tuned.
    """

    name: str
    build: Callable[..., Optimizer]
    first: Callable[[Point], Point] | None

    def at(self, point: Point | None) -> Callable[[nn.Module], Optimizer]:
        tuned = [value for value in point or () if value is not None]
        return lambda model: self.build(model, *tuned)


def rate_tuned(name: str, build: Callable[..., Optimizer], rate: float = FIRST_RATE) -> Entrant:
    return Entrant(name, build, lambda _: Point(rate))


def built_in(name: str, comm: Any = None) -> Entrant:
    """The entrant for one of `NAMES`."""
    if name not in NAMES:
        raise SetupError(f"unknown optimizer '{name}'; choose from {', '.join(NAMES)}")
    if name == "kfac":
        return Entrant(name, lambda model: KFAC(model, comm=comm), None)
    if name.startswith("kfac-"):
        recipe = Recipe.preset(name.removeprefix("kfac-"))
        return rate_tuned(name, lambda m, lr: KFAC(m, lr, recipe=recipe, comm=comm), recipe.lr)
    if name == "sgd":
        return rate_tuned(name, _sgd, 0.4)
    if name == "soap":
        require("compare", "pytorch_optimizer")
    builds: dict[str, Callable[..., Optimizer]] = {
        "adamw": lambda model, lr, decay: adamw(list(model.parameters()), lr, decay),
        "muon": MuonWithAdamW,
        "soap": _soap,
    }
    # At one rate, all three take steps of about the same size.
    return Entrant(name, builds[name], lambda known: known)


def describe(optimizer: Optimizer) -> str:
    """The settings of an optimizer, in the same words in every process."""
    plain = (int, float, str, tuple)
    settings = {k: v for k, v in sorted(optimizer.defaults.items()) if isinstance(v, plain)}
    return f"{type(optimizer).__name__} {settings} {getattr(optimizer, 'recipe', '')}".strip()


def _sgd(model: nn.Module, lr: float) -> Optimizer:
    return torch.optim.SGD(model.parameters(), lr, momentum=0.9, nesterov=True)


def _soap(model: nn.Module, lr: float, decay: float) -> Optimizer:
    """SOAP, with no basis for a vocabulary's side: that would cost more than the rest of a step."""
    from pytorch_optimizer import SOAP

    weights = (m.weight for m in model.modules() if isinstance(m, nn.Embedding | nn.Linear))
    tall = dict.fromkeys(w for w in weights if len(w) >= max(_VOCABULARY, w.shape[1] + 1))
    groups: list[dict[str, Any]] = [{"params": [p for p in model.parameters() if p not in tall]}]
    groups += [{"params": [w], "max_precondition_dim": w.shape[1]} for w in tall]
    optimizer: Optimizer = SOAP(
        groups, lr, betas=(0.95, 0.95), weight_decay=decay, precondition_frequency=10
    )
    return optimizer
