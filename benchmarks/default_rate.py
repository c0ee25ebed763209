"""Validation loss on the text task around the default rate, for a range of hidden sizes."""

import argparse
from pathlib import Path

from kfac_gru import KFAC, Recipe
from kfac_gru.compare import _tasks
from kfac_gru.compare._ranks import Ranks, choose_device
from kfac_gru.compare._search import best_rate, tune
from kfac_gru.compare._train import train


def scan(task: _tasks.Task) -> dict[float, float]:
    """Return the best loss at multiples of the default rate, out to either side of the best."""
    ranks, rate = Ranks(choose_device(None, None)), Recipe().lr
    return tune(lambda x: train(task, lambda m: KFAC(m, x * rate), ranks=ranks, evaluations=1), 1.0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("hidden", type=int, nargs="*", default=[32, 128, 512, 1024])
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--data", type=Path)
    args = parser.parse_args()
    for hidden in args.hidden:
        grid = scan(_tasks.load("text", args.data, hidden=hidden, steps=args.steps))
        losses = ", ".join(f"×{factor:g}: {loss:.3f}" for factor, loss in sorted(grid.items()))
        print(f"hidden {hidden}: best at ×{best_rate(grid):g} ({losses})", flush=True)
