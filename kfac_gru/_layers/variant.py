"""The capture for the layers of :mod:`kfac_gru.nn` that torch cannot run itself."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._capture.recurrent import RecurrentCapture
from .._capture.sweep import Weights
from ..nn._cells import run_direction
from ..nn._config import GRUConfig, RNNConfig
from ..nn._layers import GRU, RNN
from . import gru_variant, rnn


class VariantCapture(RecurrentCapture):
    """These layers run one layer and direction at a time, on packed rows."""

    @property
    def function(self) -> Callable[..., Any]:
        return run_direction

    def declare(self, module: GRU | RNN, name: str, free: set[Tensor]) -> None:
        config = module.config
        if isinstance(config, GRUConfig):
            self.kind = gru_variant.kind(config)
        else:
            self.kind = rnn.kind(config._activations()[0])
        for layer in range(config.num_layers):
            for reverse, suffix in config._directions(layer):
                self.add_layer(module, name, free, layer, reverse, suffix)

    def call(
        self,
        config: GRUConfig | RNNConfig,
        x: Tensor,
        sizes: list[int],
        h0: Tensor,
        weights: list[Any],
        reverse: bool,
    ) -> tuple[Tensor, ...]:
        outputs = run_direction(config, x, sizes, h0, weights, reverse)
        return self.tap_layer(x, [h0], [Weights(*weights)], [reverse], sizes, outputs)
