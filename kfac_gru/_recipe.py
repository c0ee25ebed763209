"""Recipes, and their presets."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Any, Literal

from ._checks import require_choice, require_count, require_number, require_typed_choices

Schedule = float | Callable[[int], float]
#: For each rule, the fields that only the other one reads.
_FOREIGN = {"standard": ("kl_clip", "pi_damping"), "natural": ("shrinkage",)}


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


@dataclass(frozen=True, init=False)
class Recipe:
    """How curvature is estimated and used. ``docs/recipes.md`` explains every field.

    Fields left out take the values of the ``"default"`` preset, or with ``update="natural"`` those
    of that preset. To vary any preset, write ``Recipe.preset("lbann", inverse_interval=50)``.
    """

    lr: float = 0.01
    momentum: float = 0.84
    update: Literal["standard", "natural"] = "standard"
    kl_clip: float | None = None
    recurrent_rate: float = 1.0
    fallback_rate: float = 1.0
    anneal_steps: int | None = 100
    shrinkage: float = 1.0

    input_damping: Schedule = 0.004
    gradient_damping: Schedule = 0.05
    pi_damping: bool = False
    input_power: float = 0.5
    gradient_power: float = 0.5
    method: Literal["auto", "cholesky", "eigh", "products"] = "auto"
    precondition_bias: bool = True

    factor_decay: float = 0.65
    # A prime, so that a loop which takes turns between tasks is sampled in each of them.
    factor_interval: Schedule = Ramp(1, 47, 120)
    inverse_interval: Schedule | None = None
    sample_rows: int | None = 1024
    through_time: bool = True
    max_dense: int | None = None

    def __init__(self, **settings: Any) -> None:
        values = {field.name: field.default for field in fields(self)}
        for name in sorted(settings.keys() - values.keys()):
            raise TypeError(f"unknown setting {name!r}; a recipe has {', '.join(values)}")
        is_natural = settings.get("update") == "natural"
        vars(self).update(values | (_NATURAL if is_natural else {}) | settings)
        self._check()

    @staticmethod
    def preset(name: str, **changes: Any) -> "Recipe":
        """Return the preset ``"default"``, ``"natural"`` or ``"lbann"``, with any changes."""
        return resolve(name, changes)

    @property
    def _is_default(self) -> bool:
        """Whether the rule is the default one. The textbook rule takes factors as they come."""
        return self.update == "standard"

    def _at(self, name: str, step: int) -> float:
        """Return the value of a scheduled field at ``step``."""
        value = getattr(self, name)
        value = value(step) if callable(value) else value
        is_interval = name.endswith("interval")
        require_number(name, value, int(is_interval), above=not is_interval)
        return float(value)

    def _check(self) -> None:
        if self.update not in tuple(_FOREIGN):
            raise ValueError(
                f"update must be 'standard' or 'natural', not {self.update!r}. For the name of an "
                "earlier default, leave it out: see CHANGELOG.md"
            )
        require_typed_choices(self)
        for name in ("lr", "recurrent_rate", "fallback_rate", "shrinkage"):
            require_number(name, getattr(self, name))
        for name in ("momentum", "factor_decay"):
            require_number(name, getattr(self, name), 0, 1)
        for name in ("input_damping", "gradient_damping", "factor_interval"):
            self._at(name, 0)
        if self.inverse_interval is not None:
            self._at("inverse_interval", 0)
        for name, least in (("sample_rows", 1), ("anneal_steps", 1), ("max_dense", 0)):
            if getattr(self, name) is not None:
                require_count(name, getattr(self, name), least)
        if self.kl_clip is not None:
            require_number("kl_clip", self.kl_clip, above=True)
        for name in _FOREIGN[self.update]:
            if getattr(self, name) != getattr(Recipe, name):
                raise ValueError(f"update={self.update!r} has no use for {name}: leave it out")
        possible = {"cholesky": (0, 1), "products": (0, 0.25, 0.5, 0.75, 1)}.get(self.method)
        for name in ("input_power", "gradient_power"):
            require_number(name, power := getattr(self, name))
            if possible:
                require_choice(f"with method={self.method!r}, {name}", power, possible)


def resolve(recipe: str | Recipe, changes: dict[str, Any]) -> Recipe:
    """Turn the ``recipe`` argument, and keywords that name its fields, into one value."""
    if isinstance(recipe, Recipe):
        values = vars(recipe)
        if recipe._is_default:  # Only what it has changed overrides the preset of another rule.
            values = {name: own for name, own in values.items() if own != getattr(Recipe, name)}
        return Recipe(**values | changes)
    require_choice("recipe", recipe, tuple(_PRESETS))
    return Recipe(**_PRESETS[recipe] | changes)


_NATURAL: dict[str, Any] = {
    "lr": 0.1,
    "momentum": 0.9,
    "update": "natural",
    "kl_clip": 0.0003,
    "anneal_steps": None,
    "fallback_rate": 0.03,
    "input_damping": 0.1,
    "gradient_damping": 0.1,
    "pi_damping": True,
    "input_power": 1.0,
    "gradient_power": 1.0,
    "factor_decay": 0.95,
    "factor_interval": 1,
    "inverse_interval": 10,
    "sample_rows": None,
    "max_dense": 2048,
}
_LBANN = _NATURAL | {
    "lr": 0.003,
    "kl_clip": None,
    "fallback_rate": 1.0,
    "input_damping": 0.03,
    "gradient_damping": 0.03,
    "pi_damping": False,
    "precondition_bias": False,
    "factor_decay": 0.99,
    "inverse_interval": 1,
    "through_time": False,
}
_PRESETS = {"default": {}, "natural": _NATURAL, "lbann": _LBANN}
