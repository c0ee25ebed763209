"""Take a step of the default rule: natively for all that the kernels cover, and else in torch."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from .._curvature.block import Block
from ..kernels import _step
from ..kernels._plain import is_plain
from ..kernels._stacked import Stacked
from ..kernels._step import Constants, Unit
from ..kernels._trial import step_is_native
from ..kernels.cuda import launch
from .rule import Matrices, State, Step, owners
from .stacks import Stacks, forms, goes_by_rows
from .units import Sizes, build


def take(step: Step, state: State, sizes: Sizes) -> None:
    """Step with the stepper in the workspace, or with a new one if that no longer fits."""
    grads, kept = step.checked.raw, step.workspace
    parameters = [p for p in step.groups if (p.requires_grad or p in grads) and p.numel()]
    # A sparse gradient is known only once it has come.
    sparse = kept.setdefault("sparse", set())
    sparse.update(p for p, grad in grads.items() if grad.is_sparse)
    if kept.get("revision") != step.revision:
        kept.update(revision=step.revision, forms=forms(step.every_block))
    layouts = [(id(p), p.dtype, p.device, p.shape, p.is_contiguous()) for p in parameters]
    if kept.get("key") != (key := (layouts, len(sparse), kept["forms"])):
        kept.update(stepper=_Stepper(step, state, sizes, parameters, sparse), key=key)
    kept["stepper"].take(step)


class _Stepper:
    def __init__(
        self, step: Step, state: State, sizes: Sizes, parameters: list[Tensor], sparse: set[Tensor]
    ) -> None:
        anneal_steps = step.recipe.anneal_steps or math.inf
        self._constants = constants = sizes.constants._replace(anneal_steps=anneal_steps)
        held_by = owners(step.every_block, set(parameters))
        self._blocks: dict[Unit, Block] = {}
        self._gains: dict[Unit, Tensor | None] = {}
        self._units: list[Unit] = []
        for parameter in parameters:
            block = held_by.get(parameter)
            if block is None or parameter is block.weight:
                self._units.append(unit := build(step, state, sizes, parameter, block))
                if block is not None:
                    self._blocks[unit], self._gains[unit] = block, None
        self._by_rows = [u for u in self._units if u.slots[0].weight in sparse and _is_table(u)]
        self._whole = [unit for unit in self._units if unit not in self._by_rows]
        self._native = self._stacks = None
        self._matrices: Matrices = {}  # Where roots cannot be stacked, these are whitened in place.
        if step.kernels and self._whole and _are_plain(self._whole, constants):
            blocks = {unit: self._blocks[unit] for unit in self._whole if unit in self._blocks}
            like, thin = self._whole[0].trend, {}
            if step.local and step.recipe.precondition_bias:
                stacks = Stacks(list(blocks.values()), like, leave_thin=not launch.serves(like))
                thin = {u: stacks.thin[b] for u, b in blocks.items() if b in stacks.thin}
                self._stacks, work = stacks, {u: stacks.work[b] for u, b in blocks.items()}
            else:
                self._matrices = {block: like.new_zeros(block.shape) for block in blocks.values()}
                work = {u: (self._matrices[b], self._matrices[b]) for u, b in blocks.items()}
            self._native = Stacked(self._whole, constants, work, thin)
            for unit in self._whole:
                state[unit.slots[0].weight]["trend"] = unit.trend

    def take(self, step: Step) -> None:
        grads, live = step.checked.raw, step.checked.live
        for unit in self._units:
            momentum = step.groups[unit.slots[0].weight]["momentum"]
            for slot in unit.slots:
                slot.grad, slot.momentum = grads.get(slot.weight), momentum
                if slot.grad is not None:
                    _require_same_shape(slot.weight, slot.grad)
                    group = step.groups[slot.weight]
                    slot.rate, slot.weight_decay = group["lr"], group["weight_decay"]
        for unit, block in self._blocks.items():
            if block.gain is not None and block.gain is not self._gains[unit]:
                self._gains[unit] = block.gain
                unit.gain.copy_(block.gain.flatten())
        try:
            for slot in (slot for unit in self._whole for slot in unit.slots):
                if slot.grad is not None and not is_plain(slot.grad, slot.mean):
                    slot.grad = slot.mean.new_empty(slot.mean.shape).copy_(slot.grad.to_dense())
            poll = self._take_whole(step, live)
            for unit in self._by_rows:
                self._take_rows(step, unit, poll)
        finally:
            for slot in (slot for unit in self._units for slot in unit.slots):
                slot.grad = None

    def _take_whole(self, step: Step, live: float | Tensor) -> Tensor | None:
        """Step all but the sparse tables, and return the poll if those need it."""
        if self._native is None:
            units = [u for u in self._whole if any(slot.grad is not None for slot in u.slots)]
            if not units:
                return None
            return _step.step(units, self._constants, live, lambda m: self._whiten(step, m))
        self._native.look_ahead(live)
        if self._stacks is not None:
            self._stacks.multiply()
        else:
            for block, result in _products(step, self._matrices).items():
                self._matrices[block].copy_(result)
        self._native.apply(live)
        return self._native.poll() if self._by_rows else None

    def _whiten(self, step: Step, plain: dict[Unit, Tensor]) -> dict[Unit, Tensor]:
        results = _products(step, {self._blocks[unit]: m for unit, m in plain.items()})
        return {unit: results[self._blocks[unit]] for unit in plain}

    def _take_rows(self, step: Step, unit: Unit, poll: Tensor | None) -> None:
        """Step a copy of the rows that a sparse gradient names, and write them back."""
        (slot,), live = unit.slots, step.checked.live
        if slot.grad is None:
            return
        grad = slot.grad if slot.grad.is_sparse and slot.grad.sparse_dim() == 1 else None
        grad = slot.grad.to_dense().to_sparse(1) if grad is None else grad
        rows, block = grad.indices()[0], self._blocks.get(unit)
        if slot.weight_decay:
            slot.weight.mul_(1 - slot.rate * slot.weight_decay * live)
        if not len(rows):
            return
        names = [n for n in ("weight", "mean", "square", "visited") if getattr(slot, n) is not None]
        copies = {name: getattr(slot, name)[rows] for name in names}
        part = replace(slot, grad=grad.values(), rows=len(rows), weight_decay=0.0, **copies)
        few = replace(unit, slots=[part])
        if unit.row_square is not None:
            few.row_square = unit.row_square[rows]

        def whiten(plain: dict[Unit, Tensor]) -> dict[Unit, Tensor]:
            return {} if block is None else {few: block.sides[1].multiply(plain[few], left=False)}

        _step.step([few], self._constants, live, whiten, poll)
        if unit.row_square is not None and few.row_square is not None:
            unit.row_square[rows] = few.row_square
        for name, copy in copies.items():
            getattr(slot, name)[rows] = copy


def _products(step: Step, plain: Matrices) -> Matrices:
    """Multiply by all roots but the diagonal left ones. Collective."""
    results = step.precondition({b: m for b, m in plain.items() if not goes_by_rows(b)})
    for block in plain.keys() - results.keys():
        matrices, right = plain[block], block.sides[1]
        width = matrices.shape[2] - (block.bias is not None and not step.recipe.precondition_bias)
        whitened = right.multiply(matrices[..., :width], left=False)
        results[block] = torch.cat([whitened, matrices[..., width:]], 2)
    return results


def _require_same_shape(weight: Tensor, grad: Tensor) -> None:
    if grad.shape != weight.shape:
        raise RuntimeError(
            f"a parameter of shape {list(weight.shape)} has a gradient of shape "
            f"{list(grad.shape)}: resize parameters between steps, after zero_grad()"
        )


def _is_table(unit: Unit) -> bool:
    return not unit.votes and len(unit.slots) == 1 and unit.slots[0].weight.dim() == 2


def _are_plain(units: list[Unit], constants: Constants) -> bool:
    like = units[0].trend
    tensors = (t for u in units for s in u.slots for t in (s.weight, s.mean, s.square, s.visited))
    plain = all(tensor is None or is_plain(tensor, like) for tensor in tensors)
    return plain and step_is_native(like, constants)
