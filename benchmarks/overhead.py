"""A whole step of a GRU and a head over fused Adam's on the same kernels, early and late in a run.

The model predicts its next input. Each figure is the median of several fresh runs.
"""

import argparse
from statistics import median

import torch
from tabulate import tabulate
from torch import nn
from workload import Run, step_seconds

#: Length, batch, input and hidden size.
SHAPES = [(40, 32, 6, 28), (24, 16, 20, 72), (40, 40, 40, 120), (16, 16, 100, 400)]
#: The steps of each span. The last holds two rounds of roots, at their longest interval.
SPANS = {"Steps 1 to 100": 100, "101 to 300": 200, "After 300": 282}


def start(shape: tuple[int, ...], kind: str) -> Run:
    length, batch, inputs, hidden = shape
    torch.manual_seed(0)
    series = torch.randn(64, length + 1, batch, inputs).cumsum(1) / length**0.5

    def loss(model: nn.ModuleList) -> torch.Tensor:
        window = series[torch.randint(len(series), ()).item()]
        return nn.functional.mse_loss(model[1](model[0](window[:-1])[0]), window[1:])

    return Run(nn.ModuleList([nn.GRU(inputs, hidden), nn.Linear(hidden, inputs)]), loss, kind)


def ratios(shape: tuple[int, ...]) -> list[float]:
    runs = [start(shape, kind) for kind in ("kfac", "kernels")]
    times = (step_seconds(runs, steps, turn=20) for steps in SPANS.values())
    return [ours / adams for ours, adams in times]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=3)
    args = parser.parse_args()
    torch.set_num_threads(1)
    ratios((2, 2, 2, 2))  # Load libraries.
    rows = []
    for shape in SHAPES:
        columns = zip(*(ratios(shape) for _ in range(args.runs)), strict=True)
        rows.append([", ".join(map(str, shape)), *map(median, columns)])
    print(tabulate(rows, ("Length, batch, input, hidden", *SPANS), "github", floatfmt=".2f"))
