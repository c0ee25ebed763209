"""The textbook rule, ``"natural"``: heavy-ball momentum over the clipped natural gradient."""

import math

import torch
from torch import Tensor

from .._curvature.block import Block, as_real
from ..kernels._moments import flush_tiny
from . import adam, rounding
from .rule import Gradients, Shapes, State, Step, saved_tensors, unless_pruned

_SQUARE_DECAY, _EPSILON = 0.99, 1e-6
_FLUSH_INTERVAL = 32  # Steps between the removals of momentum that is about to turn denormal.


def shapes(parameter: Tensor, block: Block | None) -> Shapes:
    return adam.shapes(as_real(parameter)) if block is None else {"momentum": parameter.shape}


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
    recipe, live, found = step.recipe, step.checked.live, directions(step)
    pace = step.checked.moving
    if recipe.anneal_steps is not None:
        pace = pace * max(0.1, 1 / math.sqrt(1 + step.index / recipe.anneal_steps))
    for parameter, grad in step.checked.grads.items():
        group, entry = step.groups[parameter], state[parameter]
        rate, beta = group["lr"] * pace, group["momentum"]
        if parameter in found:
            (momentum,) = saved_tensors(entry, parameter, {"momentum": parameter.shape}).values()
            direction = momentum.mul_(1 - (1 - beta) * live).add_(found[parameter])
        else:
            saved = saved_tensors(entry, parameter, shapes(parameter, None))
            direction, rate = _adam(grad, saved, beta, live), rate * recipe.fallback_rate
        weight = as_real(parameter)
        with rounding.widened(weight, rounding.copy_of(weight, entry), None) as weight:
            if group["weight_decay"]:
                weight.mul_(1 - group["lr"] * group["weight_decay"] * live)
            weight.sub_(unless_pruned(direction, weight, grad).mul_(rate))
        if step.index % _FLUSH_INTERVAL == 0:
            entry["momentum"].copy_(flush_tiny(entry["momentum"]))


def _adam(grad: Tensor, saved: dict[str, Tensor], beta: float, live: float | Tensor) -> Tensor:
    """Return Adam's direction, with an epsilon that is relative to the tensor's gradients."""
    saved["steps"].add_(live)
    momentum, rms = adam.moments(grad, saved, (beta, _SQUARE_DECAY), live)
    return momentum / (rms + _EPSILON * rms.mean() + math.sqrt(torch.finfo(grad.dtype).tiny))
