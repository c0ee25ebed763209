"""Move along the blocks' directions, and along Adam's where a parameter has no block."""

import math

import torch
from torch import Tensor

from .._guard import Flag, Gradients
from .._settings import Ramp, Schedule
from ..kernels._moments import flush_tiny
from .rule import Shapes, State, Step, buffer, unless_pruned

#: Programs that name one of the rules which descend here count on these values.
FIRST_DEFAULTS: dict[str, Schedule] = {
    "momentum": 0.78,
    "anneal_steps": 150,
    "input_damping": 0.01,
    "gradient_damping": 0.01,
    "factor_decay": 0.75,
    "factor_interval": Ramp(1, 13, 48),
    "inverse_interval": Ramp(1, 39, 76),
}

_SQUARE_DECAY = 0.99
_FLUSH_INTERVAL = 32  # Steps between the removals of state that is about to turn denormal.


def adam_shapes(parameter: Tensor) -> Shapes:
    """Describe the state of the Adam-style update."""
    return {"mean": parameter.shape, "square": parameter.shape, "count": ()}


def _adam(grad: Tensor, beta: float, saved: dict[str, Tensor], live: Flag) -> Tensor:
    """Adam's direction, with an epsilon that is relative to the tensor's gradients."""
    mean = buffer(saved, "mean", grad).lerp_(grad, (1 - beta) * live)
    square = buffer(saved, "square", grad).lerp_(grad * grad, (1 - _SQUARE_DECAY) * live)
    count = buffer(saved, "count", grad.new_empty(())).add_(live).clamp_min(1)
    spread = (square / (1 - _SQUARE_DECAY**count)).sqrt_()
    spread += 1e-6 * spread.mean() + math.sqrt(torch.finfo(grad.dtype).tiny)
    return mean / spread.mul_(1 - beta**count)


def descend(step: Step, found: Gradients, state: State) -> None:
    """Decay each parameter, and move it by the annealed rate times its direction in ``found``."""
    recipe, done, checked, groups = step.recipe, step.index, step.checked, step.groups
    pace = checked.moving
    if recipe.anneal_steps is not None:
        pace = pace * max(0.1, 1 / math.sqrt(1 + done / recipe.anneal_steps))
    for parameter, grad in checked.grads.items():
        group = groups[parameter]
        rate = group["lr"] * pace
        if group["weight_decay"]:
            parameter.mul_(1 - group["lr"] * group["weight_decay"] * checked.live)
        if (direction := found.get(parameter)) is None:
            direction = _adam(grad, group["momentum"], state[parameter], checked.live)
            rate = rate * recipe.fallback_rate
        direction = unless_pruned(direction, parameter, grad)
        if isinstance(rate, Tensor):
            parameter.addcmul_(direction, rate.to(direction), value=-1)
        else:
            parameter.add_(direction, alpha=-rate)
    if done % _FLUSH_INTERVAL == 0:
        for saved in state.values():
            for name in saved.keys() & {"momentum", "mean", "squares"}:
                saved[name] = flush_tiny(saved[name], squared=name == "squares")
