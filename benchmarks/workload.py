"""The model and the step that the benchmarks time."""

from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from kfac_gru import KFAC, Recipe, fuse
from kfac_gru.compare import in_turns

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
#: The default recipe's steps between statistics, once its ramp has ended.
TURN = int(Recipe.factor_interval(10**9))


@dataclass(frozen=True)
class Shape:
    length: int
    batch: int
    hidden: int
    vocabulary: int = 65
    layers: int = 1
    is_lstm: bool = False


class Model(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.embed = nn.Embedding(shape.vocabulary, shape.hidden)
        self.gru = (nn.LSTM if shape.is_lstm else nn.GRU)(shape.hidden, shape.hidden, shape.layers)
        self.head = nn.Linear(shape.hidden, shape.vocabulary)

    def forward(self, words: Tensor) -> Tensor:
        logits = self.head(self.gru(self.embed(words[:-1]))[0])
        return nn.functional.cross_entropy(logits.flatten(0, 1), words[1:].flatten())


class Run:
    """A model under "kfac", under fused Adam on the "kernels", or under that on "stock" layers."""

    def __init__(
        self, model: nn.Module, loss: Callable[[Any], Tensor], kind: str, **settings: Any
    ) -> None:
        self.model, self.loss = fuse(model) if kind == "kernels" else model, loss
        self.device = next(model.parameters()).device
        self.optimizer: Any = (
            KFAC(model, **settings)
            if kind == "kfac"
            else torch.optim.Adam(model.parameters(), fused=True)
        )

    @classmethod
    def on_text(cls, shape: Shape, kind: str, device: Any = DEVICE, **settings: Any) -> "Run":
        torch.manual_seed(0)
        size = (shape.length + 1, shape.batch)

        def loss(model: Model) -> Tensor:
            return model(torch.randint(shape.vocabulary, size, device=device))

        return cls(Model(shape).to(device), loss, kind, **settings)

    def train(self, steps: int) -> None:
        for _ in range(steps):
            self.loss(self.model).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    def skip_start(self) -> int:
        """Move K-FAC's clock past its ramps, and return the steps from then to its next roots."""
        group = self.optimizer.param_groups[0]
        if "kfac" in group:
            group["kfac"] = group["kfac"] | {"step": 1000}
            self.optimizer.load_state_dict(self.optimizer.state_dict())
        self.train(2)
        return self.optimizer.param_groups[0].get("kfac", {}).get("next_roots", 1000) - 1000


def step_seconds(
    runs: Sequence[Any], steps: int, turn: int = TURN, between: Callable[[], object] = tuple
) -> list[float]:
    """Return the mean time of a step of each run's ``train``, from short turns."""

    def wait() -> None:
        if DEVICE.type == "cuda":
            torch.cuda.synchronize()
        between()

    contenders = [lambda count, run=run: [partial(run.train, count)] for run in runs]
    turns = (min(turn, steps - done) for done in range(0, steps, turn))
    return [sum(own) / steps for own in in_turns(contenders, turns, wait)]


def steady_seconds(runs: Sequence[Run], cycles: int) -> list[float]:
    """Return the mean step times over whole cycles between K-FAC's roots."""
    return step_seconds(runs, cycles * max(run.skip_start() for run in runs))


def _peak_here(shape: Shape, kind: str) -> int:
    def peak() -> int:
        if DEVICE.type == "cuda":
            return torch.cuda.max_memory_allocated()
        # Linux only. getrusage would report the parent's peak, which a new process inherits.
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])

    for loaded in ("kfac", "stock"):  # Libraries load before the baseline is taken.
        Run.on_text(Shape(2, 2, 2), loaded).train(1)
    before = peak()
    Run.on_text(shape, kind).train(3)  # K-FAC's first steps all take statistics and roots.
    return peak() - before


def peak_bytes(shape: Shape, kind: str) -> int:
    """Measure the peak memory of training in a process of its own."""
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(_peak_here, shape, kind).result()
