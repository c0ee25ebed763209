"""Decide whether the CUDA step may run: on each device it must first agree with its twin."""

from functools import partial

import torch
from torch import Tensor

from .. import _constants
from ..kernels._step import Layout, NativeStep
from ..kernels.cuda import launch
from . import means
from .parts import ENTRY_STATE, GATE_STATE, ROW_STATE, SPAN_STATE
from .stages import Given, Memory, adam_step, block_step

_SHAPE = _GATES, _ROWS, _COLUMNS = 2, 70, 70
_LENGTH, _SPANS = 301, 2  # The second span is short.
_GROUP = {"lr": 0.5, "momentum": 0.5, "weight_decay": 0.0}


def is_passed(like: Tensor) -> bool:
    """Tell whether the kernel for the type and device of ``like`` is right. Warns once."""
    return launch.proven("step", like, partial(_trial, like))


def _trial(like: Tensor, native: bool) -> Tensor:
    """Step a block with two gates and a lone parameter: on, and then back."""
    generator = torch.Generator().manual_seed(0)

    def draw(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(like)

    def zeros(names: tuple[str, ...], *shape: int) -> dict[str, Tensor]:
        return {name: like.new_zeros(shape) for name in names}

    weight, lone, scales = draw(*_SHAPE), draw(1, 1, _LENGTH), draw(_GATES, 1, _COLUMNS).exp()
    gain = draw(_GATES, 1, 1).exp()
    state = zeros((*ENTRY_STATE, "anchor"), *_SHAPE) | zeros(GATE_STATE, _GATES, 1, 1)
    state |= zeros(ROW_STATE, _GATES, _ROWS, 1)
    adam = zeros(("momentum", "square", "average"), 1, 1, _LENGTH)
    adam |= zeros(("steps", "gradient_square"), 1, 1, 1) | zeros(SPAN_STATE, 1, _SPANS, 1)
    cut = {"gates": 1, "rows": _SPANS, "length": _LENGTH}
    work = like.new_zeros(_SHAPE)
    block = {"gates": _GATES, "rows": _ROWS, "columns": _COLUMNS, "gate_stride": work.stride(0)}
    layouts = [
        Layout([weight], {**state, **block, "rate_factor": 1, "shrinkage": 0.01, "row_power": 0.5}),
        Layout([lone], {**adam, **cut, "rate_factor": 1}),
    ]
    layouts[0].fields |= {
        "scales": scales,
        "gain": gain,
        "decay": gain**2,
        "plain": work,
        "whitened": work,
    }
    kernel = NativeStep(layouts, vars(_constants), like) if native else None
    rate, beta = _GROUP["lr"], _GROUP["momentum"]
    rates = like.new_full((1, 1, 1), rate)
    given = Given(scales, gain, 0.01 * gain**2, lambda m: m, 0.5, rates, beta, 0)
    for pull in (1, 1, 2, -2, 2):
        grad, lone_grad = draw(*_SHAPE) + pull, draw(1, 1, _LENGTH)
        if kernel is None:
            descend = partial(weight.sub, alpha=rate)
            weight.copy_(block_step(weight, grad, Memory(**state), given, descend))
            lone.copy_(adam_step(lone, lone_grad, adam, beta, partial(lone.sub, alpha=rate)))
        else:
            kernel.read(weight, grad, _GROUP)
            kernel.read(lone, lone_grad, _GROUP)
            kernel.run(1.0, lambda: None)
    pairs = (weight, state), (lone, adam)
    leads = [own["lead"] if native else means.lead(values, own) for values, own in pairs]
    return torch.cat([own.flatten() for own in (weight, lone, *leads)])
