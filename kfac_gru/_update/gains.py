"""Size each block's step by its *reach*: how many times the rate it moves the layer's outputs."""

import math

import torch
from torch import Tensor

from .. import _constants as c
from .._curvature.block import Block, overwritten
from .._curvature.factor import diagonal
from .._curvature.site import Site
from .._curvature.units import input_scales


def set_gains(trained: list[Site]) -> None:
    """Give each block that has factors its ``scales``, its ``gain`` and its ``decay``."""
    heads = [site for site in trained if site.is_head]
    # A layer's gradient has no more independent terms than the model makes predictions.
    predictions = max(map(_rows, heads), default=math.inf)
    traces = [t.sum() for site in heads if (t := _trace(site.blocks[0])) is not None]
    usual = torch.stack([t.to(traces[0]) for t in traces]).mean() if traces else None
    for site in trained:
        rows = _rows(site)
        counted = min(rows, predictions)
        for block in (b for b in site.blocks if b.inputs.factor.average is not None):
            scales, unit = _scales_and_unit(block)
            noise = c.ENOUGH_ROWS / counted * _amplification(site, block, usual)
            gain = unit * _reach(site, block, noise) * (1 + noise) ** -c.TRUST_POWER
            decay = torch.full_like(gain, (1 + c.ENOUGH_ROWS / counted) ** (-2 * c.TRUST_POWER))
            block.scales = overwritten(block.scales, scales)
            block.gain = overwritten(block.gain, gain)
            block.decay = overwritten(block.decay, decay * _looseness(site, block, scales, rows))


def _rows(site: Site) -> float:
    """Count a step's rows, without those of a dense layer that the loss leaves out."""
    nonzero = site.blocks[0].gradients.factor.nonzero
    share = 1 if nonzero is None or nonzero.average is None else nonzero.average.item()
    return max(1, site.load * share)


def _reach(site: Site, block: Block, noise: Tensor | float) -> Tensor | float:
    """Return each gate's. One with a quarter of the gradient of the loudest goes twice as far.

    Weights that read a recurrent state count as dense, but only for the part of their gradient that
    is not ``noise``, which they would feed back.
    """
    if site.is_head or block.kind == "dense":
        return c.REACH * (c.HEAD_REACH if site.is_head else c.DENSE_REACH)
    multiple = 1 + (c.DENSE_REACH - 1) / (1 + noise) if block.feedback else 1
    if block.kind != "recurrent" or (trace := _trace(block)) is None:
        return c.REACH * multiple
    peers = (own for own in site.blocks if len(own.names) == len(block.names))  # No projection.
    loudest = torch.cat([t for own in peers if (t := _trace(own)) is not None]).max()
    return c.REACH * (multiple * (loudest / trace).nan_to_num(1).pow(0.25)).clamp(max=c.HEAD_REACH)


def _amplification(site: Site, block: Block, usual: Tensor | None) -> Tensor | float:
    """Return how much the noise in each gate's steps counts, given a head's ``usual`` trace.

    Later steps and layers enlarge a change of a gate's outputs. Backward takes the heads' gradients
    through the same Jacobians, and enlarges them as much. A dense layer may hold all gates of a
    cell, which no one measure fits, so it counts only as being before a layer norm or not.
    """
    if site.is_dropped:  # It has no roots, so a step of one length moves the outputs more.
        return c.MOST_AMPLIFIED
    if block.kind == "dense" and not site.is_head:
        return 1 + (c.MOST_AMPLIFIED - 1) * _is_normalized(block)
    if block.kind != "recurrent" or usual is None or (trace := _trace(block)) is None:
        return 1
    return (trace / usual.to(trace)).sqrt().nan_to_num(0, 0).clamp(1, c.MOST_AMPLIFIED)


def _looseness(site: Site, block: Block, scales: Tensor, rows: float) -> Tensor | float:
    """Return the part of the decay that a block needs, since the loss itself holds the rest.

    It holds a head as far as a batch has rows for each output, and another layer as far as that
    has outputs for each input. A large input counts as many, since it is the decay that brings
    its weights down to size.
    """
    _, outputs, inputs = block.arrangement.shape
    if block.kind == "embedding":
        return 1
    if site.is_head:
        return min(1, outputs / rows)
    sizes = 1 / scales[..., :inputs].clamp(max=1)
    return (sizes.sum(2, keepdim=True) / outputs).clamp(max=1)


def _is_normalized(block: Block) -> Tensor:
    """Return 1 for each gate whose output gradients sum to zero, as before a layer norm."""
    g = block.gradients.factor.average
    assert g is not None
    g = g[list(block.gradients.index)]
    return (g.flatten(1).sum(1) < 1e-3 * diagonal(g).sum(1)).to(g).view(-1, 1, 1)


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
