"""The arithmetic of a step."""

import math
from typing import Any

import torch
from torch import Tensor

from ._block import Block
from ._engine import Engine, Gradients, Live
from ._factor import flush_tiny
from ._recipe import Recipe

Groups = dict[Tensor, dict[str, Any]]
State = dict[Tensor, dict[str, Tensor]]

_SQUARE_DECAY = 0.99
_FLUSH_INTERVAL = 32


def _buffer(state: dict[str, Tensor], name: str, like: Tensor, scalar: bool = False) -> Tensor:
    """Return a state tensor that starts at zero, and follows a model that is moved or cast."""
    if name not in state:
        state[name] = like.new_zeros(() if scalar else like.shape)
    state[name] = state[name].to(like)
    return state[name]


def _rate(recipe: Recipe, block: Block) -> float:
    rates = {"recurrent": recipe.recurrent_rate, "embedding": recipe.embedding_rate}
    return rates.get(block.kind, 1.0)


def _norms(matrices: Tensor) -> Tensor:
    norms: Tensor = torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True)
    return norms.clamp_min_(math.sqrt(torch.finfo(norms.dtype).tiny))


def directions(engine: Engine, grads: Gradients, rates: dict[Tensor, Any]) -> Gradients:
    """Precondition the gradients of the blocks, and clip the result if the rates are known."""
    recipe = engine.recipe
    found: Gradients = {}
    for block, plain, result in engine.precondition(grads):
        if recipe._relative:
            result = result * (_norms(plain) / _norms(result))
        parts = block.split(result * _rate(recipe, block))
        found |= {parameter: part for parameter, part in parts.items() if parameter in grads}
    terms = [(found[p] * grads[p]).sum() * rates[p] ** 2 for p in found if p in rates]
    if recipe.kl_clip is None or not terms:
        return found
    change = torch.stack([term.to(terms[0].device) for term in terms]).sum().abs()
    clip = (recipe.kl_clip / change).sqrt().clamp_max(1)
    return {parameter: part * clip.to(part.device) for parameter, part in found.items()}


def _natural(
    engine: Engine, grads: Gradients, groups: Groups, state: State, live: Live
) -> Gradients:
    """Heavy-ball momentum over the clipped natural gradient."""
    found = directions(engine, grads, {p: group["lr"] for p, group in groups.items()})
    for parameter, part in found.items():
        velocity = _buffer(state[parameter], "momentum", part)
        found[parameter] = velocity.mul_(1 - (1 - groups[parameter]["momentum"]) * live).add_(part)
    return found


def _normalized(
    engine: Engine, grads: Gradients, groups: Groups, state: State, live: Live
) -> Gradients:
    recipe = engine.recipe
    ahead = {}
    for site in engine.sites:
        for block in site.blocks:
            for p in (block.weight, block.bias) if block.weight in grads else ():
                if p in grads:
                    beta = groups[p]["momentum"]
                    mean = _buffer(state[p], "momentum", grads[p]).lerp_(
                        grads[p], (1 - beta) * live
                    )
                    ahead[p] = grads[p].lerp(mean, beta)
    found: Gradients = {}
    for block, plain, result in engine.precondition(ahead):
        size = math.sqrt(result[0].numel()) * _rate(recipe, block)
        found |= {
            p: v for p, v in block.split(result * (size / _norms(result))).items() if p in grads
        }
    return found


def _adam(grad: Tensor, beta: float, state: dict[str, Tensor], live: Live) -> Tensor:
    """Adam's direction, with an epsilon that is relative to the tensor's gradients."""
    mean = _buffer(state, "mean", grad).lerp_(grad, (1 - beta) * live)
    square = _buffer(state, "square", grad).lerp_(grad * grad, (1 - _SQUARE_DECAY) * live)
    count = _buffer(state, "count", grad, scalar=True).add_(live).clamp_min(1)
    spread = (square / (1 - _SQUARE_DECAY**count)).sqrt_()
    spread += 1e-6 * spread.mean() + math.sqrt(torch.finfo(grad.dtype).tiny)
    return mean / spread.mul_(1 - beta**count)


def step(engine: Engine, grads: Gradients, groups: Groups, state: State, live: Live) -> None:
    """Move every parameter that has a gradient."""
    recipe = engine.recipe
    rule = _normalized if recipe.update == "normalized" else _natural
    found = rule(engine, grads, groups, state, live)
    for parameter, grad in grads.items():
        group = groups[parameter]
        rate = group["lr"] * live
        if group["weight_decay"]:
            parameter.mul_(1 - rate * group["weight_decay"])
        if (direction := found.get(parameter)) is None:
            direction = _adam(grad, group["momentum"], state[parameter], live)
            rate = rate * recipe.fallback_rate
        if isinstance(rate, Tensor):
            parameter.addcmul_(direction, rate, value=-1)
        else:
            parameter.add_(direction, alpha=-rate)
        if engine.recorder.step % _FLUSH_INTERVAL == 0:
            for name in state[parameter].keys() & {"momentum", "mean"}:
                state[parameter][name] = flush_tiny(state[parameter][name])
