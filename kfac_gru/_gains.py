"""The RMS of a block's update at a rate of 1, from its shape and the variance of its inputs.

The numbers were fitted by search. Checkpoints resume with them, so they cannot change in place.
"""

import math

import torch
from torch import Tensor

from ._block import Block
from ._factor import diagonal, real_type

# For each role of a gate: the factor and the power of the weakness for the matrix on the input,
# and the factor for the matrix on the state.
_ROLES = {
    "filter": (4.6, 0.55, 1.9),
    "memory": (1.7, 0.55, 1.8),
    "candidate": (0.26, 0.75, 0.85),
    "plain": (1.6, 0.7, 1.0),
}


def uniform(block: Block) -> float:
    """Return the one gain that all of a block's gates have in the ``"normalized"`` update."""
    if block.kind == "embedding":
        return 2.6
    if block.feedback:
        return 1.05 * _state_shape(block)
    if block.kind == "recurrent":
        return 1.6 * _input_shape(block) * math.pow(_weakness(block), 2 / 3)
    return 1.2 * _input_shape(block) * math.pow(_weakness(block), 0.2)


def by_gate(block: Block) -> Tensor:
    """Return the gains ``[gates, 1, 1]`` of the ``"adaptive"`` update."""
    rows = [_ROLES[role] for role in block.roles or ["plain"] * len(block.names)]
    if block.kind == "embedding":
        gains = [3.6]
    elif block.feedback:
        gains = [factor * _state_shape(block) for _, _, factor in rows]
    elif block.kind == "recurrent":
        shape, weakness = _input_shape(block), _weakness(block)
        gains = [factor * shape * weakness**power for factor, power, _ in rows]
    else:
        gains = [2.4 * _input_shape(block) * _weakness(block) ** 0.3] * len(block.names)
    weight = block.weight
    return torch.tensor(gains, dtype=real_type(weight.dtype), device=weight.device).view(-1, 1, 1)


def _state_shape(block: Block) -> float:
    return math.pow(64 / block.weight[0].numel(), 0.4)


def _input_shape(block: Block) -> float:
    outputs, inputs = len(block.weight) // len(block.names), block.weight[0].numel()
    return math.pow(16 / inputs * min(1, 128 / inputs), 0.25) * math.cbrt(min(1, outputs / 64))


def _weakness(block: Block) -> float:
    """Grows as the inputs' variance falls, since weak inputs need large weights."""
    a, variance = block.inputs.factor.average, 1.0
    if a is not None:
        squares = diagonal(a)[:, : block.weight[0].numel()]
        if block.bias is not None and a.dim() == 3:
            squares = squares - 0.95 * a[:, -1, :-1].square()  # A little of the mean counts too.
        variance = max(0.0, float(squares.mean()))
    return 0.3 / (variance + 0.01)
