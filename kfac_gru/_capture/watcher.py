"""Which modules of a model carry an optimizer's handlers, and when."""

from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from . import override
from .base import Capture
from .fused import Fuser, is_recurrent


class Watcher:
    """Attaches the captures for statistics steps, and the kernels for as long as it lives."""

    def __init__(self) -> None:
        self._captures: dict[nn.Module, Capture] = {}
        self._fusers: dict[nn.Module, Fuser] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (), (self._captures, list(self._fusers))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.watch(state[0])
        self.fuse(state[1])

    def __del__(self) -> None:
        self.watch({})
        self.fuse(())

    @property
    def on(self) -> bool:
        """Whether any layer's forward passes are being watched."""
        return bool(self._captures)

    def fuse(self, modules: Iterable[nn.Module]) -> None:
        """Run the recurrent layers among ``modules``, and no others, on the native CPU kernels."""
        fusers = {m: self._fusers.get(m) or Fuser() for m in modules if is_recurrent(m)}
        _exchange(self._fusers, fusers)
        self._fusers = fusers

    def watch(self, captures: dict[nn.Module, Capture]) -> None:
        """Attach ``captures``, and detach all others."""
        _exchange(self._captures, captures)
        self._captures = captures


def _exchange(
    old: Mapping[nn.Module, override.Handler], new: Mapping[nn.Module, override.Handler]
) -> None:
    for module, handler in new.items():
        override.attach(module, handler)
    for module, handler in old.items():
        if new.get(module) is not handler:
            override.detach(module, handler)
