"""The table of update rules. Each is a module that satisfies :class:`Rule`."""

from ._legacy import adaptive, balanced, normalized, tempered, whitened
from ._update import natural, standard
from ._update.rule import Rule

RULES: dict[str, Rule] = {
    "standard": standard,
    "balanced": balanced,
    "tempered": tempered,
    "whitened": whitened,
    "adaptive": adaptive,
    "normalized": normalized,
    "natural": natural,
}

#: What a user is told whose checkpoint brings back a rule that they did not ask for.
WARNINGS = {"balanced": balanced.FAULTS}
