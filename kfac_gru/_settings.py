"""The values that the stages of the pipeline read."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Literal

from ._checks import require_choice, require_count, require_number

Schedule = float | Callable[[int], float]
#: Stands for a default that depends on the update rule, until a recipe is complete.
BY_RULE: Any = object()
SCHEDULED = ("input_damping", "gradient_damping", "factor_interval", "inverse_interval")


@dataclass(frozen=True)
class Ramp:
    """A value that moves linearly from ``start`` to ``end`` over ``steps`` steps, then stays.

    >>> [Ramp(1, 5, 2)(step) for step in range(4)]
    [1.0, 3.0, 5.0, 5.0]
    """

    start: float
    end: float
    steps: int

    def __post_init__(self) -> None:
        require_number("a Ramp's start", self.start, above=True)
        require_number("a Ramp's end", self.end, above=True)
        require_count("a Ramp's steps", self.steps)

    def __call__(self, step: int) -> float:
        if step >= self.steps:
            return float(self.end)
        return self.start + (self.end - self.start) * step / self.steps


class Needs:
    """What an update rule asks of the curvature. This class has the textbook's answers.

    Attributes:
        relative: only the shapes of the factors matter, and not their scales.
        frugal: a side may take a cheaper form where a dense one would cost much.
        equilibrated: the inputs' roots are taken in units that make all inputs alike in size.
        orderless: nothing may depend on the order of a model's attributes.
        finds: a weight gets a block for how it is used, whatever module holds it.
        widest_left: a wider left side is diagonal, unless ``max_dense`` is set.
        whole_rows: a wide side has a whole root only with so many rows for each unit of its width.
        sound_rows: an ``A`` that averages fewer rows for each input is damped more.
        compact: the state holds a root at its rank, and none that a side does not have.
        wild_row: an input row this many times as long as the median one is an outlier.
        knee: the root of an eigenvalue ``λ`` is that of ``λ (1 + λ / knee)``.
    """

    relative = False
    frugal = False
    equilibrated = False
    orderless = False
    finds = False
    compact = False
    widest_left = math.inf
    whole_rows = 4
    sound_rows: float = 0
    wild_row: float | None = None
    knee: float | None = None

    def serves(self, weight: Literal["attention", "pruned"]) -> bool:
        """Tell whether such a weight gets a block."""
        return False

    def spares_left_root(self, rows: int, width: int) -> bool:
        """Tell whether a wide left side goes without a root."""
        return False

    def load(self, rows: float, repeated: float) -> float:
        """Count a layer's rows, of which some came from a second pass through one graph."""
        return rows


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The fields of a :class:`Recipe`."""

    lr: float = 0.01
    momentum: float = BY_RULE
    update: str = "standard"
    kl_clip: float | None = None
    recurrent_rate: float = 1.0
    fallback_rate: float = 1.0
    anneal_steps: int | None = BY_RULE
    shrinkage: float = 1.0

    input_damping: Schedule = BY_RULE
    gradient_damping: Schedule = BY_RULE
    pi_damping: bool = False
    input_power: float = 0.5
    gradient_power: float = 0.5
    method: Literal["auto", "cholesky", "eigh", "products"] = "auto"
    precondition_bias: bool = True

    factor_decay: float = BY_RULE
    factor_interval: Schedule = BY_RULE
    inverse_interval: Schedule = BY_RULE
    sample_rows: int | None = 1024
    through_time: bool = True
    max_dense: int = 2048

    def __post_init__(self) -> None:
        require_choice("method", self.method, ("auto", "cholesky", "eigh", "products"))
        for name in ("lr", "recurrent_rate", "fallback_rate", "shrinkage"):
            require_number(name, getattr(self, name))
        for name in ("momentum", "factor_decay"):
            require_number(name, getattr(self, name), 0, 1)
        for name in ("pi_damping", "precondition_bias", "through_time"):
            require_choice(name, getattr(self, name), (True, False))
        for name in SCHEDULED:
            self._at(name, 0)
        require_count("max_dense", self.max_dense, 0)
        for name in ("sample_rows", "anneal_steps"):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name))
        if self.kl_clip is not None:
            require_number("kl_clip", self.kl_clip, above=True)
        for name in ("input_power", "gradient_power"):
            require_number(name, getattr(self, name))
            possible = {"cholesky": (0, 1), "products": (0, 0.25, 0.5, 0.75, 1)}.get(self.method)
            if possible:
                require_choice(
                    f"with method={self.method!r}, {name}", getattr(self, name), possible
                )

    @property
    def _needs(self) -> Needs:
        raise NotImplementedError("a Recipe knows its rule")

    @property
    def _defaults(self) -> dict[str, Schedule]:
        raise NotImplementedError("a Recipe knows its rule")

    def _at(self, name: str, step: int) -> float:
        """Return the value of a scheduled field at ``step``."""
        value = getattr(self, name)
        value = value(step) if callable(value) else value
        if name.endswith("interval"):
            require_number(name, value, 1)
        else:
            require_number(name, value, above=True)
        return float(value)
