"""Validation of the user's settings."""

import math
from collections.abc import Sequence
from numbers import Integral, Real
from typing import Any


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


def require_choice(name: str, value: Any, choices: Sequence[Any]) -> None:
    """Require one of ``choices``."""
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
