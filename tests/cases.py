"""Seeded draws of a recurrent layer, a batch and a loss, to be run fused or by the oracle."""

import copy
import random

import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from kfac_gru import KFAC
from kfac_gru import nn as variants

from .oracle import Tape, unroll

ACTIVATIONS = ["sigmoid", "hard_sigmoid", "tanh", "relu", "leaky_relu", "none"]
KINDS = ["gru", "lstm", "lstm_proj", "rnn_tanh", "rnn_relu", "gru_variant", "rnn_variant"]
CELLS = ["gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell"]


def draw_config(kind, rng, hidden=4, **fixed):
    skip = rng.random() < 0.25
    settings = {
        "direction": rng.choice(["forward", "reverse", "concat", "sum"]),
        "bias": rng.choice(["both", "input", "recurrent", "none"]),
        "input_mode": "skip" if skip else "linear",
        "leaky_relu_slope": 0.3,
        "hard_sigmoid_slope": rng.choice([0.2, 0.9]),
    }
    if kind == "rnn_variant":
        settings["activation"] = rng.choice(ACTIVATIONS)
        return variants.RNNConfig(hidden if skip else 3, hidden, **settings | fixed)
    settings |= {
        f"{gate}_activation": rng.choice(ACTIVATIONS) for gate in ("reset", "update", "new")
    }
    settings |= {name: rng.random() < 0.5 for name in ("reset_after", "flip_z")}
    settings["gate_order"] = rng.choice(["reset_first", "update_first"])
    return variants.GRUConfig(hidden if skip else 3, hidden, **settings | fixed)


def draw_layer(kind, rng, hidden, dropout):
    layers = rng.choice([1, 2, 3])
    shared = {
        "num_layers": layers,
        "batch_first": rng.random() < 0.5,
        "dropout": rng.choice([0.0, 0.3]) if layers > 1 and dropout else 0.0,
    }
    if kind.endswith("variant"):
        layer = variants.GRU if kind == "gru_variant" else variants.RNN
        layer = layer(draw_config(kind, rng, hidden, **shared))
        for parameter in layer.parameters():
            parameter.data *= 0.3  # Gates with no bound would overflow within a few steps.
        return layer
    family, _, detail = kind.removesuffix("_cell").partition("_")
    options = {"bias": rng.random() < 0.7}
    if detail:
        options |= {"proj_size": 2} if detail == "proj" else {"nonlinearity": detail}
    if kind.endswith("cell"):
        return getattr(nn, f"{family.upper()}Cell")(3, hidden, **options)
    options["bidirectional"] = rng.random() < 0.5
    return getattr(nn, family.upper())(3, hidden, **options, **shared)


