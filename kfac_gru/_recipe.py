"""Recipes, and their presets."""

import warnings
from dataclasses import dataclass, fields, replace
from typing import Any

from ._checks import require_choice
from ._rules import RULES
from ._settings import BY_RULE, Needs, Schedule, Settings
from ._update.rule import Rule

_ONCE_ACCEPTED = ("pi_damping",)  # Programs may set it for any rule, so it cannot be an error.


@dataclass(frozen=True, kw_only=True)
class Recipe(Settings):
    """How curvature is estimated and used. ``docs/recipes.md`` explains every field.

    Fields left out take the values of the ``"default"`` preset, or where they differ those of the
    ``update`` that is named. To vary another preset, write
    ``Recipe.preset("natural", inverse_interval=50)``.
    """

    def __post_init__(self) -> None:
        require_choice("update", self.update, tuple(RULES))
        for name, value in self._defaults.items():
            if getattr(self, name) is BY_RULE:
                object.__setattr__(self, name, value)
        super().__post_init__()
        for name in self._rule.IGNORED:
            if getattr(self, name) != getattr(Settings, name):
                heeding = [update for update, rule in RULES.items() if name not in rule.IGNORED]
                if name not in _ONCE_ACCEPTED:
                    require_choice(f"with a {name}, update", self.update, heeding)
                message = f"update={self.update!r} ignores {name}; only {heeding} use it"
                warnings.warn(message, stacklevel=3)

    @staticmethod
    def preset(name: str, **changes: Any) -> "Recipe":
        """Return the preset ``"default"``, ``"natural"`` or ``"lbann"``, with any changes."""
        return resolve(name, changes)

    def _upgraded(self) -> "Recipe":
        """Return this recipe under the default rule, whose defaults replace those of its own."""
        if self.update == "natural":
            raise ValueError(
                "update='natural' is no older default, and its rates mean something else: "
                "start anew with KFAC(model)"
            )
        kept = {field.name: getattr(self, field.name) for field in fields(Recipe)}
        changed = {
            n: v for n, v in kept.items() if n not in self._defaults or v != self._defaults[n]
        }
        dropped = ("update", *RULES[Recipe.update].IGNORED)
        return Recipe(**{name: value for name, value in changed.items() if name not in dropped})

    @property
    def _rule(self) -> Rule:
        return RULES[self.update]

    @property
    def _needs(self) -> Needs:
        return self._rule.NEEDS

    @property
    def _defaults(self) -> dict[str, Schedule]:
        return self._rule.DEFAULTS


# The constructor has taken its defaults, so the class itself can show those of the default rule.
for _name, _value in RULES[Recipe.update].DEFAULTS.items():
    setattr(Recipe, _name, _value)


def resolve(recipe: str | Recipe, changes: dict[str, Any]) -> Recipe:
    """Turn the ``recipe`` argument, and keywords that name its fields, into one value."""
    names = [field.name for field in fields(Recipe)]
    for name in changes:
        if name not in names:
            raise TypeError(f"unknown setting {name!r}; a recipe has {', '.join(names)}")
    if isinstance(recipe, Recipe):
        return replace(recipe, **changes)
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
