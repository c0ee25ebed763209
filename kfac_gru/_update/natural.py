"""The ``"natural"`` update: heavy-ball momentum over the clipped natural gradient."""

import torch
from torch import Tensor

from .._curvature.block import Block
from .._curvature.site import Site
from .._guard import Gradients
from .._settings import Needs
from .descent import FIRST_DEFAULTS, adam_shapes, descend
from .rule import Shapes, State, Step, buffer

NEEDS = Needs()
CAPTURABLE = False
DEFAULTS = FIRST_DEFAULTS
IGNORED: tuple[str, ...] = ("shrinkage",)


def set_gains(trained: list[Site], every_site: list[Site]) -> None:
    """The factors alone set the size of a step."""


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    return adam_shapes(parameter) if block is None else {"momentum": parameter.shape}


def directions(step: Step) -> Gradients:
    """Precondition the gradients of the blocks, and clip the result if the rates are known."""
    recipe, grads = step.recipe, step.checked.grads
    found = step.split(step.precondition(step.join()))
    rates = {parameter: group["lr"] for parameter, group in step.groups.items()}
    if recipe.kl_clip is None or not rates.keys() & found.keys():
        return found
    terms = [(found[p] * grads[p]).sum() * rates[p] ** 2 for p in found if p in rates]
    change = torch.stack([term.to(terms[0].device) for term in terms]).sum().abs()
    clip = (recipe.kl_clip / change).sqrt().clamp_max(1)
    return {parameter: part * clip.to(part.device) for parameter, part in found.items()}


def step(step: Step, state: State) -> None:
    found = directions(step)
    for parameter, part in found.items():
        kept = 1 - (1 - step.groups[parameter]["momentum"]) * step.checked.live
        found[parameter] = buffer(state[parameter], "momentum", part).mul_(kept).add_(part)
    descend(step, found, state)
