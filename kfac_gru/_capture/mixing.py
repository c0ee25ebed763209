"""Notice a gradient that is mixed from several passes, between which it was cleared.

The rows of the last pass alone would leave out directions that the gradient has. So those of the
cleared passes are put aside until the step, and count again if their gradient has come back.
"""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from .._curvature.factor import Factor
from .._curvature.site import Site

_ENTRIES = 1024  # About so many of each gradient are compared.
_LEAST_SHARE = 0.1


def _sample(weight: Tensor) -> Tensor | None:
    if weight.grad is None or weight.grad.is_sparse:
        return None
    # An odd stride does not keep to a few columns of the usual widths.
    entries = weight.grad.detach().flatten()[:: weight.numel() // _ENTRIES | 1]
    return entries.to(torch.float32, copy=True)


@dataclass
class _Aside:
    """The sum of a site's cleared passes."""

    weight: Tensor
    sample: Tensor
    rows: float = 0
    repeated: float = 0
    leads: bool = False
    graphs: dict[object, int] = field(default_factory=dict)
    sums: dict[Factor, Tensor] = field(default_factory=dict)

    def take(self, site: Site) -> None:
        is_again = not self.graphs.keys().isdisjoint(site.graphs)
        self.repeated += site.rows if is_again else site.repeated
        self.rows, self.leads = self.rows + site.rows, self.leads or site.leads
        self.graphs |= site.graphs
        for factor in site.moments:
            if factor.square is not None:
                self.sums[factor] = factor.square + self.sums.get(factor, 0)

    def give_back(self, site: Site) -> None:
        self.take(site)
        site.rows, site.repeated, site.leads = self.rows, self.repeated, self.leads
        for factor, square in self.sums.items():
            factor.square = square


class Passes:
    """Samples of what this step's backward passes have left in ``.grad``."""

    def __init__(self) -> None:
        self._kept: dict[Site, tuple[Tensor, Tensor]] = {}
        self._aside: dict[Site, _Aside] = {}

    def note(self, site: Site, weight: Tensor | None) -> None:
        """Call this after a backward pass that has brought the site rows."""
        if weight is not None and (sample := _sample(weight)) is not None:
            self._kept[site] = weight, sample

    def cleared(self) -> None:
        """Call this when the gradients have been cleared, and before their rows are."""
        for site, (weight, sample) in self._kept.items():
            aside = self._aside.setdefault(site, _Aside(weight, torch.zeros_like(sample)))
            aside.sample += sample
            aside.take(site)
        self._kept = {}

    def settle(self) -> None:
        """Give a site its cleared rows back if their gradient explains a fair share of its own."""
        for site, aside in self._aside.items():
            if (grad := _sample(aside.weight)) is None or grad.shape != aside.sample.shape:
                continue
            lost = cleared = aside.sample
            if site in self._kept:
                last = self._kept[site][1]
                lost = cleared - last * (cleared @ last / (last @ last)).nan_to_num(0)
            # Of two equal passes, only rounding error is left.
            size = lost @ lost + torch.finfo(lost.dtype).eps * (cleared @ cleared)
            if (grad @ lost) ** 2 > _LEAST_SHARE * size * (grad @ grad):
                aside.give_back(site)
