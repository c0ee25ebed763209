"""The summary table."""

from collections import defaultdict
from collections.abc import Callable
from typing import NamedTuple

from tabulate import tabulate
from torch import Tensor

from .._capture.fused import describe, is_recurrent, why_not
from .._curvature.block import Block, Side
from .._curvature.site import Site
from .._step.engine import Engine

MOST_LINES = 40


class _Line(NamedTuple):
    """``how`` is what becomes of a parameter with no ``block``, or else where its rows are read."""

    name: str
    shape: str
    how: str
    block: str = ""
    a: str = ""
    g: str = ""


#: What the lines of a group have in common, from the finest grouping to the coarsest.
_LIKENESSES: tuple[Callable[[_Line], object], ...] = (
    lambda line: line,
    lambda line: (line.shape, line.how, line.a, line.g),
    lambda line: line.how,
)


def summary(engine: Engine, fallback: str) -> str:
    """Tabulate the parameters. ``fallback`` says what happens to one that has no block."""
    owners = {
        parameter: (site, block)
        for site in engine.sites
        for block in site.blocks
        for parameter in (block.weight, block.bias)
        if parameter is not None
    }
    lines, trained, served = [], 0, 0
    for parameter, name in engine.plan.names.items():
        line = _Line(name, "×".join(map(str, parameter.shape)), "")
        trained += parameter.numel() * _is_trained(engine, parameter)
        if parameter not in engine.recorder.trained:
            line = line._replace(how="none: not in a parameter group")
        elif not parameter.requires_grad:
            line = line._replace(how="none: frozen")
        elif parameter not in owners:
            reason = engine.plan.reasons.get(parameter, "outside the model")
            line = line._replace(how=f"{fallback}: {reason}")
        elif not _is_trained(engine, owners[parameter][1].weight):
            line = line._replace(how=f"{fallback}: its weight is not trained")
        else:
            site, block = owners[parameter]
            is_found = site.blocks[0].weight in engine.plan.findings.forms
            found = ", found by its use" * (is_found and not site.from_gradient)
            source = "gradient" if site.from_gradient else site.path or "no rows yet"
            sizes = _size(block.inputs), _size(block.gradients)
            line = _Line(*line[:2], source, _name(site, block) + found, *sizes)
            served += parameter.numel() * bool(site.load)
        lines.append(line)
    share = f"{served / max(1, trained):.1%} of {trained:,} trained weights have curvature"
    footer = (
        f"steps: {engine.recorder.step}, skipped: {engine.guard.count()}, "
        f"ranks: {engine.group.size}, transport: {engine.ranks.transport}, "
        f"factors and roots: {_bytes(engine) / 2**20:.2f} MiB, "
        f"recurrent layers: {describe(engine.plan.modules)}"
    )
    return "\n".join([share, _table(lines), *_off_the_kernels(engine), footer])


def _table(lines: list[_Line]) -> str:
    """Give each parameter a line, or if they are too many, the first of each group of like ones."""
    for likeness in _LIKENESSES:
        groups = defaultdict(list)
        for line in lines:
            groups[likeness(line)].append(line)
        if len(groups) <= MOST_LINES:
            break
    table = []
    for group in groups.values():
        name, shape, how, block, a, g = group[0]
        cells = (block, how, a, g) if block else (how, "", "", "")
        table.append((_and_more(name, len(group)), shape, *cells))
    header = ("parameter", "shape", "block", "capture", "A", "G")
    return tabulate(table, header, tablefmt="plain", disable_numparse=True)


def _off_the_kernels(engine: Engine) -> list[str]:
    paths = defaultdict(list)
    for module, path in engine.plan.modules.items():
        if is_recurrent(module) and (reason := why_not(module)):
            paths[reason].append(path or "the model")
    return [f"{_and_more(p[0], len(p))} is not on the kernels: {why}" for why, p in paths.items()]


def _and_more(first: str, count: int) -> str:
    return first if count == 1 else f"{first} (+{count - 1} more)"


def _is_trained(engine: Engine, parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter in engine.recorder.trained


def _name(site: Site, block: Block) -> str:
    gates = [name.rpartition(".")[2] for name in block.names]
    gates = gates if len(gates) <= 4 else [gates[0], "…", gates[-1]]
    name = block.names[0] if len(gates) == 1 else f"{site.name}.{{{','.join(gates)}}}".lstrip(".")
    return name or "(the model)"


def _size(side: Side) -> str:
    _, size, *dense = side.factor.shape
    form = f"{size}×{size}" if dense else f"{size} diagonal"
    if side.roots is None and side.factor.average is not None:
        return f"{form}, no root"
    return f"{form}, rank {side.rank}" if side.rank else form


def _bytes(engine: Engine) -> int:
    averages = [factor.average for site in engine.sites for factor in site.moments]
    roots = [side.roots for block in engine.blocks for side in (block.inputs, block.gradients)]
    return sum(tensor.nbytes for tensor in [*averages, *roots] if tensor is not None)
