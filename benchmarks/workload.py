"""The model and the step that the benchmarks time."""

import sys
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kfac_gru import KFAC, Recipe

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_DEFAULT = Recipe()
#: The default recipe's intervals once their ramps have ended.
STEADY: dict[str, Any] = {
    name: int(getattr(_DEFAULT, name)(sys.maxsize))
    for name in ("factor_interval", "inverse_interval")
}


@dataclass(frozen=True)
class Shape:
    length: int
    batch: int
    hidden: int
    vocabulary: int = 65
    layers: int = 1


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.hidden)
        self.gru = nn.GRU(shape.hidden, shape.hidden, shape.layers)
        self.head = nn.Linear(shape.hidden, shape.vocabulary)

    def forward(self, words: Tensor) -> Tensor:
        logits = self.head(self.gru(self.embed(words[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), words[1:].flatten())


class Run:
    """A model on random text, with fused Adam or with K-FAC in its steady state."""

    def __init__(self, shape: Shape, kfac: bool, device: torch.device = DEVICE, **settings: Any):
        torch.manual_seed(0)
        self.shape, self.device, self.model = shape, device, Model(shape).to(device)
        self.optimizer: Any = (
            KFAC(self.model, **STEADY, **settings)
            if kfac
            else torch.optim.Adam(self.model.parameters(), fused=True)
        )

    def seconds(self, steps: int) -> float:
        """Train, and return the time it took with the device synchronized."""
        size = (steps, self.shape.length + 1, self.shape.batch)
        batches = torch.randint(self.shape.vocabulary, size, device=self.device)
        start = self._now()
        for words in batches:
            self.model(words).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
        return self._now() - start

    def _now(self) -> float:
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)
        return time.perf_counter()


def _peak_here(shape: Shape, kfac: bool) -> int:
    def peak() -> int:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated()
        # Linux only. getrusage would report the parent's peak, which a new process inherits.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    Run(Shape(2, 2, 2), True).seconds(1)  # Libraries load before the baseline is taken.
    before = peak()
    run = Run(shape, kfac)
    run.seconds(1)
    if kfac:  # The peak comes in a statistics step, when all state exists already.
        run.optimizer._engine.next_factors = run.optimizer._engine.next_roots = 0
        run.optimizer._engine.arm()
    run.seconds(1)
    return peak() - before


def peak_bytes(shape: Shape, kfac: bool) -> int:
    """Measure the peak memory of training in a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_peak_here, shape, kfac).result()


def step_seconds(shape: Shape, cycles: int, **settings: Any) -> tuple[float, float]:
    """Return Adam's and K-FAC's mean step time, in turns, over whole cycles between roots."""
    runs, totals = (Run(shape, False), Run(shape, True, **settings)), [0.0, 0.0]
    turn = STEADY["factor_interval"]
    turns = cycles * STEADY["inverse_interval"] // turn
    for run in runs:
        run.seconds(2)
    for _ in range(turns):
        for index, run in enumerate(runs):
            totals[index] += run.seconds(turn)
    return totals[0] / (turns * turn), totals[1] / (turns * turn)
