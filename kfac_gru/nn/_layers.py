"""The modules. One that torch can compute is torch's own layer, and runs on cuDNN."""

from dataclasses import fields
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from .. import _torch
from ..kernels._cell import Weights
from ..kernels._layer_stack import Pass, run_direction
from ._config import GRUConfig, RNNConfig


class Variant(nn.RNNBase):
    """What both layers share. It comes before torch's layer among their bases."""

    config: GRUConfig | RNNConfig

    def __init__(self, config: GRUConfig | RNNConfig, device: Any, **stock: Any) -> None:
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

    def flatten_parameters(self) -> None:
        if self.config._is_stock():
            super().flatten_parameters()

    def extra_repr(self) -> str:
        values = ((field, getattr(self.config, field.name)) for field in fields(self.config))
        return ", ".join(f"{f.name}={value!r}" for f, value in values if value != f.default)

    def forward(self, input: Any, hx: Tensor | None = None) -> tuple[Any, Tensor]:
        """Take and return what torch's layer does; summed directions halve the outputs."""
        if self.config._is_stock():
            return super().forward(input, hx)  # type: ignore[no-any-return]
        if isinstance(input, PackedSequence):
            sizes = input.batch_sizes.tolist()
            h0 = self.permute_hidden(self._initial(input.data, sizes[0], hx), input.sorted_indices)
            rows, h_n = self._run(input.data, sizes, h0)
            return input._replace(data=rows), self.permute_hidden(h_n, input.unsorted_indices)
        if input.dim() not in (2, 3):
            raise ValueError(f"the input must have 2 or 3 dimensions, not {input.dim()}")
        if input.dim() == 2:
            h0 = self._initial(input, 1, None if hx is None else hx.unsqueeze(1))
            rows, h_n = self._run(input, [1] * len(input), h0)
            return rows, h_n.squeeze(1)
        x = input.transpose(0, 1) if self.batch_first else input
        steps, batch, _ = x.shape
        rows, h_n = self._run(x.flatten(0, 1), [batch] * steps, self._initial(x, batch, hx))
        y = rows.unflatten(0, (steps, batch))
        return y.transpose(0, 1) if self.batch_first else y, h_n

    def _initial(self, x: Tensor, batch: int, hx: Tensor | None) -> Tensor:
        shape = (self.num_layers * (1 + self.bidirectional), batch, self.hidden_size)
        if hx is not None and hx.shape != shape:
            raise ValueError(f"hx must have the shape {shape}, not {tuple(hx.shape)}")
        return x.new_zeros(shape) if hx is None else hx

    def _run(self, x: Tensor, sizes: list[int], h0: Tensor) -> tuple[Tensor, Tensor]:
        config, cell = self.config, self.config._cell()
        if x.shape[1] != config.input_size:
            raise ValueError(f"input_size is {config.input_size}, but the input has {x.shape[1]}")
        if not sizes:
            raise ValueError("the input must have at least one time step")
        finals: list[Tensor] = []
        for layer in range(config.num_layers):
            if layer:
                x = torch.dropout(x, self.dropout, self.training)
            outputs = []
            for reverse, suffix in config._directions(layer):
                weights: list[Any] = [
                    getattr(self, n + suffix, None) for n in config._shapes(layer)
                ]
                state = h0[len(finals)].unsqueeze(0)
                y, final = run_direction(Pass(cell, x, sizes, [state], Weights(*weights), reverse))
                outputs.append(y)
                finals.append(final)
            x = outputs[0] + outputs[1] if config.direction == "sum" else torch.cat(outputs, 1)
        return x, torch.cat(finals)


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


class RNN(Variant, nn.RNN):
    """The RNN that ``config`` describes, with the parameter names of ``torch.nn.RNN``."""

    def __init__(self, config: RNNConfig, *, device: Any = None) -> None:
        _require(config, RNNConfig)
        super().__init__(
            config, device, nonlinearity="relu" if config.activation == "relu" else "tanh"
        )
