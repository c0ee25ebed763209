"""Size each block's step by its *reach*: how many times the rate it moves the layer's outputs."""

import math

import torch
from torch import Tensor

from .._curvature.block import Block, overwritten
from .._curvature.factor import diagonal
from .._curvature.site import Site
from .._curvature.units import input_scales

#: Later layers amplify what a hidden one changes, and nothing amplifies a head.
#: "input" is for the projections into a recurrent or an attention layer.
REACH = {"head": 90.0, "dense": 60.0, "state": 38.0, "input": 28.0, "embedding": 24.0}
#: A sigmoid passes on less of a change than a tanh does. A GRU's reset gate then meets a tanh too.
GATE_REACH = {"r": 3.0, "i": 1.6, "f": 1.6, "o": 1.6}
#: Under dropout a weight's roots are nearly flat, so a step of one length moves the outputs more.
DROPPED_REACH = 0.6
#: A recurrent gate that later steps and layers amplify by ``α`` reaches at most this over ``√α``...
AMPLIFIED_REACH = 50.0
#: ...but keeps this part of its reach. So does a dense layer that a layer norm amplifies.
LEAST_AMPLIFIED = 0.6
#: The gradient of fewer rows is noisier, and gets smaller steps.
ENOUGH_ROWS, TRUST_POWER = 8192, 0.375
#: A layer with fewer inputs decays less.
ENOUGH_INPUTS = 32
FIRST_TRUST = 0.4  # Until a block has had rows.
#: Added to each input's mean square. Without it, a model that shrinks a layer's inputs to escape
#: the noise of its steps would only get larger steps.
LEAST_SQUARE = 0.3


def first_gain(block: Block) -> float:
    """Return the gain of a block that has no factors yet."""
    inputs = 1 if block.kind == "embedding" else block.shape[2]  # Those that act at once.
    return _reach(block, False) * FIRST_TRUST / math.sqrt(inputs)


def set_gains(trained: list[Site], _: list[Site]) -> None:
    """Give each block that has factors its ``scales``, its ``gain`` and its ``decay``."""
    # A layer's gradient has no more independent terms than the model makes predictions.
    counts = {site: _rows(site) for site in trained}
    predictions = max((counts[site] for site in trained if site.is_head), default=math.inf)
    heads = [t for site in trained if site.is_head and (t := _trace(site.blocks[0])) is not None]
    for site, rows in counts.items():
        calm = (min(rows, predictions) / ENOUGH_ROWS) ** TRUST_POWER
        trust = min(1, calm)
        for block in (b for b in site.blocks if b.inputs.factor.average is not None):
            scales, unit = _scales_and_gain(block)
            gain = unit * (trust * _reach(block, site.is_head))
            gain *= DROPPED_REACH if site.is_dropped else 1
            if block.kind == "dense" and not site.is_head:
                gain = torch.where(_is_normalized(block), gain * LEAST_AMPLIFIED, gain)
            if block.kind == "recurrent":
                for own, name in zip(gain, block.names, strict=True):
                    own *= GATE_REACH.get(name[-1], 1)
                if heads and (trace := _trace(block)) is not None:
                    most = AMPLIFIED_REACH * _amplification(trace, heads).rsqrt()
                    # It is noise that must not be amplified, so the bound rises with any batch.
                    gain = (unit * calm * most).clamp(LEAST_AMPLIFIED * gain, gain)
            block.scales = overwritten(block.scales, scales)
            block.gain = overwritten(block.gain, gain)
            loose = _looseness(block, scales, site.is_head, rows)
            block.decay = overwritten(block.decay, torch.full_like(gain, trust**2) * loose)


def _rows(site: Site) -> float:
    """Count a step's rows, without those of a dense layer that the loss leaves out."""
    nonzero = site.blocks[0].gradients.factor.nonzero
    share = 1 if nonzero is None or nonzero.average is None else nonzero.average.item()
    return max(1, site.load * share)


def _looseness(block: Block, scales: Tensor, is_head: bool, rows: float) -> Tensor | float:
    """Return the part of the decay that a block needs, since the loss itself holds the rest.

    It holds a head as far as a batch has rows for each output, and a layer that has few inputs.
    A large input counts as many, since it is the decay that brings its weights down to size.
    """
    _, outputs, inputs = block.arrangement.shape
    if block.kind == "embedding":
        return 1
    if is_head:
        return min(1, outputs / rows)
    sizes = 1 / scales[..., :inputs].clamp(max=1)
    return (sizes.sum(2, keepdim=True) / ENOUGH_INPUTS).clamp(max=1)


def _is_normalized(block: Block) -> Tensor:
    """Tell for each gate whether its output gradients sum to zero, as before a layer norm."""
    g = block.gradients.factor.average
    assert g is not None
    g = g[list(block.gradients.index)]
    return (g.flatten(1).sum(1) < 1e-3 * diagonal(g).sum(1)).view(-1, 1, 1)


def _trace(block: Block) -> Tensor | None:
    """Return each gate's running ``Σ ‖g‖²``, once it has had rows."""
    trace = block.gradients.factor.trace
    if trace is None or trace.average is None:
        return None
    return trace.average[list(block.gradients.index)].unsqueeze(2)


def _amplification(trace: Tensor, heads: list[Tensor]) -> Tensor:
    """Return how much later layers enlarge a change of each gate's outputs, or 0 if unknown.

    Backward takes the heads' gradients through the same Jacobians, and enlarges them as much.
    """
    usual = torch.stack([head.sum().to(trace) for head in heads]).mean()
    return (trace / usual).sqrt().nan_to_num(0, 0)


def _reach(block: Block, is_head: bool) -> float:
    role = "head" if is_head else "state" if block.feedback else block.kind
    return REACH.get(role, REACH["input"])


def _scales_and_gain(block: Block) -> tuple[Tensor, Tensor]:
    """Return each column's scale ``[gates, 1, columns]``, and each gate's gain for a reach of 1."""
    factor, (gates, _, columns) = block.inputs.factor, block.shape
    assert factor.average is not None
    if block.kind == "embedding":  # One input acts at a time, and it is 1.
        ones = factor.average.new_ones(gates, 1, columns)
        return ones, ones[..., :1] / math.sqrt(1 + LEAST_SQUARE)
    index = list(block.inputs.index)
    scales = input_scales(factor)[index].unsqueeze(1)
    squares = diagonal(factor.average)[index].unsqueeze(1) * scales**2
    return scales, (squares + LEAST_SQUARE).sum(2, keepdim=True).rsqrt()
