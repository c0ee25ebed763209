"""The settings of the curvature estimate and of the update, and their three presets."""

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from ._checks import require_choice, require_count, require_number

Schedule = float | Callable[[int], float]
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


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """How curvature is estimated and used. ``docs/recipes.md`` explains every field.

    Fields left out take the values of the ``"default"`` preset. To vary another preset, write
    ``Recipe.preset("natural", inverse_interval=50)``.
    """

    lr: float = 0.01
    momentum: float = 0.78
    update: Literal["adaptive", "normalized", "natural"] = "adaptive"
    kl_clip: float | None = None
    recurrent_rate: float = 1.0
    fallback_rate: float = 1.0
    anneal_steps: int | None = 150

    input_damping: Schedule = 0.01
    gradient_damping: Schedule = 0.01
    pi_damping: bool = False
    input_power: float = 0.5
    gradient_power: float = 0.5
    method: Literal["auto", "cholesky", "eigh", "products"] = "auto"
    precondition_bias: bool = True

    factor_decay: float = 0.75
    # A prime, so that a loop which takes turns between tasks is sampled in each of them.
    factor_interval: Schedule = Ramp(1, 13, 48)
    inverse_interval: Schedule = Ramp(1, 39, 76)
    sample_rows: int | None = 1024
    through_time: bool = True
    max_dense: int = 2048

    def __post_init__(self) -> None:
        require_choice("update", self.update, ("adaptive", "normalized", "natural"))
        require_choice("method", self.method, ("auto", "cholesky", "eigh", "products"))
        for name in ("lr", "recurrent_rate", "fallback_rate"):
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
            require_choice("with a kl_clip, update", self.update, ("natural",))
        for name in ("input_power", "gradient_power"):
            require_number(name, getattr(self, name))
            possible = {"cholesky": (0, 1), "products": (0, 0.25, 0.5, 0.75, 1)}.get(self.method)
            if possible:
                require_choice(
                    f"with method={self.method!r}, {name}", getattr(self, name), possible
                )

    @staticmethod
    def preset(name: str, **changes: Any) -> "Recipe":
        """Return the preset ``"default"``, ``"natural"`` or ``"lbann"``, with any changes."""
        require_choice("recipe", name, tuple(_PRESETS))
        return resolve(_PRESETS[name], changes)

    def _at(self, name: str, step: int) -> float:
        """Return the value of a scheduled field at ``step``."""
        value = getattr(self, name)
        value = value(step) if callable(value) else value
        if name.endswith("interval"):
            require_number(name, value, 1)
        else:
            require_number(name, value, above=True)
        return float(value)

    def _annealing(self, step: int) -> float:
        """Return what multiplies the rate at ``step``, besides the user's schedule."""
        if self.anneal_steps is None:
            return 1.0
        return max(0.1, 1 / math.sqrt(1 + step / self.anneal_steps))

    @property
    def _relative(self) -> bool:
        """Whether only the shapes of the factors matter, and not their scales."""
        return self.update != "natural"


def resolve(recipe: str | Recipe, changes: dict[str, Any]) -> Recipe:
    """Turn the ``recipe`` argument, and keywords that name its fields, into one value."""
    names = [field.name for field in fields(Recipe)]
    for name in changes:
        if name not in names:
            raise TypeError(f"unknown setting {name!r}; a recipe has {', '.join(names)}")
    return replace(recipe if isinstance(recipe, Recipe) else Recipe.preset(recipe), **changes)


_NATURAL = Recipe(
    lr=0.1,
    momentum=0.9,
    update="natural",
    kl_clip=0.0003,
    anneal_steps=None,
    fallback_rate=0.03,
    input_damping=0.1,
    gradient_damping=0.1,
    pi_damping=True,
    input_power=1.0,
    gradient_power=1.0,
    factor_decay=0.95,
    factor_interval=1,
    inverse_interval=10,
    sample_rows=None,
)

_PRESETS = {
    "default": Recipe(),
    "natural": _NATURAL,
    "lbann": replace(
        _NATURAL,
        lr=0.003,
        kl_clip=None,
        fallback_rate=1.0,
        input_damping=0.03,
        gradient_damping=0.03,
        pi_damping=False,
        precondition_bias=False,
        factor_decay=0.99,
        inverse_interval=1,
        through_time=False,
    ),
}
