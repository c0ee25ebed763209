"""The update rules. Each is one file that satisfies :class:`rule.Rule`, and one line here."""

from . import adaptive, natural, normalized
from .rule import Rule

RULES: dict[str, Rule] = {
    "adaptive": adaptive,
    "normalized": normalized,
    "natural": natural,
}
