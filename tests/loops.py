"""A small language model and its training loop, shared by the scenario tests."""

import copy

import torch
from torch import nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_gru import KFAC

RECIPES = ["default", "natural", "lbann"]
WORDS = 7


class Model(nn.Module):
    def __init__(self, rnn=None, width=8):
        super().__init__()
        self.embed = nn.Embedding(WORDS, 4)
        self.gru = nn.GRU(4, width, batch_first=True) if rnn is None else rnn
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, WORDS)

    def forward(self, words):
        return self.head(self.norm(self.gru(self.embed(words))[0]))


def new_model(kind=Model, dtype=torch.float64, seed=0):
    torch.manual_seed(seed)
    return kind().to(dtype)


class Unit(nn.Module):
    """A linear recurrent unit, with complex poles and a complex layer."""

    def __init__(self):
        super().__init__()
        self.poles = nn.Parameter(0.3 * torch.randn(8, dtype=torch.cdouble))
        self.read = nn.Linear(4, 8, dtype=torch.cdouble)

    def forward(self, xs):
        h, inputs = 0, self.read(xs + 0j).unbind(1)
        return torch.stack([h := self.poles.conj() * h + x for x in inputs], 1).real, h


def complex_model():
    torch.manual_seed(0)
    model = Model(nn.Identity()).double()
    model.gru = Unit()
    return model


def batch(step, size=12, length=5):
    return torch.randint(WORDS, (size, length), generator=torch.Generator().manual_seed(step))


def loss_of(logits, words, reduction="mean"):
    """The task: repeat the previous word, which takes memory."""
    labels = torch.cat([words[:, :1], words[:, :-1]], 1)
    return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), reduction=reduction)


def backward(model, words):
    loss_of(model(words), words).backward()


def run(model, optimizer, steps=range(30), backward=backward):
    device = next(model.parameters()).device
    for step in steps:
        backward(model, batch(step).to(device))
        optimizer.step()
        optimizer.zero_grad()
    return model


def trained(backward=backward, kind=Model, dtype=torch.float64, steps=30, **settings):
    model = new_model(kind, dtype)
    return run(model, KFAC(model, **settings), range(steps), backward)


def score(model):
    words = batch(10_000, 64).to(next(model.parameters()).device)
    with torch.no_grad():
        return float(loss_of(model(words).float(), words))


def assert_learns(model):
    assert score(model) < 1.0  # Guessing gives ln 7 = 1.95, and no memory 1.56 at best.


def assert_same(actual, expected, tolerance=1e-8):
    for ours, theirs in zip(actual.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs, rtol=0, atol=tolerance)


def tensors_in(value):
    if isinstance(value, dict):
        return [tensor for item in value.values() for tensor in tensors_in(item)]
    return [value] if isinstance(value, torch.Tensor) else []


def snapshot(model, optimizer):
    """Copy the weights and every tensor of the optimizer's state."""
    return copy.deepcopy([*model.state_dict().values(), *tensors_in(optimizer.state_dict())])


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


class _NoReads(TorchFunctionMode):
    READS = frozenset({"tolist", "numpy", "cpu", "item", "__bool__", "__float__", "__int__"})

    def __torch_function__(self, func, types, args=(), kwargs=None):
        assert getattr(func, "__name__", "") not in self.READS, func
        return func(*args, **(kwargs or {}))


class NoWaiting(TorchDispatchMode):
    """Fails at whatever would make the host wait for a GPU."""

    def __enter__(self):
        self.reads = _NoReads().__enter__()
        return super().__enter__()

    def __exit__(self, *error):
        super().__exit__(*error)
        self.reads.__exit__(*error)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(func.tags)
        if func is torch.ops.aten.index.Tensor:
            waits = any(index is not None and index.dtype == torch.bool for index in args[1])
        assert not waits, func
        assert "linalg" not in func.name() or "norm" in func.name(), func
        return func(*args, **(kwargs or {}))
