"""The summary table."""

from tabulate import tabulate
from torch import Tensor

from .._capture.fused import describe, is_recurrent, why_not
from .._curvature.block import Block, Side
from .._curvature.site import Site
from .._step.engine import Engine


def summary(engine: Engine, fallback: str) -> str:
    """Tabulate each parameter. ``fallback`` says what happens to one that has no block."""
    owners = {
        parameter: (site, block)
        for site in engine.sites
        for block in site.blocks
        for parameter in (block.weight, block.bias)
        if parameter is not None
    }
    table = []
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
            if owners[parameter][0].blocks[0].weight in engine.plan.findings.forms:
                cells = (f"{cells[0]}, found by its use", *cells[1:])
        table.append((name, "×".join(map(str, parameter.shape)), *cells))
    header = ("parameter", "shape", "block", "capture", "A", "G")
    lines = tabulate(table, header, tablefmt="plain", disable_numparse=True)
    footer = (
        f"steps: {engine.recorder.step}, skipped: {engine.guard.count()}, "
        f"ranks: {engine.group.size}, factors and roots: {_bytes(engine) / 2**20:.2f} MiB, "
        f"recurrent layers: {describe(engine.plan.modules)}"
    )
    notes = [
        f"{path or 'the model'} is not on the kernels: {reason}"
        for module, path in engine.plan.modules.items()
        if (reason := why_not(module) if is_recurrent(module) else "")
    ]
    return "\n".join([lines, *notes, footer])


def _is_trained(engine: Engine, parameter: Tensor) -> bool:
    return parameter.requires_grad and parameter in engine.recorder.trained


def _describe(site: Site, block: Block) -> tuple[str, str, str, str]:
    gates = [name.rpartition(".")[2] for name in block.names]
    gates = gates if len(gates) <= 4 else [gates[0], "…", gates[-1]]
    name = block.names[0] if len(gates) == 1 else f"{site.name}.{{{','.join(gates)}}}".lstrip(".")
    sizes = _size(block.inputs), _size(block.gradients)
    return name or "(the model)", site.path or "no rows yet", *sizes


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