class Case:
    def __init__(self, kind, seed, *, hidden=4, batch=5, dropout=True, form=None):
        rng = random.Random(f"{kind}{seed}")
        torch.manual_seed(seed)
        self.layer = layer = draw_layer(kind, rng, hidden, dropout).double()
        self.is_cell = kind.endswith("cell")
        forms = ["padded", "unbatched"] + (
            [] if self.is_cell else ["sorted", "unsorted", "unsorted"]
        )
        self.form = form or rng.choice(forms)
        self.loss_on = rng.choice(["outputs", "states", "both"])
        self.given_state = rng.random() < 0.6
        steps, batch = rng.choice([1, 3, 6]), 1 if self.form == "unbatched" else batch
        lengths = [steps] * batch
        if "sorted" in self.form:
            lengths = [steps] + [rng.randint(1, steps) for _ in range(batch - 1)]
            rng.shuffle(lengths)
        self.lengths = torch.tensor(sorted(lengths)[::-1] if self.form == "sorted" else lengths)
        self.x = torch.randn(steps, batch, layer.input_size, dtype=torch.float64)
        scale = 0.3 if kind.endswith("variant") else 1.0  # As for their weights.
        self.x *= scale
        count = 1 if self.is_cell else len(layer._all_weights)
        widths = [getattr(layer, "proj_size", 0) or hidden, hidden][: 1 + kind.startswith("lstm")]
        self.initial = [
            torch.randn(count, batch, w).double() * self.given_state * scale for w in widths
        ]

    def to(self, device, dtype):
        """Round the case to a type. The oracle goes on in float64 from the rounded values."""
        self.layer.to(device, dtype)
        self.x, *self.initial = (t.to(device, dtype) for t in (self.x, *self.initial))
        return self

    def loss(self, y, finals):
        parts = {"outputs": [y], "states": finals, "both": [y, *finals]}[self.loss_on]
        generator = torch.Generator().manual_seed(1)
        targets = [torch.randn(p.shape, generator=generator).to(p.device) for p in parts]
        return sum((p - t).square().mean() for p, t in zip(parts, targets, strict=True))

    def forward(self):
        """Call the layer as a user would, and return the results in the oracle's form."""
        torch.manual_seed(7)
        x, single = self.x, self.form == "unbatched"
        states = [s[:, 0] if single else s for s in self.initial]
        states = [s[0] for s in states] if self.is_cell else states
        state = (states[0] if len(states) == 1 else tuple(states)) if self.given_state else None
        if self.is_cell:
            ys = []
            for row in x[:, 0] if single else x:
                state = self.layer(row, state)
                ys.append(state[0] if isinstance(state, tuple) else state)
            y = torch.stack(ys)
        elif "sorted" in self.form:
            packed = pack_padded_sequence(x, self.lengths, enforce_sorted=self.form == "sorted")
            y, state = self.layer(packed, state)
            y = pad_packed_sequence(y)[0]
        else:
            flip = (lambda t: t.transpose(0, 1)) if self.layer.batch_first else (lambda t: t)
            y, state = self.layer(x[:, 0] if single else flip(x), state)
            y = y if single else flip(y)
        finals = list(state) if isinstance(state, tuple) else [state]
        finals = [f.unsqueeze(0) for f in finals] if self.is_cell else finals
        return (y[:, None], [f[:, None] for f in finals]) if single else (y, finals)

    def _masks(self, layer):
        torch.manual_seed(7)
        masks = []
        for index in range(1, layer.num_layers if getattr(layer, "dropout", 0) else 0):
            weights = dict(layer.named_parameters())
            weight = weights.get(f"weight_ih_l{index}", weights.get(f"weight_ih_l{index}_reverse"))
            ones = torch.ones(*self.x.shape[:2], weight.shape[1], dtype=self.x.dtype)
            if "sorted" in self.form:
                ones = pack_padded_sequence(
                    ones, self.lengths, enforce_sorted=self.form == "sorted"
                )
                ones = ones._replace(data=F.dropout(ones.data, layer.dropout))
                masks.append(pad_packed_sequence(ones)[0])
            else:
                masks.append(F.dropout(ones, layer.dropout))
        return masks

    def oracle(self, through_time=True):
        """Return a float64 twin after its backward pass, its outputs and its tape."""
        twin, tape = copy.deepcopy(self.layer).to("cpu", torch.float64), Tape()
        twin.zero_grad()
        x, *initial = (t.to("cpu", torch.float64) for t in (self.x, *self.initial))
        y, finals = unroll(twin, x, self.lengths, initial, tape, self._masks(twin), through_time)
        self.loss(y, finals).backward()
        return twin, [y, *finals], tape

    def capture(self, retain_graph=False, **settings):
        """Return an optimizer that has seen one backward pass, and that pass's outputs."""
        self.layer.zero_grad()
        optimizer = KFAC(self.layer, 0.0, **{"recipe": "natural"} | settings)
        y, finals = self.forward()
        self.loss(y, finals).backward(retain_graph=retain_graph)
        optimizer.step()
        return optimizer, [y, *finals]


def assert_near(actual, expected, tolerance, what=""):
    """Compare relative to the largest expected entry."""
    actual, expected = (t.detach().to("cpu", torch.float64) for t in (actual, expected))
    assert actual.shape == expected.shape, what
    error, size = (actual - expected).abs().max(), expected.abs().max()
    assert error <= tolerance * size + 1e-30, f"{what}: off by {error:.2e} in {size:.2e}"


def assert_factors(optimizer, tape, tolerance=1e-9):
    expected, actual = tape.factors(), optimizer.factors()
    assert actual.keys() == expected.keys()
    for name, (a, g) in expected.items():
        assert_near(actual[name].A, a, tolerance, f"{name} A")
        assert_near(actual[name].G, g, tolerance, f"{name} G")


def paths(optimizer):
    """Read the capture paths in use off the summary."""
    lines = (line for line in optimizer.summary().splitlines() if "the kernels:" not in line)
    words = {word for line in lines for word in line.split()}
    return words & {"gradients", "gates", "recompute", "fused"}
