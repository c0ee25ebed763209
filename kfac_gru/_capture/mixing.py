"""Notice a gradient that is mixed from several passes, between which it was cleared.

The rows are then those of the last pass alone, and leave out directions that the gradient has.
"""

import torch
from torch import Tensor

from .._curvature.site import Site

_ENTRIES = 1024  # About so many of each gradient are compared.
_LEAST_SHARE = 0.1


def _sample(weight: Tensor | None) -> Tensor | None:
    if weight is None or weight.grad is None or weight.grad.is_sparse:
        return None
    # An odd stride does not keep to a few columns of the usual widths.
    entries = weight.grad.detach().flatten()[:: weight.numel() // _ENTRIES | 1]
    return entries.to(torch.float32, copy=True)


class Passes:
    """Samples of what this step's backward passes have left in ``.grad``."""

    def __init__(self) -> None:
        self._kept: dict[Site, tuple[Tensor | None, Tensor]] = {}
        self._cleared: dict[Site, Tensor] = {}

    def note(self, site: Site, weight: Tensor | None) -> None:
        """Call this after a backward pass that has brought the site rows."""
        if (sample := _sample(weight)) is not None:
            self._kept[site] = weight, sample

    def cleared(self) -> None:
        """Call this when the gradients have been cleared."""
        for site, (_, sample) in self._kept.items():
            self._cleared[site] = sample + self._cleared.get(site, 0)
        self._kept = {}

    def mixed(self) -> list[Site]:
        """Return the sites where a cleared gradient has come back, and explains a fair share."""
        found = []
        for site in self._kept.keys() & self._cleared.keys():
            (weight, last), cleared = self._kept[site], self._cleared[site]
            if (grad := _sample(weight)) is not None:
                lost = cleared - last * (cleared @ last / (last @ last)).nan_to_num(0)
                # Of two equal passes, only rounding error is left.
                size = lost @ lost + torch.finfo(lost.dtype).eps * (cleared @ cleared)
                if (grad @ lost) ** 2 > _LEAST_SHARE * size * (grad @ grad):
                    found.append(site)
        return found
