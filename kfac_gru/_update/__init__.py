"""The update rules. Each is one file that satisfies :class:`rule.Rule`, and one line here."""

from . import adaptive, balanced, natural, normalized, tempered, whitened
from .rule import Rule

RULES: dict[str, Rule] = {
    "balanced": balanced,
    "tempered": tempered,
    "whitened": whitened,
    "adaptive": adaptive,
    "normalized": normalized,
    "natural": natural,
}
