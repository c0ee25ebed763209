"""Frozen descriptions of a recurrent layer."""

from dataclasses import KW_ONLY, dataclass
from typing import ClassVar, Literal

import torch

from .._checks import require_choice, require_count, require_number, require_typed_choices
from ..kernels._activation import NAMES, Activation
from ..kernels._cell import STOCK, Cell

_DTYPES = (None, torch.float16, torch.bfloat16, torch.float32, torch.float64)


@dataclass(frozen=True)
class _Config:
    input_size: int
    hidden_size: int
    _: KW_ONLY
    num_layers: int = 1
    direction: Literal["forward", "reverse", "concat", "sum"] = "forward"
    bias: Literal["both", "input", "recurrent", "none"] = "both"
    input_mode: Literal["linear", "skip"] = "linear"
    dropout: float = 0.0
    batch_first: bool = False
    dtype: torch.dtype | None = None
    leaky_relu_slope: float = 0.01
    hard_sigmoid_slope: float = 0.2

    _GATES: ClassVar[int]
    _ACTIVATIONS: ClassVar[tuple[str, ...]]  # The fields that name one.

    def __post_init__(self) -> None:
        for name in ("input_size", "hidden_size", "num_layers"):
            require_count(name, getattr(self, name))
        require_typed_choices(self)
        require_choice("dtype", self.dtype, _DTYPES)
        require_number("dropout", self.dropout, 0, 1)
        require_number("leaky_relu_slope", self.leaky_relu_slope)
        require_number("hard_sigmoid_slope", self.hard_sigmoid_slope, above=True)
        for name in self._ACTIVATIONS:
            require_choice(name, getattr(self, name), NAMES)
        if self.input_mode == "skip" and self.input_size != self.hidden_size:
            raise ValueError(
                f"input_mode='skip' adds the input to each gate, so input_size ({self.input_size}) "
                f"must equal hidden_size ({self.hidden_size})"
            )

    def training_bytes(self, length: int, batch: int) -> int:
        """Return an upper estimate of the bytes that a forward pass keeps for its backward pass.

        It counts the input, states, gates and dropout masks, but not the weights.
        """
        require_count("length", length)
        require_count("batch", batch)
        values = 0
        for layer in range(self.num_layers):
            width = self._input_width(layer)
            copies = width + self.hidden_size  # K-FAC's own, of the input and of h.
            kept = self._kept_per_unit() * self.hidden_size + copies
            masks = 2 if layer and self.dropout else 1
            values += masks * width + len(self._directions(layer)) * kept
        states = self.num_layers * len(self._directions(0)) * self.hidden_size
        itemsize = (self.dtype or torch.get_default_dtype()).itemsize
        return (length * values + states) * batch * itemsize

    def _kept_per_unit(self) -> int:
        return 3 * self._GATES

    def _cell(self) -> Cell:
        raise NotImplementedError

    def _is_stock(self) -> bool:
        """Tell whether torch's own layer, and so cuDNN, computes this one."""
        return (
            self.direction in ("forward", "concat")
            and self.bias in ("both", "none")
            and self.input_mode == "linear"
            and self._cell() in STOCK.values()
        )

    def _activations(self) -> tuple[Activation, ...]:
        slopes = {"leaky_relu": self.leaky_relu_slope, "hard_sigmoid": self.hard_sigmoid_slope}
        names = [getattr(self, field) for field in self._ACTIVATIONS]
        return tuple(Activation(name, slopes.get(name, 0.0)) for name in names)

    def _directions(self, layer: int) -> list[tuple[bool, str]]:
        """Return for each direction whether it runs in reverse, and its parameters' suffix."""
        reverse = {"forward": [False], "reverse": [True]}.get(self.direction, [False, True])
        return [(flag, f"_l{layer}" + "_reverse" * flag) for flag in reverse]

    def _input_width(self, layer: int) -> int:
        return self.hidden_size * (1 + (self.direction == "concat")) if layer else self.input_size

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...] | None]:
        """Return the shapes of one direction's parameters; ``None`` for those it lacks."""
        rows = self._GATES * self.hidden_size
        skipped = layer == 0 and self.input_mode == "skip"
        return {
            "weight_ih": None if skipped else (rows, self._input_width(layer)),
            "weight_hh": (rows, self.hidden_size),
            "bias_ih": (rows,) if self.bias in ("both", "input") else None,
            "bias_hh": (rows,) if self.bias in ("both", "recurrent") else None,
        }


@dataclass(frozen=True, kw_only=True)
class RNNConfig(_Config):
    """A plain RNN. The defaults describe ``torch.nn.RNN``; ``docs/layers.md`` has the fields."""

    activation: str = "tanh"

    _GATES = 1
    _ACTIVATIONS = ("activation",)

    def _cell(self) -> Cell:
        return Cell("rnn", self._activations())


@dataclass(frozen=True, kw_only=True)
class _GatedConfig(_Config):
    layer_norm: bool = False
    recurrent_dropout: float = 0.0

    def __post_init__(self) -> None:
        super().__post_init__()
        require_number("recurrent_dropout", self.recurrent_dropout, 0, 1)

    def _is_stock(self) -> bool:
        return super()._is_stock() and not (self.layer_norm or self.recurrent_dropout)

    def _kept_per_unit(self) -> int:
        plain = super()._kept_per_unit()
        return plain + (plain + 3) * self.layer_norm + 2 * bool(self.recurrent_dropout)

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...] | None]:
        shapes, gates = super()._shapes(layer), (self._GATES * self.hidden_size,)
        if self.layer_norm:
            shapes |= {"norm_ih": shapes["weight_ih"] and gates, "norm_hh": gates}
        return shapes


@dataclass(frozen=True, kw_only=True)
class LSTMConfig(_GatedConfig):
    """An LSTM. The defaults describe ``torch.nn.LSTM``; ``docs/layers.md`` has the fields."""

    _GATES = 4
    _ACTIVATIONS = ()

    def _cell(self) -> Cell:
        return STOCK["lstm"]

    def _shapes(self, layer: int) -> dict[str, tuple[int, ...] | None]:
        own = dict.fromkeys(("norm_c", "bias_c") if self.layer_norm else (), (self.hidden_size,))
        return super()._shapes(layer) | own


@dataclass(frozen=True, kw_only=True)
class GRUConfig(_GatedConfig):
    """A GRU. The defaults describe ``torch.nn.GRU``; ``docs/layers.md`` has the fields."""

    reset_after: bool = True
    gate_order: Literal["reset_first", "update_first"] = "reset_first"
    flip_z: bool = False
    reset_activation: str = "sigmoid"
    update_activation: str = "sigmoid"
    new_activation: str = "tanh"

    _GATES = 3
    _ACTIVATIONS = ("reset_activation", "update_activation", "new_activation")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.layer_norm and not self.reset_after:
            raise ValueError(
                "layer_norm needs reset_after=True: it normalizes the state's product with all "
                "three gates at once, before the reset gate is known"
            )

    def _kept_per_unit(self) -> int:
        # A hard sigmoid or a leaky ReLU keeps its input, besides the output that the cell keeps.
        kinks = sum(a.name in ("hard_sigmoid", "leaky_relu") for a in self._activations())
        return super()._kept_per_unit() + kinks

    def _cell(self) -> Cell:
        update_first = self.gate_order == "update_first"
        return Cell("gru", self._activations(), self.reset_after, update_first, self.flip_z)
