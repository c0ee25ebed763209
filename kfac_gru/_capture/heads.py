"""Find a model's output layers from a backward pass, whatever the order of its attributes."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from .. import _torch
from .._curvature.site import Site


class HeadFinder:
    """A dense layer is a head if backward comes to it before any layer that its output feeds.

    Only the step's first backward pass counts: a nested one cannot see what lies around it.
    """

    def __init__(self, sites: Sequence[Site]) -> None:
        self._pass = _torch.backward_id()
        self._undecided = {s.blocks[0].weight: s for s in sites if s.blocks[0].kind == "dense"}
        self._visited: set[Any] = set()
        _torch.after_backward(self._visited.clear)

    def note(self) -> None:
        """Call this in the backward pass, whenever a layer has brought its rows."""
        if _torch.backward_id() != self._pass:
            return
        for weight, site in list(self._undecided.items()):
            if site.rows:
                site.leads = True
                del self._undecided[weight]
        pending = [_torch.running_node()]
        while pending and self._undecided:
            if (node := pending.pop()) is None or node in self._visited:
                continue
            self._visited.add(node)
            if isinstance(leaf := getattr(node, "variable", None), Tensor):
                self._undecided.pop(leaf, None)
            pending += (following for following, _ in node.next_functions)
