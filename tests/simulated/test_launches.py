"""What a step would ask of a GPU, counted on the CPU with CuPy and cuDNN stubbed."""

import sys
from collections import Counter
from contextlib import contextmanager

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_gru import KFAC
from kfac_gru._capture import cudnn, fused
from kfac_gru._curvature import host
from kfac_gru._step import gradients
from kfac_gru.kernels.cuda import launch

LENGTH, BATCH, WORDS = 100, 64, 65
FREE = ("empty", "new_empty", "empty_like", "_unsafe_view", "lift_fresh", "set_")


class Text(nn.Module):
    def __init__(self, kind, width):
        super().__init__()
        self.embed, self.head = nn.Embedding(WORDS, width), nn.Linear(width, WORDS)
        self.layers = kind(width, width, 2)

    def forward(self, words):
        logits = self.head(self.layers(self.embed(words[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), words[1:].flatten())


class Launches(TorchDispatchMode):
    """Counts the operations that compute or copy, by name."""

    def __init__(self):
        super().__init__()
        self.counts, self.is_paused = Counter(), False

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        if not (self.is_paused or func.is_view or name in FREE or func.namespace != "aten"):
            self.counts[name] += 1
        return func(*args, **(kwargs or {}))

    @contextmanager
    def paused(self):
        before, self.is_paused = self.is_paused, True
        yield
        self.is_paused = before


class CudnnRnn(torch.autograd.Function):
    """Gives values of the right shapes, at no cost in launches."""

    @staticmethod
    def forward(ctx, launches, states, x, *others):
        ctx.launches, ctx.shapes = launches, [tensor.shape for tensor in (x, *others)]
        with launches.paused():
            ctx._saved_result3 = torch.ones(6 * x.numel()).view(torch.uint8)
            return x.tanh(), *(state.tanh() for state in others[:states])

    @staticmethod
    def backward(ctx, *_):
        with ctx.launches.paused():
            return None, None, *(torch.rand(shape) for shape in ctx.shapes)


class Cudnn(TorchFunctionMode):
    def __init__(self, launches):
        super().__init__()
        self.launches = launches

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func not in (torch.gru, torch.lstm):
            return func(*args, **(kwargs or {}))
        states = [args[1]] if func is torch.gru else args[1]
        return CudnnRnn.apply(self.launches, len(states), args[0], *states, *args[2])


def count_launches(kind, width, monkeypatch):
    """Return those of an ordinary step and of a statistics step, without the model's own."""
    launches = Launches()

    @contextmanager
    def kernel(name, like):
        yield lambda *_: launches.counts.update([name])

    def send(values, like, send=host.send):
        launches.counts["upload"] += 1
        return send(values, like)

    for module in [m for m in sys.modules.values() if vars(m).get("send") is host.send]:
        monkeypatch.setattr(module, "send", send)
    monkeypatch.setattr(launch, "kernel", kernel)
    for name in ("serves", "proven"):
        monkeypatch.setattr(launch, name, lambda *_: True)
    monkeypatch.setattr(cudnn, "_matches", lambda *_: True)
    monkeypatch.setattr(fused, "fits", lambda *_: False)
    monkeypatch.setattr(gradients, "_is_free_to_read", lambda _: False)
    model, words = Text(kind, width), torch.randint(WORDS, (LENGTH + 1, BATCH))

    def counted(*steps):
        launches.counts.clear()
        with Cudnn(launches), launches:
            model(words).backward()
            for step in steps:
                step()
        model.zero_grad()
        return Counter(launches.counts)

    own = counted()
    optimizer = KFAC(model, factor_interval=2, inverse_interval=99)
    *_, ordinary, statistics = (counted(optimizer.step) - own for _ in range(3))
    return ordinary, statistics


@pytest.mark.parametrize(("kind", "most"), [(nn.GRU, 80), (nn.LSTM, 500)])
def test_a_statistics_step_takes_few_launches(kind, most, monkeypatch):
    ordinary, statistics = count_launches(kind, 32, monkeypatch)
    assert 0 < ordinary.total() <= 25, ordinary
    assert ordinary.total() < statistics.total() <= most, statistics
