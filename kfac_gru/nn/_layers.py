"""The modules. One that torch can compute is torch's own layer, and runs on cuDNN."""

from collections.abc import Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from ..kernels._cell import Weights
from ..kernels._layer_stack import Pass, run_direction
from ._config import GRUConfig, LSTMConfig, RNNConfig

_Config = GRUConfig | LSTMConfig | RNNConfig


class Variant(nn.RNNBase):
    """What all three layers share. It comes before torch's layer among their bases."""

    config: _Config

    def __init__(self, config: _Config, device: Any, **stock: Any) -> None:
        self.config = config
        super().__init__(
            input_size=config.input_size,
            hidden_size=config.hidden_size,
            num_layers=config.num_layers,
            bias=config.bias != "none",
            batch_first=config.batch_first,
            dropout=config.dropout,
            bidirectional=config.direction in ("concat", "sum"),
            device=device,
            dtype=config.dtype,
            **stock,
        )
        if not config._is_stock():
            self._replace_parameters(device)

    def _replace_parameters(self, device: Any) -> None:
        _torch.own_parameters(self).clear()
        names = []
        for layer in range(self.num_layers):
            for _, suffix in self.config._directions(layer):
                shapes = {n + suffix: s for n, s in self.config._shapes(layer).items() if s}
                names.append(list(shapes))
                for name, shape in shapes.items():
                    values = torch.empty(shape, device=device, dtype=self.config.dtype)
                    self.register_parameter(name, nn.Parameter(values))
        _torch.list_recurrent_weights(self, names)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name, parameter in self.named_parameters():
            if name.startswith(("norm_", "bias_c")):
                nn.init.constant_(parameter, name.startswith("norm_"))

    def flatten_parameters(self) -> None:
        if self.config._is_stock():
            super().flatten_parameters()

    def extra_repr(self) -> str:
        values = ((field, getattr(self.config, field.name)) for field in fields(self.config))
        return ", ".join(f"{f.name}={value!r}" for f, value in values if value != f.default)

    def forward(self, input: Any, hx: Any = None) -> tuple[Any, Any]:
        """Take and return what torch's layer does; summed directions halve the outputs."""
        if self.config._is_stock():
            return super().forward(input, hx)  # type: ignore[no-any-return]
        is_lstm = isinstance(self, nn.LSTM)
        if is_lstm and hx is not None and (isinstance(hx, Tensor) or len(hx) != 2):
            raise ValueError("an LSTM's hx must be the pair (h, c)")
        y, finals = self._forward(
            input, [None] * (1 + is_lstm) if hx is None else hx if is_lstm else [hx]
        )
        return y, tuple(finals) if is_lstm else finals[0]

    def _forward(self, input: Any, given: Sequence[Any]) -> tuple[Any, list[Tensor]]:
        if isinstance(input, PackedSequence):
            sizes, order = input.batch_sizes.tolist(), input.sorted_indices
            initial = [_reordered(self._initial(input.data, sizes[0], s), order) for s in given]
            rows, finals = self._run(input.data, sizes, initial)
            return input._replace(data=rows), [
                _reordered(s, input.unsorted_indices) for s in finals
            ]
        if input.dim() not in (2, 3):
            raise ValueError(f"the input must have 2 or 3 dimensions, not {input.dim()}")
        if input.dim() == 2:
            initial = [self._initial(input, 1, s if s is None else s.unsqueeze(1)) for s in given]
            rows, finals = self._run(input, [1] * len(input), initial)
            return rows, [state.squeeze(1) for state in finals]
        x = input.transpose(0, 1) if self.batch_first else input
        steps, batch, _ = x.shape
        initial = [self._initial(x, batch, state) for state in given]
        rows, finals = self._run(x.flatten(0, 1), [batch] * steps, initial)
        y = rows.unflatten(0, (steps, batch))
        return y.transpose(0, 1) if self.batch_first else y, finals

    def _initial(self, x: Tensor, batch: int, hx: Tensor | None) -> Tensor:
        shape = (self.num_layers * (1 + self.bidirectional), batch, self.hidden_size)
        if hx is not None and hx.shape != shape:
            raise ValueError(f"hx must have the shape {shape}, not {tuple(hx.shape)}")
        return x.new_zeros(shape) if hx is None else hx

    def _run(
        self, x: Tensor, sizes: list[int], initial: list[Tensor]
    ) -> tuple[Tensor, list[Tensor]]:
        config, cell = self.config, self.config._cell()
        if x.shape[1] != config.input_size:
            raise ValueError(f"input_size is {config.input_size}, but the input has {x.shape[1]}")
        if not sizes:
            raise ValueError("the input must have at least one time step")
        dropout = getattr(config, "recurrent_dropout", 0) * self.training
        finals: list[list[Tensor]] = []
        for layer in range(config.num_layers):
            if layer:
                x = torch.dropout(x, self.dropout, self.training)
            outputs = []
            for reverse, suffix in config._directions(layer):
                states = [state[len(finals)].unsqueeze(0) for state in initial]
                own: dict[str, Any] = {
                    n: getattr(self, n + suffix, None) for n in config._shapes(layer)
                }
                if dropout:
                    own["mask"] = torch.dropout(torch.ones_like(states[0][0]), dropout, True)
                y, *final = run_direction(Pass(cell, x, sizes, states, Weights(**own), reverse))
                outputs.append(y)
                finals.append(final)
            x = outputs[0] + outputs[1] if config.direction == "sum" else torch.cat(outputs, 1)
        return x, [torch.cat(states) for states in zip(*finals, strict=True)]


def _reordered(states: Tensor, order: Tensor | None) -> Tensor:
    return states if order is None else states.index_select(1, order)


def _require(config: Any, kind: type) -> None:
    if not isinstance(config, kind):
        raise TypeError(f"expected {kind.__name__}(input_size, hidden_size, ...), not {config!r}")


class GRU(Variant, nn.GRU):
    """The GRU that ``config`` describes, with the parameter names of ``torch.nn.GRU``.

    >>> layer = GRU(GRUConfig(3, 5, reset_after=False, direction="sum"))
    >>> layer(torch.zeros(7, 2, 3))[0].shape
    torch.Size([7, 2, 5])
    """

    def __init__(self, config: GRUConfig, *, device: Any = None) -> None:
        _require(config, GRUConfig)
        super().__init__(config, device)


class LSTM(Variant, nn.LSTM):
    """The LSTM that ``config`` describes, with the parameter names of ``torch.nn.LSTM``.

    >>> layer = LSTM(LSTMConfig(3, 5, layer_norm=True, recurrent_dropout=0.1))
    >>> outputs, (h, c) = layer(torch.zeros(7, 2, 3))
    >>> c.shape
    torch.Size([1, 2, 5])
    """

    def __init__(self, config: LSTMConfig, *, device: Any = None) -> None:
        _require(config, LSTMConfig)
        super().__init__(config, device)


class RNN(Variant, nn.RNN):
    """The RNN that ``config`` describes, with the parameter names of ``torch.nn.RNN``."""

    def __init__(self, config: RNNConfig, *, device: Any = None) -> None:
        _require(config, RNNConfig)
        super().__init__(
            config, device, nonlinearity="relu" if config.activation == "relu" else "tanh"
        )
