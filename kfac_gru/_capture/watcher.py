"""Which modules of a model carry an optimizer's handlers, and when."""

from typing import Any

from torch import nn

from ..kernels.cpu import library
from . import override
from .base import Capture
from .fused import Fuser, recurrent_layers


class Watcher:
    """Attaches the captures for statistics steps, and the kernels for as long as it lives.

    Attributes:
        on: whether forward passes are being watched.
    """

    def __init__(self) -> None:
        self.captures: dict[nn.Module, Capture] = {}
        self.on = False
        self._fuser = Fuser()
        self._fused: set[nn.Module] = set()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watcher, (), (self.captures, self.on, list(self._fused))

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.captures, on, *fused = state  # The first release's pickles have no third part.
        self._fuse(*fused or [[]])
        self.switch(on)

    def __del__(self) -> None:
        self.switch(False)
        for module in self._fused:
            override.detach(module, self._fuser)

    def fuse(self, model: nn.Module) -> None:
        """Run the model's recurrent layers on the native CPU kernels."""
        self._fuse(recurrent_layers(model))

    def _fuse(self, modules: list[nn.Module]) -> None:
        self._fused.update(modules)
        for module in modules:
            override.attach(module, self._fuser)

    def switch(self, on: bool) -> None:
        """Attach or detach the captures."""
        if on or self.on:
            for module, capture in self.captures.items():
                (override.attach if on else override.detach)(module, capture)
        self.on = on

    def kernels(self, model: nn.Module) -> str:
        """Say what runs the model's recurrent layers on the CPU."""
        fused = any(
            isinstance(handler, Fuser) and next(module.parameters()).is_cpu
            for module in recurrent_layers(model)
            for handler in override.handlers(module)
        )
        loaded = library.load() if fused else None
        return "torch" if loaded is None else f"native {loaded.instruction_set}"
