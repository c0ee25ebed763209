"""Size each block's step by its *reach*: how many times the rate it moves the layer's outputs."""

import math

import torch
from torch import Tensor

from .. import _constants as c
from .._curvature.block import Block, overwritten
from .._curvature.evidence import doubt
from .._curvature.factor import diagonal
from .._curvature.site import Site
from .._curvature.units import input_scales


def set_gains(trained: list[Site], step: int) -> None:
    """Give each block that has factors its ``scales``, its ``gain`` and its ``decay``."""
    heads = [site for site in trained if site.is_head]
    # A layer's gradient has no more independent terms than the model makes predictions.
    predictions = max(map(_rows, heads), default=math.inf)
    traces = [t.sum() for site in heads if (t := _trace(site.blocks[0])) is not None]
    usual = torch.stack([t.to(traces[0]) for t in traces]).mean() if traces else None
    for site in trained:
        rows = _rows(site)
        trust = (1 + c.ENOUGH_ROWS / min(rows, predictions)) ** -c.TRUST_POWER
        for block in (b for b in site.blocks if b.inputs.factor.average is not None):
            scales, unit = _scales_and_unit(block)
            gain, share = unit * trust * c.REACH, torch.ones_like(unit)
            if site.is_head:  # The loss holds its weights as far as a batch has rows for each.
                gain, share = gain * c.HEAD_REACH, share * min(1, block.shape[1] / rows)
            elif site.from_gradient and block.kind != "embedding":  # It may be a head, or not.
                gain, share = gain * c.DENSE_REACH, share * min(1, block.shape[1] / rows)
            elif block.kind != "embedding":
                restraint = _restraint(block, usual)
                gain = gain * _hidden_reach(site, block) * restraint
                share = _decay_share(block, scales).clamp(min=doubt(site, block, step))
                share = share * restraint**2
            block.scales = overwritten(block.scales, scales)
            block.gain = overwritten(block.gain, gain)
            block.decay = overwritten(block.decay, share * trust**2)


def _rows(site: Site) -> float:
    """Count a step's rows, without those of a dense layer that the loss leaves out."""
    nonzero = site.blocks[0].gradients.factor.nonzero
    share = (
        1
        if site.from_gradient or nonzero is None or nonzero.average is None
        else nonzero.average.item()
    )
    return max(1, site.load * share)


def _hidden_reach(site: Site, block: Block) -> Tensor | float:
    """Return each gate's multiple of the reach.

    A recurrent gate with a quarter of the gradient of the loudest goes twice as far.
    """
    if block.kind != "recurrent" or (trace := _trace(block)) is None:
        return c.DENSE_REACH if block.kind == "dense" else 1
    peers = (own for own in site.blocks if len(own.names) == len(block.names))  # No projection.
    loudest = torch.cat([t for own in peers if (t := _trace(own)) is not None]).max()
    return (loudest / trace).nan_to_num(1).pow(0.25).clamp(max=c.HEAD_REACH)


def _restraint(block: Block, usual: Tensor | None) -> Tensor | float:
    """Return a factor for steps that later layers and time steps amplify too much.

    They enlarge a change of a gate's outputs as much as backward enlarges the heads' gradients,
    whose trace is ``usual``, on the way to that gate.
    """
    if usual is None or (trace := _trace(block)) is None:
        return 1
    amplification = (trace / usual.to(trace)).sqrt().nan_to_num(0, 0)
    return (c.MOST_AMPLIFIED / amplification).clamp(max=1)


def _decay_share(block: Block, scales: Tensor) -> Tensor:
    """Return the part of the decay that a hidden block needs, since the loss holds the rest.

    It does so as far as the block has outputs for each input. A large input counts as many, since
    it is the decay that brings its weights down to size.
    """
    _, outputs, inputs = block.arrangement.shape
    sizes = 1 / scales[..., :inputs].clamp(max=1)
    return (sizes.sum(2, keepdim=True) / outputs).clamp(max=1)


def _trace(block: Block) -> Tensor | None:
    """Return each gate's running part of the model's ``Σ ‖g‖²``, once it has had rows."""
    trace = block.gradients.factor.trace
    if trace is None or trace.average is None:
        return None
    return trace.average[list(block.gradients.index)].unsqueeze(2)


def _scales_and_unit(block: Block) -> tuple[Tensor, Tensor]:
    """Return each column's scale ``[gates, 1, columns]``, and each gate's gain for a reach of 1."""
    factor, (gates, _, columns) = block.inputs.factor, block.shape
    assert factor.average is not None
    if block.kind == "embedding":  # One input acts at a time, and it is 1.
        ones = factor.average.new_ones(gates, 1, columns)
        return ones, ones[..., :1] / math.sqrt(1 + c.LEAST_SQUARE)
    index = list(block.inputs.index)
    scales = input_scales(factor)[index].unsqueeze(1)
    squares = diagonal(factor.average)[index].unsqueeze(1) * scales**2
    return scales, (squares + c.LEAST_SQUARE).sum(2, keepdim=True).rsqrt()
