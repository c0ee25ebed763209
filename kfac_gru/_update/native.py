"""Take the default rule's step in the kernels."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

from torch import Tensor

from .. import _constants
from .._curvature.block import Block, Side, as_real
from .._curvature.products import Matrices
from ..kernels._memory import is_plain
from ..kernels._step import Layout, NativeStep
from ..kernels.cpu import library
from ..kernels.cuda import launch
from . import trial
from .parts import Part
from .rule import Step
from .stacks import Stacks

Fields = dict[str, Tensor | float | None]


def serves(part: Part, like: Tensor, step: Step) -> bool:
    """Tell whether the kernels for the type and device of ``like`` can step ``part``."""
    own = (part.copies.get(place, as_real(p)) for place, p in enumerate(part.parameters))
    tensors = (*own, *(t for saved in part.saved for t in saved.values()))
    if type(like) is not Tensor or not all(is_plain(tensor, like) for tensor in tensors):
        return False
    if part.is_sparse and not _in_one_call(like, step):
        return False
    if launch.serves(like):
        return trial.is_passed(like)
    return like.is_cpu and library.load() is not None


def _in_one_call(like: Tensor, step: Step) -> bool:
    """Tell whether the CPU's kernel applies the roots itself, with no return to torch."""
    return not launch.serves(like) and step.precondition.is_plain


class NativeParts:
    """The kernels' view of ``parts``. It holds while their tensors and roots keep their memory."""

    def __init__(self, parts: Sequence[Part], step: Step) -> None:
        self._parts, self._like = parts, (like := parts[0].like)
        self._staged = {p: like.new_empty(p.views()[0].shape) for p in parts if p.is_staged}
        blocks = [part.block for part in parts if part.block is not None]
        self._multiply: Callable[[Step], None] | None = None
        if _in_one_call(like, step):
            # Gates go one after another, and so share two matrices.
            size = max((block.shape[1] * block.shape[2] for block in blocks), default=0)
            plain, whitened = like.new_empty(2, size)
            work = {b: {"plain": plain, "whitened": whitened} | _roots(b, like) for b in blocks}
        elif step.precondition.is_plain:
            stacks = Stacks(blocks, like)
            self._multiply = lambda _: stacks.multiply()
            work = {block: _work(*stacks.work[block]) for block in blocks}
        else:
            matrices = {block: like.new_zeros(block.shape) for block in blocks}
            self._multiply = partial(_multiply_in_place, matrices)
            work = {block: _work(own, own) for block, own in matrices.items()}
        self._narrow = [part for part in parts if part.copies]
        self._stepped = {p: p.stepped() for p in parts}
        for part, copy in self._staged.items():
            self._stepped[part][0] = copy
        layouts = [
            Layout(self._stepped[p], _fields(p) | (work[p.block] if p.block else {})) for p in parts
        ]
        self._native = NativeStep(layouts, vars(_constants), like)

    def step(self, step: Step) -> None:
        with ExitStack() as scope:
            for part in self._narrow:
                part.widen(step, scope)
            self._step(step)

    def _step(self, step: Step) -> None:
        moving = {p: copy for p, copy in self._staged.items() if p.weight in step.checked.raw}
        for part, copy in moving.items():
            copy.copy_(part.views()[0])
        for part in self._parts:
            for parameter, (grad, group) in zip(
                self._stepped[part], part.inputs(step), strict=True
            ):
                by_rows = part.is_sparse and grad is not None and grad.is_sparse
                if not (grad is None or by_rows or is_plain(grad, self._like)):
                    grad = self._like.new_empty(grad.shape).copy_(grad.to_dense())
                self._native.read(parameter, grad, group)
        self._native.run(step.checked.live, self._multiply and partial(self._multiply, step))
        for part, copy in moving.items():
            part.views()[0].copy_(copy)


def _fields(part: Part) -> Fields:
    fields: Fields = dict(zip(("gates", "rows", "columns"), part.shape, strict=True))
    fields |= {"rate_factor": part.rate_factor, **part.saved[0]}
    if part.block is not None:
        fields |= part.sizes()
        fields |= {"row_power": part.row_power, "shrinkage": part.shrinkage}
        fields |= {"aging": part.aging}
        fields |= {f"bias_{n}": tensor for saved in part.saved[1:] for n, tensor in saved.items()}
    elif not part.is_sparse:
        fields |= {"length": part.shape[2], "rows": part.saved[0]["lead"].numel()}
    return fields


def _work(plain: Tensor, whitened: Tensor) -> Fields:
    return {"plain": plain, "whitened": whitened, "gate_stride": plain.stride(0)}


def _roots(block: Block, like: Tensor) -> Fields:
    def fields(name: str, side: Side) -> Fields:
        if side.roots is None:
            return {}
        roots = side.roots = side.roots.to(like).contiguous()
        stride = roots.stride(0) if len(roots) > 1 else 0
        return {name: roots, f"{name}_stride": stride, f"{name}_rank": side.rank}

    left, right = block.sides
    found = fields("right", right) | {"right_is_diagonal": len(right.factor.shape) == 2}
    return found if block.goes_by_rows else found | fields("left", left)


def _multiply_in_place(matrices: Matrices, step: Step) -> None:
    for block, product in step.precondition(matrices, diagonal_left=False).items():
        matrices[block].copy_(product)
