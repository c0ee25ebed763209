"""What belongs to the whole run: the ``"kfac"`` entry of each parameter group."""

import json
from dataclasses import asdict, fields
from typing import Any, NamedTuple

from .._checks import require_count
from .._recipe import Ramp, Recipe

VERSION = 7
_COUNTS = ("step", "next_factors", "next_roots", "skipped")
_FUNCTION = "function"  # Stands for a schedule that is the user's code.


class Header(NamedTuple):
    """Two fields are JSON strings, so that tools which walk a state see the same keys in all."""

    version: int
    recipe: str
    step: int
    next_factors: int
    next_roots: int
    skipped: int
    findings: str
    averaged: bool


def parse(stored: Any) -> Header:
    """Check a stored header."""
    if not isinstance(stored, dict) or "version" not in stored:
        raise ValueError("this is not a kfac_gru state: it has no 'kfac' entry with a version")
    if (version := int(stored["version"])) > VERSION:
        raise ValueError(
            f"this state has format version {version}, but this release reads up to "
            f"{VERSION}: upgrade kfac_gru"
        )
    if version < VERSION:
        raise ValueError(f"a state of format version {version} must go through load_state_dict()")
    head = Header(*(kind(stored[name]) for name, kind in Header.__annotations__.items()))
    for name in _COUNTS:
        require_count(f"a state's {name}", getattr(head, name), 0)
    return head


def _plain(value: Any) -> Any:
    if isinstance(value, Ramp):
        return {name: _plain(number) for name, number in asdict(value).items()}
    if callable(value):
        return _FUNCTION
    return value.item() if hasattr(value, "item") else value


def encode(recipe: Recipe) -> str:
    """Return a recipe's stored form."""
    return json.dumps({f.name: _plain(getattr(recipe, f.name)) for f in fields(Recipe)})


def decode(text: str, current: Recipe) -> Recipe:
    """Undo :func:`encode`, with the functions of ``current``. A newer field takes its default."""
    if text == encode(current):
        return current
    values: dict[str, Any] = {}
    for name, value in json.loads(text).items():
        if value == _FUNCTION:
            value = getattr(current, name)
            if _plain(value) != _FUNCTION:
                raise ValueError(
                    f"this state was saved with a function as {name}, which cannot be "
                    f"stored: pass the same {name}= again before loading"
                )
        values[name] = Ramp(**value) if isinstance(value, dict) else value
    return Recipe(**values)
