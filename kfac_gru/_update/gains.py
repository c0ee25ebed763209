"""Size each block's step by its *reach*: how many times the rate it moves the layer's outputs."""

import math

import numpy as np

from .. import _constants as c
from .._curvature.block import Block, overwritten
from .._curvature.evidence import doubt
from .._curvature.host import Array, Readings, send
from .._curvature.site import Site
from .._curvature.units import input_scales


@np.errstate(all="ignore")  # A gate may have no gradient.
def set_gains(trained: list[Site], readings: Readings, step: int) -> None:
    """Give each block that has factors its ``scales``, its ``gain`` and its ``decay``."""
    heads = [site for site in trained if site.is_head]
    # A layer's gradient has no more independent terms than the model makes predictions.
    predictions = max((_rows(site, readings) for site in heads), default=math.inf)
    traces = [t.sum() for site in heads if (t := _trace(site.blocks[0], readings)) is not None]
    usual = sum(traces) / len(traces) if traces else None
    for site in trained:
        rows = _rows(site, readings)
        trust = (1 + c.ENOUGH_ROWS / min(rows, predictions)) ** -c.TRUST_POWER
        for block in site.blocks:
            if (like := block.inputs.factor.average) is None:
                continue
            scales, unit = _scales_and_unit(block, readings)
            gain, share = unit * trust * c.REACH, np.ones_like(unit)
            if site.is_head:  # The loss holds its weights as far as a batch has rows for each.
                gain, share = gain * c.HEAD_REACH, share * min(1, block.shape[1] / rows)
            elif site.from_gradient and block.kind != "embedding":  # It may be a head, or not.
                gain, share = gain * c.DENSE_REACH, share * min(1, block.shape[1] / rows)
            elif block.kind != "embedding":
                restraint = _restraint(block, readings, usual)
                gain = gain * _hidden_reach(site, block, readings) * restraint
                share = np.maximum(_decay_share(block, scales), doubt(site, block, readings, step))
                share = share * restraint**2
            block.scales = overwritten(block.scales, send(scales, like))
            block.gain = overwritten(block.gain, send(gain, like))
            block.decay = overwritten(block.decay, send(share * trust**2, like))


def _rows(site: Site, readings: Readings) -> float:
    """Count a step's rows, without those of a dense layer that the loss leaves out."""
    nonzero = site.blocks[0].gradients.factor.nonzero
    if site.from_gradient or nonzero is None or nonzero not in readings:
        return max(1, site.load)
    return max(1, site.load * float(readings[nonzero].item()))


def _hidden_reach(site: Site, block: Block, readings: Readings) -> Array | float:
    """Return each gate's multiple of the reach.

    A recurrent gate with a quarter of the gradient of the loudest goes twice as far.
    """
    if block.kind != "recurrent" or (trace := _trace(block, readings)) is None:
        return c.DENSE_REACH if block.kind == "dense" else 1
    peers = (own for own in site.blocks if len(own.names) == len(block.names))  # No projection.
    loudest = max(t.max() for own in peers if (t := _trace(own, readings)) is not None)
    return np.minimum((loudest / trace) ** 0.25, c.HEAD_REACH) if loudest else 1


def _restraint(block: Block, readings: Readings, usual: float | None) -> Array | float:
    """Return a factor for steps that later layers and time steps amplify too much.

    They enlarge a change of a gate's outputs as much as backward enlarges the heads' gradients,
    whose trace is ``usual``, on the way to that gate.
    """
    if not usual or (trace := _trace(block, readings)) is None:
        return 1
    return np.minimum(c.MOST_AMPLIFIED * np.sqrt(usual / trace), 1)


def _decay_share(block: Block, scales: Array) -> Array:
    """Return the part of the decay that a hidden block needs, since the loss holds the rest.

    It does so as far as the block has outputs for each input. A large input counts as many, since
    it is the decay that brings its weights down to size.
    """
    _, outputs, inputs = block.arrangement.shape
    sizes: Array = (1 / scales[..., :inputs].clip(max=1)).sum(2, keepdims=True)
    return np.minimum(sizes / outputs, 1)


def _trace(block: Block, readings: Readings) -> Array | None:
    """Return each gate's running part of the model's ``Σ ‖g‖²``, once it has had rows."""
    trace = block.gradients.factor.trace
    return readings[trace][[*block.gradients.index], None] if trace in readings else None


def _scales_and_unit(block: Block, readings: Readings) -> tuple[Array, Array]:
    """Return each column's scale ``[gates, 1, columns]``, and each gate's gain for a reach of 1."""
    factor, index, (gates, _, columns) = block.inputs.factor, [*block.inputs.index], block.shape
    if block.kind == "embedding":  # One input acts at a time, and it is 1.
        scales, squares = np.ones((gates, 1, columns)), np.ones((gates, 1, 1))
    else:
        scales = input_scales(factor, readings)[index, None]
        squares = readings[factor][index, None] * scales**2
    return scales, (squares + c.LEAST_SQUARE).sum(2, keepdims=True) ** -0.5
