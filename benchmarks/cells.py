"""Cells in a loop and cells with layer normalization, each beside what torch offers."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from workload import DEVICE, Run, step_seconds

from kfac_gru.nn import GRU, GRUConfig


def looped(kind: str, cell: type, hidden: int, batch: int, steps: int, **settings: Any) -> Run:
    def loss(model: nn.Module) -> Tensor:
        state: Any = None
        for row in x:
            state = model(row, state) if "Cell" in cell.__name__ else model(row[None], state)[1]
        return (state[0] if isinstance(state, tuple) else state).square().mean()

    x = torch.randn(steps, batch, hidden, device=DEVICE)
    return Run(cell(hidden, hidden, device=DEVICE), loss, kind, **settings)


def in_python(layer: Any, x: Tensor) -> Tensor:
    """Compute what the layer does, with one product for all the inputs."""
    width, h, states = layer.norm_hh_l0.shape, x.new_zeros(x.shape[1], layer.hidden_size), []
    for term in F.layer_norm(x @ layer.weight_ih_l0.T, width, layer.norm_ih_l0, layer.bias_ih_l0):
        own = F.layer_norm(h @ layer.weight_hh_l0.T, width, layer.norm_hh_l0, layer.bias_hh_l0)
        (x_r, x_i, x_n), (h_r, h_i, h_n) = term.chunk(3, 1), own.chunk(3, 1)
        new = (x_n + (x_r + h_r).sigmoid() * h_n).tanh()
        states.append(h := torch.lerp(new, h, (x_i + h_i).sigmoid()))
    return torch.stack(states)


def normalized(kind: str, length: int, batch: int, hidden: int) -> Run:
    def loss(layer: nn.Module) -> Tensor:
        return (layer(x)[0] if kind == "kernels" else in_python(layer, x)).square().mean()

    x = torch.randn(length, batch, hidden, device=DEVICE)
    return Run(GRU(GRUConfig(hidden, hidden, layer_norm=True), device=DEVICE), loss, kind)


def ratio(first: Run, second: Run, steps: int) -> float:
    step_seconds([first, second], 1)
    one, other = step_seconds([first, second], steps, turn=1)
    return one / other


if __name__ == "__main__":
    for case in [(nn.GRU, 512, 8), (nn.LSTMCell, 512, 8), (nn.LSTMCell, 256, 4), (nn.GRU, 512, 32)]:
        gain = ratio(looped("stock", *case, 30), looped("kernels", *case, 30), 6)
        print(f"{case[0].__name__}({case[1]}) in a loop, batch {case[2]}: {gain:.2f} times stock")
    for shape in [(100, 8, 64), (50, 32, 64), (50, 32, 128), (50, 32, 256)]:
        gain = ratio(normalized("stock", *shape), normalized("kernels", *shape), 8)
        print(f"A layer-norm GRU at {shape}: {gain:.2f} times the same cell in Python")
    case, always = (nn.LSTMCell, 256, 4, 300), {"factor_interval": 1, "inverse_interval": 99}
    cost = ratio(looped("kfac", *case, **always), looped("stock", *case), 3)
    print(f"A statistics step on LSTMCell(256), called 300 times: {cost:.2f} of Adam's time")
