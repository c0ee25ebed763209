"""The capture for the layers of :mod:`kfac_gru.nn` that torch cannot run itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ..kernels._layer_stack import Pass, run_direction
from .recurrent import RecurrentCapture


class VariantCapture(RecurrentCapture):
    """These layers run one layer and direction at a time, on packed rows."""

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        variant: Any = module
        return super().accepts(module) and not variant.config._is_stock()

    @property
    def function(self) -> Callable[..., Any]:
        return run_direction

    def declare_variant(self, module: Any, name: str, free: set[Tensor]) -> None:
        """Declare the sites that the module's configuration describes."""
        for layer in range(module.config.num_layers):
            for reverse, suffix in module.config._directions(layer):
                self.add_layer(module, name, free, layer, reverse, suffix)

    def call(self, call: Pass) -> tuple[Tensor, ...]:
        return self.run_direction(call)
