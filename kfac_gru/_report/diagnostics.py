"""Named numbers that show what a run is doing. Taking them changes nothing."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from statistics import median

import torch
from torch import Tensor

from .._curvature import host
from .._curvature.block import Block
from .._curvature.refresh import dampings, rooted_matrices
from .._curvature.site import Site
from .._recipe import Recipe
from .._step.engine import Engine
from .._update import means
from .._update.rule import State
from ..kernels._memory import real_type
from ..kernels._precision import NARROW

_FIRST_STEPS = 30  # Until then the momentum is too young to show any noise.
_MOST_NAMES = 64
# A convolution's group, any number, the path before the last name, and all.
_DIFFERENCES = (r"(?<=group)\d+$", r"\d+", r"^.*(?=\.)", r"^.+")
_Numbers = dict[str, Tensor]  # By measure, one for each gate.


def collect(
    engine: Engine, state: State, losses: Iterable[Tensor] | None, is_averaged: bool
) -> dict[str, float]:
    """Return the run's numbers, and each gate's under ``measure/block``."""
    recipe, step = engine.recipe, engine.recorder.step
    blocks = {b: s for s in engine.sites for b in s.blocks if b.weight.requires_grad}
    found = {"steps": float(step), "skipped_steps": float(engine.guard.count())}
    if isinstance(losses, Tensor) or callable(losses):
        raise TypeError("write diagnostics(loss_of(batch) for batch in some_batches)")
    shares, count = ({}, 0) if losses is None else _signal_and_noise(engine, [*blocks], losses)
    if shares:
        signal, noise = sum(own.sum(1).cpu() for own in shares.values()).tolist()  # type: ignore[union-attr]
        if 0 < noise < math.inf:  # A still weaker signal cannot be told from none.
            found["critical_batches"] = noise / max(signal, noise / count**2)
    labels = _labels([name for block in blocks for name in block.names])
    groups: dict[str, list[float]] = defaultdict(list)
    with engine.arithmetic():
        for block, site in blocks.items():
            numbers = _of_factors(block, site, recipe, step)
            if recipe._is_default and "steps" in (saved := state.get(block.weight, {})):
                numbers |= _of_steps(block, saved, is_averaged)
            if block in shares:
                numbers["noise"] = (shares[block][1] / shares[block].sum(0)).clamp(0, 1)
            for measure, values in numbers.items():
                for name, value in zip(block.names, values.flatten().tolist(), strict=True):
                    if math.isfinite(value):
                        groups[f"{measure}/{labels[name] or 'model'}"].append(value)
    return found | {name: median(own) for name, own in groups.items()}


def _labels(names: list[str]) -> dict[str, str]:
    """Put ``*`` for ever more of the names, until they are few."""
    labels = {name: name for name in names}
    for pattern in _DIFFERENCES:
        if len(set(labels.values())) > _MOST_NAMES:
            labels = {name: re.sub(pattern, "*", label) for name, label in labels.items()}
    return labels


def _of_factors(block: Block, site: Site, recipe: Recipe, step: int) -> _Numbers:
    numbers = {
        measure: torch.full([len(block.names)], float(step - last))
        for measure, last in (("factor_age", site.folded_at), ("root_age", site.rooted_at))
        if last is not None
    }
    readings, _ = host.readings([site])
    for side, _, damping in dampings(site, block, readings, recipe, step):
        stack = rooted_matrices(side, readings, recipe)[0].cpu()
        values = torch.linalg.eigvalsh(stack) if stack.dim() == 3 else stack
        values = values[list(side.index)].clamp(min=0) + torch.from_numpy(damping).unsqueeze(1)
        name = "A_condition" if side is block.inputs else "G_condition"
        numbers[name] = values.amax(1) / values.amin(1)
    return numbers


def _of_steps(block: Block, saved: dict[str, Tensor], is_averaged: bool) -> _Numbers:
    """Read the last step, and the gradient's persistence, from the default rule's state."""
    now = block.arrangement.view(block.weight)
    now = (saved.get("unrounded", now) if now.dtype in NARROW else now).to(saved["previous"])
    if is_averaged:
        now = saved["average"].where(means.has_mean(now, saved), now)
    before, now = (own.reshape(block.arrangement.shape) for own in (saved["previous"], now))
    moved = (saved["row_steps"] == saved["steps"]) & (saved["steps"] > 0)
    before = before.where(moved, now)
    size = torch.maximum(now.norm(dim=(1, 2)), before.norm(dim=(1, 2)))
    kept = saved["momentum_square"] / saved["gradient_square"]
    kept = kept.where((kept > 0) & (saved["steps"] > _FIRST_STEPS), math.nan)  # Else not known.
    return {
        "step_size": (now - before).norm(dim=(1, 2)) / size,
        "noise": (1 - kept).clamp(min=0),
    }


def _signal_and_noise(
    engine: Engine, blocks: list[Block], losses: Iterable[Tensor]
) -> tuple[dict[Block, Tensor], int]:
    """Return each gate's squared mean gradient and variance, ``[2, gates]``, and the count."""
    sums: dict[Block, Tensor] = {}
    squares: dict[Block, Tensor] = {}
    weights, count = [block.weight for block in blocks], 0
    with _unobserved(engine):
        for loss in losses if blocks else ():
            count += 1
            grads = torch.autograd.grad(loss, weights, materialize_grads=True)
            for block, grad in zip(blocks, grads, strict=True):
                own = block.arrangement.matrices(grad.to_dense().resolve_conj())
                own = own.to(real_type(own.dtype))
                sums[block] = own + sums.get(block, 0)
                squares[block] = own.square().sum((1, 2)) + squares.get(block, 0)
    if blocks and count < 2:
        raise ValueError(f"to measure noise takes the losses of two or more batches, got {count}")
    signals = {b: (sums[b].square().sum((1, 2)) - squares[b]) / (count * (count - 1)) for b in sums}
    return {b: torch.stack([own, squares[b] / count - own]) for b, own in signals.items()}, count


@contextmanager
def _unobserved(engine: Engine) -> Iterator[None]:
    """Let passes through the model leave its factors, its buffers and the random streams alone."""
    devices = {p.device.index for p in engine.plan.parameters if p.is_cuda}
    # Copies stand in for the buffers, which a graph that awaits its backward may have saved.
    buffers = [(m, *named) for m in engine.plan.modules for named in m.named_buffers(recurse=False)]
    ddp = engine.ranks.ddp
    with (
        torch.random.fork_rng(devices),
        torch.inference_mode(False),
        torch.enable_grad(),
        engine.recorder.paused(),
        nullcontext() if ddp is None else ddp.no_sync(),
    ):
        try:
            for module, name, buffer in buffers:
                setattr(module, name, buffer.clone())
            yield
        finally:
            for module, name, buffer in buffers:
                setattr(module, name, buffer)
