"""Which modules of a model carry an optimizer's handlers, and when."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from torch import nn

from . import binding, override
from .fused import Fuser, is_recurrent

Handlers = Mapping[nn.Module, Sequence[override.Handler]]


class Watcher:
    """Attaches the captures for statistics steps, and the kernels for as long as it lives."""

    def __init__(self) -> None:
        self._captures: Handlers = {}
        self._fusers: Handlers = {}
        binding.USERS.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (), (self._captures, list(self._fusers))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.watch(state[0])
        self.fuse(state[1])

    def __del__(self) -> None:
        self.watch({})
        self.fuse(())
        binding.USERS.discard(self)
        binding.tidy()

    @property
    def on(self) -> bool:
        """Whether any layer's forward passes are being watched."""
        return bool(self._captures)

    def fuse(self, modules: Iterable[nn.Module]) -> None:
        """Run the recurrent layers among ``modules``, and no others, on the native CPU kernels."""
        fusers = {m: self._fusers.get(m) or [Fuser()] for m in modules if is_recurrent(m)}
        _exchange(self._fusers, fusers)
        self._fusers = fusers

    def watch(self, captures: Handlers) -> None:
        """Attach ``captures``, and detach all others."""
        _exchange(self._captures, captures)
        self._captures = captures

    def repair(self) -> None:
        """Reach the modules again whose ``forward`` other code has replaced."""
        for module in (*self._fusers, *self._captures):
            binding.reach(module)


def _exchange(old: Handlers, new: Handlers) -> None:
    for module, handlers in new.items():
        for handler in handlers:
            override.attach(module, handler)
    for module, handlers in old.items():
        for handler in handlers:
            if handler not in new.get(module, ()):
                override.detach(module, handler)
