"""What the optimizer tells its user: the summary table and the log."""

import logging
from dataclasses import fields
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from ._curvature.block import Block, Site
from ._curvature.factor import Factor, diagonal
from ._settings import Ramp

if TYPE_CHECKING:
    from ._engine import Engine


def summary(engine: "Engine", fallback: str) -> str:
    """Tabulate each parameter. ``fallback`` says what happens to one that has no block."""
    owners = {
        parameter: (site, block)
        for site in engine.sites
        for block in site.blocks
        for parameter in (block.weight, block.bias)
        if parameter is not None
    }
    table = [("parameter", "shape", "block", "capture", "A", "G")]
    for parameter, name in engine.plan.names.items():
        if parameter not in engine.recorder.trained:
            cells = ("none: not in a parameter group", "", "", "")
        elif not parameter.requires_grad:
            cells = ("none: frozen", "", "", "")
        elif parameter not in owners:
            reason = engine.plan.reasons.get(parameter, "outside the model")
            cells = (f"{fallback}: {reason}", "", "", "")
        elif not _is_trained(engine, owners[parameter][1].weight):
            cells = (f"{fallback}: its weight is not trained", "", "", "")
        else:
            cells = _describe(*owners[parameter])
        table.append((name, "×".join(map(str, parameter.shape)), *cells))
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
    footer = (
        f"steps: {engine.recorder.step}, skipped: {engine.guard.count()}, "
        f"ranks: {engine.group.size}, factors and roots: {_bytes(engine) / 2**20:.2f} MiB"
    )
    return "\n".join([*lines, footer])


def _is_trained(engine: "Engine", parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter in engine.recorder.trained


def _describe(site: Site, block: Block) -> tuple[str, str, str, str]:
    gates = [name.rpartition(".")[2] for name in block.names]
    gates = gates if len(gates) <= 4 else [gates[0], "…", gates[-1]]
    name = block.names[0] if len(gates) == 1 else f"{site.name}.{{{','.join(gates)}}}".lstrip(".")
    sizes = _size(block.inputs.factor), _size(block.gradients.factor)
    return name or "(the model)", site.path or "no rows yet", *sizes


def _size(factor: Factor) -> str:
    size = factor.shape[1]
    return f"{size}×{size}" if len(factor.shape) == 3 else f"{size} diagonal"


def _bytes(engine: "Engine") -> int:
    averages = [factor.average for site in engine.sites for factor in site.factors.values()]
    roots = [side.roots for block in engine.blocks for side in (block.inputs, block.gradients)]
    return sum(tensor.nbytes for tensor in [*averages, *roots] if tensor is not None)


def log_roots(log: logging.Logger, engine: "Engine") -> None:
    """Log the time spent so far at INFO, and each factor's statistics at DEBUG."""
    step = engine.recorder.step
    log.info(
        "step %d: new roots; so far %.3f s averaging factors, %.3f s on roots",
        step,
        engine.seconds["factors"],
        engine.seconds["roots"],
    )
    for site in engine.sites if log.isEnabledFor(logging.DEBUG) else ():
        for factor in site.factors.values():
            if factor.average is not None:
                values = diagonal(factor.average)
                numbers = torch.stack([values.min(), values.mean(), values.max()]).tolist()
                message = "step %d: %s diagonal min %.3g, mean %.3g, max %.3g"
                log.debug(message, step, factor.name, *numbers)


def settings(engine: "Engine") -> list[str]:
    """Describe all that ranks must have in common to join the same collectives."""
    lines = [
        f"placement={engine.placement}",
        f"share_preconditioning={engine.share_preconditioning}",
    ]
    for field in fields(engine.recipe):
        value = getattr(engine.recipe, field.name)
        opaque = callable(value) and not isinstance(value, Ramp)
        lines.append(f"{field.name}={'a function' if opaque else value}")
    lines += [f"the block {block.names[0]}" for block in engine.blocks]
    return lines + [f"{engine.plan.names[p]} in its groups" for p in engine.parameters]
