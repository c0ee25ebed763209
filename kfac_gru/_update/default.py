"""The default update, ``"standard"``. ``stages.py`` has its arithmetic."""

from itertools import compress, filterfalse
from operator import attrgetter

from torch import Tensor

from ..kernels._memory import overlapping
from . import native, plain
from .parts import divide
from .parts import shapes as shapes
from .rule import Gradients, State, Step

_KIND, _IS_SPARSE = attrgetter("dtype", "device"), attrgetter("is_sparse")


def step(step: Step, state: State) -> None:
    """Step with the stepper in the workspace, or with a new one if that no longer fits."""
    grads, kept = step.checked.raw, step.workspace
    # A sparse gradient is known only once it has come.
    sparse = kept.setdefault("sparse", set())
    sparse.update(compress(grads, map(_IS_SPARSE, grads.values())))
    parameters = [p for p in step.groups if (p.requires_grad or p in grads) and p.numel()]
    # Other parameters, or other shapes, would have brought a new plan and a new workspace.
    key = [len(sparse), step.precondition.is_plain, *map(id, parameters), *map(_KIND, parameters)]
    key += map(Tensor.is_contiguous, parameters)
    if (addresses := [*map(Tensor.data_ptr, parameters)]) != kept.get("addresses"):
        kept.update(addresses=addresses, shared=overlapping(parameters))
    key += sorted(map(id, kept["shared"]))
    moved = kept.get("revision") != step.revision and kept.get("places") != _places(step)
    if moved or kept["key"] != key:
        kept["stepper"] = _Stepper(step, state, parameters, sparse)
        kept.update(key=key, places=_places(step))
    kept["revision"] = step.revision
    kept["stepper"].step(step)


def _places(step: Step) -> list[object]:
    """Tell where the roots and gains are, and in what form."""
    sides = [side for block in step.every_block for side in block.sides]
    tensors = [*(side.roots for side in sides), *(block.gain for block in step.every_block)]
    return [*(side.rank for side in sides), *(t is not None and t.data_ptr() for t in tensors)]


class _Stepper:
    """Gives the kernels all parts that they can take, and torch the rest."""

    def __init__(
        self, step: Step, state: State, parameters: list[Tensor], sparse: set[Tensor]
    ) -> None:
        parts = divide(step, state, parameters, sparse)
        # The others learn to fit a frozen parameter as it is, and not its mean.
        for frozen in step.groups.keys() - set(parameters):
            if "average" in (entry := state.get(frozen, {})):
                entry["average"].zero_()
        # The kernels step parts at the same time, so those that share memory go one by one.
        apart = (part for part in parts if step.workspace["shared"].isdisjoint(part.parameters))
        fast = [part for part in apart if step.kernels and native.serves(part, parts[0].like, step)]
        self.native = native.NativeParts(fast, step) if fast else None
        self._others = list(filterfalse(set(fast).__contains__, parts))

    def step(self, step: Step) -> None:
        if self.native is not None:
            self.native.step(step)
        for part in self._others:
            plain.step(part, step)


def directions(step: Step) -> Gradients:
    """Precondition each gate's gradient at its former norm, and keep its zeros."""
    grads = step.join()
    scaled = {b: g if b.scales is None else g * b.scales.to(g) for b, g in grads.items()}
    found = step.precondition(scaled)
    for block, direction in found.items():
        before, after = (m.norm(dim=(1, 2), keepdim=True) for m in (grads[block], direction))
        found[block] = direction * (before / after).nan_to_num_(0, 0)
    return {p: part * (step.checked.grads[p] != 0) for p, part in step.split(found).items()}
