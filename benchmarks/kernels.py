"""Forward and backward on the native kernels, against torch's own layers."""

import argparse
import copy
from statistics import geometric_mean, median
from types import SimpleNamespace
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence
from workload import step_seconds

from kfac_gru import fuse

#: Length, batch, input and hidden size, and whether it is a packed, bidirectional stack of two.
SHAPES = [
    (20, 32, 32, 32, False),
    (200, 8, 16, 64, False),
    (100, 64, 2, 64, False),
    (48, 48, 32, 128, False),
    (100, 64, 256, 256, False),
    (32, 32, 512, 512, False),
    (50, 32, 64, 128, True),
]


def measure(kind: type, shape: tuple[Any, ...], rounds: int) -> tuple[float, ...]:
    """Return the milliseconds, the gain over the stock layer, and the GFLOP/s."""
    length, batch, inputs, hidden, packed = shape
    options = {"num_layers": 2, "bidirectional": True} if packed else {}
    x = torch.randn(length, batch, inputs, requires_grad=True)
    lengths = torch.linspace(length, length // 2 if packed else length, batch).long()
    rows = int(lengths.sum())
    dy = torch.randn(rows, 2 * hidden) if packed else torch.randn(length, batch, hidden)

    def timed(layer: nn.Module) -> Any:
        def train(calls: int) -> None:
            for _ in range(calls):
                y = layer(pack_padded_sequence(x, lengths))[0].data if packed else layer(x)[0]
                torch.autograd.grad(y, [x, *layer.parameters()], dy)

        return SimpleNamespace(train=train)

    stock = kind(inputs, hidden, **options)
    both = [timed(fuse(copy.deepcopy(stock))), timed(stock)]
    _, *times = (step_seconds(both, 1) for _ in range(rounds + 1))  # The first round warms up.
    ours, theirs = map(median, zip(*times, strict=True))
    work = 6 * rows * sum(p.numel() for p in stock.parameters() if p.dim() == 2)
    return ours * 1e3, theirs / ours, work / ours / 1e9


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cell", choices=("GRU", "LSTM", "RNN"), default="GRU")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    for threads in args.threads:
        torch.set_num_threads(threads)
        table = [measure(getattr(nn, args.cell), shape, args.rounds) for shape in SHAPES]
        names = [", ".join(map(str, shape[:4])) + ", packed stack" * shape[4] for shape in SHAPES]
        lines: list[Any] = [(name, *row) for name, row in zip(names, table, strict=True)]
        lines.append(("Geometric mean", *map(geometric_mean, zip(*table, strict=True))))
        header = (f"{threads} threads", "ms", "Times stock", "GFLOP/s")
        print(tabulate(lines, header, "github", floatfmt=".2f"))
