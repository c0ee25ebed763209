"""Notice the weights that train without curvature, and say so."""

import warnings
from collections import Counter

from torch import Tensor, nn

from .._curvature.site import Site
from .._update.rule import Gradients
from .plan import EXCLUDED, Plan, inside

_RECURRENT = ("RNN", "GRU", "LSTM", "RNNCell", "GRUCell", "LSTMCell")


class Coverage:
    """Remembers what it has said, so that each warning comes once."""

    def __init__(self) -> None:
        self._misses: Counter[Tensor] = Counter()
        self._has_counted = False

    def note_rows(self, watched: list[Site]) -> None:
        """Forget the misses of the sites that have had rows."""
        for site in (site for site in watched if not site.pending):
            del self._misses[site.blocks[0].weight]

    def check(self, plan: Plan, watched: list[Site], grads: Gradients) -> list[Site]:
        """After a statistics step, return the sites whose layers are to be looked for again.

        These have a gradient but no rows. If none have come by the next time, a warning does.
        """
        lost, finds = [], plan.catalog.recipe._is_default
        for site in (site for site in watched if site.pending):
            if not any(grads[b.weight].to_dense().any() for b in site.blocks if b.weight in grads):
                continue
            weight = site.blocks[0].weight
            misses = self._misses[weight] = self._misses[weight] + 1
            if misses == 2 or (misses == 1 and weight not in plan.findings.sought):
                lost.append(site)
            if misses == (2 if site.load or finds else 1):
                warnings.warn(
                    f"{site.name or 'the model'} has a gradient, but no call of it was seen, so it "
                    "trains without new curvature. Call it inside a module's forward, or name it "
                    "in exclude= to give it the Adam-style update.",
                    stacklevel=2,
                )
        if finds and plan.modules and not self._has_counted:
            self._has_counted = True
            _warn_of_few_blocks(plan, grads)
        return lost


def _warn_of_few_blocks(plan: Plan, grads: Gradients) -> None:
    """Count the recurrent layers' matrices. Any between a table and a head may be a cell's too."""
    trained = {p for p in grads if p.dim() > 1 and plan.reasons.get(p) not in (None, EXCLUDED)}
    blocks = [(site, block) for site in plan.sites for block in site.blocks]
    served = {block.weight for _, block in blocks}
    outer = {block.weight for site, block in blocks if site.is_head or block.kind == "embedding"}
    recurrent = {p for module in filter(_is_recurrent, plan.modules) for p in inside(module)}
    for weights in (trained & recurrent, trained - outer):
        missing = sorted(weights - served, key=lambda p: (-p.numel(), plan.names[p]))
        if 2 * sum(p.numel() for p in missing) > sum(p.numel() for p in weights):
            warnings.warn(
                f"most recurrent or hidden weights have no block, such as {plan.names[missing[0]]} "
                f"({plan.reasons[missing[0]]}), so they train as with Adam. summary() lists them "
                "all; name their modules in exclude= if that is intended.",
                stacklevel=2,
            )
            return


def _is_recurrent(module: nn.Module) -> bool:
    is_scripted = getattr(module, "original_name", None) in _RECURRENT
    return is_scripted or isinstance(module, nn.RNNBase | nn.RNNCellBase)
