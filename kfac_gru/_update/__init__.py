"""The update rules. Each is one file that satisfies :class:`rule.Rule`, and one line here."""

from . import adaptive, natural, normalized, whitened
from .rule import Rule

RULES: dict[str, Rule] = {
    "whitened": whitened,
    "adaptive": adaptive,
    "normalized": normalized,
    "natural": natural,
}
