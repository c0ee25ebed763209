"""Forward and backward on the native kernels, against torch's own layers."""

import argparse
import copy
import time
from collections.abc import Callable
from statistics import geometric_mean, median
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence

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


def medians(actions: list[Callable[[], Any]], rounds: int) -> list[float]:
    """Time the actions in turns, after one round that is left out."""
    times: list[list[float]] = [[] for _ in actions]
    for _ in range(rounds + 1):
        for action, own in zip(actions, times, strict=True):
            start = time.perf_counter()
            action()
            own.append(time.perf_counter() - start)
    return [median(own[1:]) for own in times]


def measure(kind: type, shape: tuple[Any, ...], rounds: int) -> tuple[float, ...]:
    """Return the milliseconds, the gains over stock and over oneDNN's LSTM, and the GFLOP/s."""
    length, batch, inputs, hidden, packed = shape
    options = {"num_layers": 2, "bidirectional": True} if packed else {}
    x = torch.randn(length, batch, inputs, requires_grad=True)
    lengths = torch.linspace(length, length // 2 if packed else length, batch).long()
    rows = int(lengths.sum())
    dy = torch.randn(rows, 2 * hidden) if packed else torch.randn(length, batch, hidden)

    def action(layer: nn.Module) -> Callable[[], Any]:
        def run() -> Any:
            y = layer(pack_padded_sequence(x, lengths))[0].data if packed else layer(x)[0]
            return torch.autograd.grad(y, [x, *layer.parameters()], dy)

        return run

    stock, lstm = kind(inputs, hidden, **options), nn.LSTM(inputs, hidden, **options)
    ours, theirs, mark = medians([*map(action, (fuse(copy.deepcopy(stock)), stock, lstm))], rounds)
    share = len(stock.weight_hh_l0) / len(lstm.weight_hh_l0)
    work = 6 * rows * sum(p.numel() for p in stock.parameters() if p.dim() == 2)
    return ours * 1e3, theirs / ours, share * mark / ours, work / ours / 1e9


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
        header = (f"{threads} threads", "ms", "Times stock", "Times LSTM's pace", "GFLOP/s")
        print(tabulate(lines, header, "github", floatfmt=".2f"))
        square = torch.randn(1024, 1024)
        (product,) = medians([lambda m=square: m @ m], args.rounds)
        print(f"torch's product of two large matrices: {2**31 / product / 1e9:.0f} GFLOP/s\n")
