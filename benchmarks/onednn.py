"""Forward and backward on the native kernels, beside oneDNN's own layer and the core's peak.

    micromamba create -y -p /tmp/onednn -c conda-forge onednn
    python benchmarks/onednn.py /tmp/onednn

The peer, `onednn.cpp`, is compiled for this processor and calls oneDNN 3 directly. It gets the
weights' layouts that it asks for, and its memory and primitives are made beforehand. It pays for
reordering the weights and their gradients, since an optimizer changes them at every step, and
nothing for Python or autograd. It is a process of its own, because oneDNN may need a newer C++
library than the one that torch has loaded.

All run on one thread, in short turns. A figure is the median over rounds of the ratio within a
round, but the peak is that of the best round. A dash means that oneDNN does not have that type on
this processor.
"""

import argparse
import copy
import math
import os
import subprocess
import tempfile
from pathlib import Path
from statistics import geometric_mean, median
from typing import Any

import torch
from tabulate import tabulate
from torch import nn
from workload import step_seconds

from kfac_gru import fuse

#: Length, batch, input and hidden size.
SHAPES = [
    (48, 32, 7, 25),
    (200, 8, 16, 64),
    (48, 48, 32, 128),
    (100, 64, 256, 256),
    (32, 32, 512, 512),
    (20, 16, 1024, 1024),
]
HEADER = ("ms", "oneDNN", "oneDNN, bfloat16", "Ours, autocast", "Ours, bfloat16", "Part of peak")
TURN = 5e8  # Operations. A turn is short, but a small layer's must outlast its cold caches.


def build(prefix: Path, folder: str) -> Path:
    program, source = Path(folder, "onednn"), Path(__file__).with_suffix(".cpp")
    flags = ["-std=c++17", "-O2", "-march=native", "-ffp-contract=fast", f"-I{prefix}/include"]
    libraries = [f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-ldnnl"]
    subprocess.run(["c++", *flags, source, *libraries, "-o", program], check=True)
    return program


class Peer:
    """A running `onednn.cpp`. `work` counts the operations of one call."""

    def __init__(self, program: Path, *arguments: Any) -> None:
        pipes: dict[str, Any] = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        alone = os.environ | {"OMP_NUM_THREADS": "1"}
        self.process = subprocess.Popen([program, *map(str, arguments)], env=alone, **pipes)
        self.work = float(self.process.stdout.readline())

    def train(self, calls: int) -> None:
        print(calls, file=self.process.stdin, flush=True)
        if self.work:
            self.process.stdout.readline()


class Ours:
    def __init__(self, layer: nn.Module, shape: Any, dtype: torch.dtype, autocast: bool) -> None:
        self.layer, self.autocast = fuse(copy.deepcopy(layer).to(dtype)), autocast
        x = torch.randn(shape[:3], dtype=dtype, requires_grad=True)
        self.leaves = [x, *self.layer.parameters()]
        with torch.autocast("cpu", enabled=autocast):
            self.dy = torch.randn_like(self.layer(x)[0])

    def train(self, calls: int) -> None:
        with torch.autocast("cpu", enabled=self.autocast):
            for _ in range(calls):
                torch.autograd.grad(self.layer(self.leaves[0])[0], self.leaves, self.dy)


def measure(program: Path, cell: str, shape: tuple[int, ...], rounds: int) -> list[float]:
    """Return our milliseconds, each other's time over ours, and our part of the peak."""
    layer = getattr(nn, cell)(*shape[2:])
    modes = (torch.float32, False), (torch.float32, True), (torch.bfloat16, False)
    ours, *narrow = (Ours(layer, shape, *mode) for mode in modes)
    peers = [Peer(program, cell, dtype, *shape) for dtype in ("float32", "bfloat16")]
    peak, work = Peer(program, "peak"), peers[0].work
    calls, table, fastest = math.ceil(TURN / work), [], 0.0
    for _ in range(rounds + 1):
        own, *others, burst = step_seconds([ours, *peers, *narrow, peak], calls, calls)
        others[1] *= 1 if peers[1].work else math.nan  # This CPU has no bfloat16.
        table.append([own * 1e3, *(other / own for other in others), work / own])
        fastest = max(fastest, peak.work / burst)
    for peer in (*peers, peak):
        peer.process.communicate()
    *figures, speed = map(median, zip(*table[1:], strict=True))
    return [*figures, speed / fastest]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("prefix", type=Path, help="the folder with oneDNN's include and lib")
    parser.add_argument("--cell", choices=("GRU", "LSTM"), default="GRU")
    parser.add_argument("--rounds", type=int, default=15)
    args = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        program = build(args.prefix.resolve(), folder)
        rows = [measure(program, args.cell, shape, args.rounds) for shape in SHAPES]
    names = [", ".join(map(str, shape)) for shape in SHAPES] + ["Geometric mean"]
    rows.append([geometric_mean(column) for column in zip(*rows, strict=True)])
    lines = [
        [n, *(None if math.isnan(v) else v for v in row)]
        for n, row in zip(names, rows, strict=True)
    ]
    print(tabulate(lines, (args.cell, *HEADER), "github", floatfmt=".2f", missingval="–"))
