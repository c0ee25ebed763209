"""The default update, ``"standard"``. ``equation.py`` has its arithmetic."""

import math
from itertools import filterfalse

from torch import Tensor

from .._guard import Gradients
from .._settings import Needs, Ramp, Schedule, Settings
from ..kernels._memory import overlapping
from . import native, plain
from .equation import Constants
from .gains import set_gains as set_gains
from .parts import divide
from .parts import shapes as shapes
from .rule import State, Step, at_norms_of


class StandardNeeds(Needs):
    relative = frugal = equilibrated = orderless = finds = compact = True
    wild_row, knee, widest_left = 20.0, 2.5, 1024
    whole_rows = sound_rows = 2

    def serves(self, weight: str) -> bool:
        return True

    def spares_left_root(self, rows: int, width: int) -> bool:
        return rows < width

    def load(self, rows: float, repeated: float) -> float:
        return rows - repeated


NEEDS: Needs = StandardNeeds()
CAPTURABLE = True
DEFAULTS: dict[str, Schedule] = {
    "momentum": 0.84,
    "anneal_steps": 240,
    "input_damping": 0.004,
    "gradient_damping": 0.05,
    "factor_decay": 0.65,
    # A prime, so that a loop which takes turns between tasks is sampled in each of them.
    "factor_interval": Ramp(1, 47, 300),
    "inverse_interval": Ramp(1, 141, 441),  # Unless stretched, roots then meet new statistics.
}
IGNORED: tuple[str, ...] = ("kl_clip", "pi_damping")


def step(step: Step, state: State) -> None:
    """Step with the stepper in the workspace, or with a new one if that no longer fits."""
    grads, kept = step.checked.raw, step.workspace
    parameters = [p for p in step.groups if (p.requires_grad or p in grads) and p.numel()]
    # A sparse gradient is known only once it has come.
    sparse = kept.setdefault("sparse", set())
    sparse.update(p for p, grad in grads.items() if grad.is_sparse)
    layouts = [(id(p), p.dtype, p.device, p.shape, p.is_contiguous()) for p in parameters]
    if (addresses := [*map(Tensor.data_ptr, parameters)]) != kept.get("addresses"):
        kept.update(addresses=addresses, shared=overlapping(parameters))
    key = layouts, len(sparse), step.precondition.is_plain, {*map(id, kept["shared"])}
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
        self._constants = Constants(anneal_steps=step.recipe.anneal_steps or math.inf)
        parts = divide(step, state, parameters, sparse)
        # The kernels step parts at the same time, so those that share memory go one by one.
        apart = (part for part in parts if step.workspace["shared"].isdisjoint(part.parameters))
        fast = [part for part in apart if step.kernels and native.serves(part, parts[0].like, step)]
        self.native = native.NativeParts(fast, step, self._constants) if fast else None
        self._others = list(filterfalse(set(fast).__contains__, parts))

    def step(self, step: Step) -> None:
        if self.native is not None:
            self.native.step(step)
        for part in self._others:
            plain.step(part, step, self._constants)


def set_age(saved: dict[str, Tensor], steps: int, rate: float, recipe: Settings) -> None:
    """Anneal a parameter's new state as far as ``steps`` steps at ``rate`` would have."""
    if "age" in saved and recipe.anneal_steps is not None:
        saved["age"].fill_(steps * min(1, rate / Constants().base_rate) ** 2 / recipe.anneal_steps)


def directions(step: Step) -> Gradients:
    """Precondition each gate's gradient at its former norm, and keep its zeros."""
    grads = step.join()
    scaled = {b: g if b.scales is None else g * b.scales.to(g) for b, g in grads.items()}
    found = step.split(at_norms_of(grads, step.precondition(scaled)))
    return {p: part * (step.checked.grads[p] != 0) for p, part in found.items()}
