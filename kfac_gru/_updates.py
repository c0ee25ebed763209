"""The arithmetic of a step."""

import math
from typing import Any

import torch
from torch import Tensor

from . import _adaptive, _normalized
from ._block import Block
from ._engine import Engine
from ._factor import flush_tiny
from ._guard import Checked, Flag, Gradients
from ._recipe import Recipe
from ._state import State, buffer

Groups = dict[Tensor, dict[str, Any]]

_SQUARE_DECAY = 0.99
_FLUSH_INTERVAL = 32  # Steps between the removals of state that is about to turn denormal.


def _split(recipe: Recipe, block: Block, matrices: Tensor, grads: Gradients) -> Gradients:
    if block.kind == "recurrent" and recipe.recurrent_rate != 1:
        matrices = matrices * recipe.recurrent_rate
    return {p: part for p, part in block.split(matrices).items() if p in grads}


def directions(engine: Engine, grads: Gradients, rates: dict[Tensor, Any]) -> Gradients:
    """Precondition the gradients of the blocks, and clip the result if the rates are known."""
    recipe, plain = engine.recipe, engine.join(grads)
    found: Gradients = {}
    for block, result in engine.precondition(plain).items():
        if recipe._relative:
            before, after = map(_normalized.gate_norms, (plain[block], result))
            result = result * (before / after).nan_to_num_(0, 0)
        found |= _split(recipe, block, result, grads)
    if recipe.kl_clip is None or not rates.keys() & found.keys():
        return found
    terms = [(found[p] * grads[p]).sum() * rates[p] ** 2 for p in found if p in rates]
    change = torch.stack([term.to(terms[0].device) for term in terms]).sum().abs()
    clip = (recipe.kl_clip / change).sqrt().clamp_max(1)
    return {parameter: part * clip.to(part.device) for parameter, part in found.items()}


def _natural(engine: Engine, checked: Checked, groups: Groups, state: State) -> Gradients:
    """Heavy-ball momentum over the clipped natural gradient."""
    found = directions(engine, checked.grads, {p: group["lr"] for p, group in groups.items()})
    for parameter, part in found.items():
        kept = 1 - (1 - groups[parameter]["momentum"]) * checked.live
        found[parameter] = buffer(state[parameter], "momentum", part).mul_(kept).add_(part)
    return found


def _sized(engine: Engine, checked: Checked, groups: Groups, state: State) -> Gradients:
    """Momentum first, then the preconditioner, then a fixed size."""
    grads = engine.join(checked.grads)
    found: Gradients = {}
    if grads:
        momenta = {block: groups[block.weight]["momentum"] for block in grads}
        rule = _adaptive if engine.recipe.update == "adaptive" else _normalized
        ahead, paces = rule.look_ahead(grads, momenta, state, checked.live)
        for block, result in engine.precondition(ahead).items():
            result = rule.rescale(block, result, grads[block], paces[block], state, checked.live)
            found |= _split(engine.recipe, block, result, checked.grads)
    return found


def _adam(grad: Tensor, beta: float, saved: dict[str, Tensor], live: Flag) -> Tensor:
    """Adam's direction, with an epsilon that is relative to the tensor's gradients."""
    mean = buffer(saved, "mean", grad).lerp_(grad, (1 - beta) * live)
    square = buffer(saved, "square", grad).lerp_(grad * grad, (1 - _SQUARE_DECAY) * live)
    count = buffer(saved, "count", grad.new_empty(())).add_(live).clamp_min(1)
    spread = (square / (1 - _SQUARE_DECAY**count)).sqrt_()
    spread += 1e-6 * spread.mean() + math.sqrt(torch.finfo(grad.dtype).tiny)
    return mean / spread.mul_(1 - beta**count)


def step(engine: Engine, checked: Checked, groups: Groups, state: State) -> None:
    """Move every parameter that has a gradient."""
    recipe, done = engine.recipe, engine.recorder.step - 1
    found = (_sized if recipe._relative else _natural)(engine, checked, groups, state)
    pace = checked.moving * recipe._annealing(done)
    for parameter, grad in checked.grads.items():
        group = groups[parameter]
        rate = group["lr"] * pace
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"] * checked.live)
        if (direction := found.get(parameter)) is None:
            direction = _adam(grad, group["momentum"], state[parameter], checked.live)
            rate = rate * recipe.fallback_rate
        if isinstance(rate, Tensor):
            parameter.addcmul_(direction, rate.to(direction), value=-1)
        else:
            parameter.add_(direction, alpha=-rate)
    if done % _FLUSH_INTERVAL == 0:
        for saved in state.values():
            for name in saved.keys() & {"momentum", "mean", "squares"}:
                saved[name] = flush_tiny(saved[name], squared=name == "squares")
