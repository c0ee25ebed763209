"""Validation of the user's settings."""

import math
from collections.abc import Sequence
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, Literal, get_args, get_origin


def require_number(
    name: str, value: Any, low: float = 0, high: float = math.inf, *, above: bool = False
) -> None:
    """Require ``low <= value < high``; with ``above``, ``low`` itself is refused too."""
    if not isinstance(value, Real) or not low <= float(value) < high or (above and value == low):
        bounds = f"{'above' if above else 'of at least'} {low}"
        bounds += f" and below {high}" if high < math.inf else ""
        raise ValueError(f"{name} must be a finite number {bounds}, not {value!r}")


def require_count(name: str, value: Any, low: int = 1) -> None:
    """Require an integer of at least ``low``."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < low:
        raise ValueError(f"{name} must be an integer of at least {low}, not {value!r}")


def require_typed_choices(settings: Any) -> None:
    """Check each field of a dataclass whose type lists its values: a ``Literal`` or a ``bool``."""
    for own in fields(settings):
        if own.type is bool or get_origin(own.type) is Literal:
            require_choice(
                own.name, getattr(settings, own.name), get_args(own.type) or (True, False)
            )


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Require one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
