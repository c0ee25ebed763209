"""Notice the layers whose calls go unseen, and the weights that train without curvature."""

import warnings
from collections import Counter

from torch import Tensor

from .._curvature.site import Site
from .._update.rule import Gradients
from .plan import EXCLUDED, Plan

_FEW_WEIGHTS = 256


class Coverage:
    """Remembers what it has said, so that each warning comes once."""

    def __init__(self) -> None:
        self._misses: Counter[Tensor] = Counter()
        self._has_warned = False

    def note_rows(self, watched: list[Site]) -> None:
        """Forget the misses of the sites that have had rows."""
        for site in (site for site in watched if not site.pending):
            del self._misses[site.blocks[0].weight]

    def check(self, plan: Plan, missed: list[Site], grads: Gradients) -> list[Site]:
        """Take the sites that a statistics step has missed, and return those to look for again."""
        lost, is_default = [], plan.catalog.recipe._is_default
        for site in missed:
            weight = site.blocks[0].weight
            misses = self._misses[weight] = self._misses[weight] + 1
            if misses == 2 or (misses == 1 and weight not in plan.findings.sought):
                lost.append(site)
            if misses == (2 if site.load else 1) and not is_default:
                warnings.warn(
                    f"{site.name or 'the model'} has a gradient, but no call of it was seen, so it "
                    "trains without new curvature. Call it inside a module's forward, use the "
                    "default recipe, or name it in exclude= to give it the Adam-style update.",
                    stacklevel=2,
                )
        if is_default and not self._has_warned and (message := _complaint(plan, grads)):
            self._has_warned = True
            warnings.warn(message, stacklevel=1)
        return lost


def _complaint(plan: Plan, grads: Gradients) -> str:
    """Say so if most weights lack the curvature that the user would expect."""
    served = {p for site in plan.sites for b in site.blocks for p in (b.weight, b.bias)}
    trained = [p for p in grads if plan.reasons.get(p) != EXCLUDED]
    missing = [p for p in trained if p not in served]
    if sum(map(Tensor.numel, missing)) > max(_FEW_WEIGHTS, sum(map(Tensor.numel, trained)) / 2):
        most = max(missing, key=Tensor.numel)
        return (
            f"most weights have no block, such as {plan.names[most]} of shape {[*most.shape]}, "
            "so they train as with Adam. Curvature needs each matrix as a parameter of its own, "
            "with a dense gradient; name modules in exclude= if this is intended."
        )
    if not plan.captures or any(p in plan.reasons for p in grads) or not plan.findings.forms:
        return ""
    return (
        "none of the trained parameters is the model's own, as with master copies. Their curvature "
        "comes from their gradients alone, which trains more slowly: if you can, train the "
        "model's own parameters, under autocast for mixed precision."
    )
