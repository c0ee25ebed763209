"""Find a model's output layers from a backward pass, whatever the order of its attributes."""

from collections.abc import Sequence
from typing import Any

from .. import _torch
from .._curvature.site import Site


class HeadFinder:
    """A dense layer is a head if the output of any of its calls feeds no other layer.

    That depends neither on the order of the calls, nor on how ranks share them out.
    Only the step's first backward pass counts: a nested one cannot see what lies around it.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self._pass = _torch.backward_id()
        self._undecided = {site: 0.0 for site in sites if site.blocks[0].kind == "dense"}  # Rows.
        self._visited: set[Any] = set()
        _torch.after_backward(self._visited.clear)

    def note(self) -> None:
        """Call this in the backward pass, whenever a layer has brought its rows."""
        if _torch.backward_id() != self._pass:
            return
        pending = [_torch.running_node()]
        for site, before in list(self._undecided.items()):
            self._undecided[site] = site.rows
            if site.rows > before and pending[0] not in self._visited:
                site.leads = True
                del self._undecided[site]
        while pending and self._undecided:
            if (node := pending.pop()) is None or node in self._visited:
                continue
            self._visited.add(node)
            pending += (following for following, _ in node.next_functions)
