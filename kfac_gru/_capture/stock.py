"""The capture for torch's own recurrent layers and cells."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..kernels._cell import Weights
from ..kernels._layer_stack import Stack
from .recurrent import Direction, RecurrentCapture

# One layer of a stack is not a whole cuDNN weight buffer, so torch copies it. That is intended.
# Its warning names the last caller, which is another file here if the call passes a second handler.
warnings.filterwarnings(
    "ignore", "RNN module weights are not part of single", module=rf"{__package__}\."
)


class StockCapture(RecurrentCapture):
    """A stack runs a layer at a time, to expose the inner ones. A cell is a layer of one step."""

    @property
    def function(self) -> Callable[..., Any]:
        return getattr(torch, self._mode + "_cell" * self._is_cell)  # type: ignore[no-any-return]

    def declare_stock(self, module: nn.Module, name: str, free: set[Tensor], mode: str) -> None:
        """Declare the sites of a module that calls ``torch.<mode>`` or ``torch.<mode>_cell``."""
        self._mode, self._is_cell = mode, not isinstance(module, nn.RNNBase)
        if not isinstance(module, nn.RNNBase):
            self.add_layer(module, name, free, 0, False, "")
            return
        for layer in range(module.num_layers):
            for reverse in (False, True)[: 1 + module.bidirectional]:
                suffix = f"_l{layer}" + "_reverse" * reverse
                self.add_layer(module, name, free, layer, reverse, suffix)

    def reserve_reader(
        self, stack: Stack, x: Tensor, y: Tensor
    ) -> Callable[[Direction], None] | None:
        """Return what reads the rows that torch's call left behind, if the kind knows a way."""
        return None

    def call(self, *args: Any) -> Any:
        return self._call_cell(*args) if self._is_cell else self._call_stack(*args)

    def _call_stack(self, *args: Any) -> Any:
        stack = Stack.parse(*args)
        # Reentrant checkpointing runs a pass without gradients and then again with them. Both must
        # draw the same masks, and cuDNN draws those of a whole stack from a generator of its own.
        if not torch.is_grad_enabled() and not (stack.train and stack.dropout):
            return self.function(*args)
        sizes = stack.sizes()

        def run_layer(x: Tensor, initial: list[Tensor], flat: Sequence[Tensor]) -> Sequence[Tensor]:
            state = initial[0] if isinstance(stack.hx, Tensor) else initial
            # Given its slice of a flat buffer with no biases, cuDNN would read the next layer's
            # weights in their place. Copies make torch build a buffer for this layer alone.
            passed = [t.clone() for t in flat] if x.is_cuda and stack.layers > 1 else flat
            shared = (state, passed, stack.biased, 1, 0.0, stack.train, stack.bidirectional)
            if stack.batch_sizes is None:
                outputs = self.function(x, *shared, False)
            else:
                outputs = self.function(x, stack.batch_sizes, *shared)
            read = self.reserve_reader(stack, x, outputs[0])
            weights = stack.by_direction(flat)
            return self.tap_layer(x, initial, weights, (False, True), sizes, outputs, read)

        return stack.run(run_layer)

    def _call_cell(self, x: Tensor, hx: Tensor | Sequence[Tensor], *weights: Any) -> Any:
        result = self.function(x, hx, *weights)
        if not torch.is_grad_enabled():
            return result
        single = isinstance(result, Tensor)
        initial = [state.unsqueeze(0) for state in ([hx] if isinstance(hx, Tensor) else hx)]
        finals = [state.unsqueeze(0) for state in ([result] if single else result)]
        # The new state is tapped as the output row, so its place among the final states stays idle.
        outputs = [finals[0], *finals]
        y, _, *cell = self.tap_layer(
            x.unsqueeze(0), initial, [Weights(*weights)], [False], [len(x)], outputs
        )
        states = [state[0].clone() for state in (y, *cell)]  # A view cannot be detached in place.
        return states[0] if single else tuple(states)
