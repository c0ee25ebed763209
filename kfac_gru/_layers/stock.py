"""Captures for torch's own recurrent layers and cells."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from .._capture.cudnn import ReserveReader
from .._capture.recurrent import RecurrentCapture
from .._capture.sweep import Weights
from . import gru, lstm, rnn

# One layer of a stack is not a whole cuDNN weight buffer, so torch copies it. That is intended.
warnings.filterwarnings("ignore", "RNN module weights are not part of single", module=__name__)

_KINDS = {"gru": gru.KIND, "lstm": lstm.KIND, "rnn_tanh": rnn.TANH, "rnn_relu": rnn.RELU}


class StackCapture(RecurrentCapture):
    """``nn.GRU``, ``nn.LSTM`` and ``nn.RNN``, run a layer at a time to expose the inner ones."""

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(torch, self._mode)  # type: ignore[no-any-return]

    def declare(self, module: nn.RNNBase, name: str, free: set[Tensor]) -> None:
        self._mode = module.mode.lower()
        self.kind = _KINDS[self._mode]
        for layer in range(module.num_layers):
            for reverse in (False, True)[: 1 + module.bidirectional]:
                self.add_layer(
                    module, name, free, layer, reverse, f"_l{layer}" + "_reverse" * reverse
                )

    def call(self, x: Tensor, *args: Any) -> tuple[Tensor, ...]:
        packed = isinstance(args[2], list | tuple)  # The weights come one place later.
        if packed:
            sizes, hx, flat, biased, layers, dropout, train, both = args
            batch_first = False
        else:
            hx, flat, biased, layers, dropout, train, both, batch_first = args
        directions = 1 + both
        each = len(flat) // layers
        batch_sizes = sizes.tolist() if packed else None
        x = x.transpose(0, 1) if batch_first else x
        finals = []
        for layer in range(layers):
            if layer and train and dropout:
                x = torch.dropout(x, dropout, True)
            own = slice(layer * directions, (layer + 1) * directions)
            initial = [hx[own]] if isinstance(hx, Tensor) else [state[own] for state in hx]
            tensors = flat[layer * each : (layer + 1) * each]
            state = initial[0] if isinstance(hx, Tensor) else initial
            # Given its slice of a flat buffer with no biases, cuDNN would read the next layer's
            # weights in their place. Copies make torch build a buffer for this layer alone.
            passed = [t.clone() for t in tensors] if x.is_cuda and layers > 1 else tensors
            shared = (state, passed, biased, 1, 0.0, train, both)
            outputs = (
                self.function(x, sizes, *shared) if packed else self.function(x, *shared, False)
            )
            weights = _by_direction(tensors, directions, biased)
            read = None
            if self.kind is gru.KIND:
                read = ReserveReader.attach(
                    self.recorder, gru, x, outputs[0], directions, batch_sizes
                )
            x, *final = self.tap_layer(
                x, initial, weights, (False, True), batch_sizes, outputs, read
            )
            finals.append(final)
        return x.transpose(0, 1) if batch_first else x, *map(torch.cat, zip(*finals, strict=True))


def _by_direction(tensors: Sequence[Tensor], directions: int, biased: bool) -> list[Weights]:
    each = len(tensors) // directions
    parts = [tensors[start : start + each] for start in range(0, len(tensors), each)]
    return [Weights(w, r, *(rest if biased else [None, None, *rest])) for w, r, *rest in parts]


class CellCapture(RecurrentCapture):
    """``nn.GRUCell``, ``nn.LSTMCell`` and ``nn.RNNCell``: each call is a layer of one time step."""

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(torch, f"{self._mode}_cell")  # type: ignore[no-any-return]

    def declare(self, module: nn.RNNCellBase, name: str, free: set[Tensor]) -> None:
        if isinstance(module, nn.RNNCell):
            self._mode = f"rnn_{module.nonlinearity}"
        else:
            self._mode = "lstm" if isinstance(module, nn.LSTMCell) else "gru"
        self.kind = _KINDS[self._mode]
        self.add_layer(module, name, free, 0, False, "")

    def call(self, x: Tensor, hx: Tensor | Sequence[Tensor], *weights: Any) -> Any:
        result = self.function(x, hx, *weights)
        single = isinstance(result, Tensor)
        initial = [state.unsqueeze(0) for state in ([hx] if isinstance(hx, Tensor) else hx)]
        finals = [state.unsqueeze(0) for state in ([result] if single else result)]
        # The new state is tapped as the output row, so its place among the final states stays idle.
        outputs = [finals[0], *finals]
        y, _, *cell = self.tap_layer(
            x.unsqueeze(0), initial, [Weights(*weights)], [False], None, outputs
        )
        states = [
            state[0].clone() for state in (y, *cell)
        ]  # A view could not be detached in place.
        return states[0] if single else tuple(states)
