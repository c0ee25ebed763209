"""Runs as most programs make them: little or drifting data, no scheduler, a look after each epoch.

python -m benchmarks.field --data DIR [TASK ...]

It prints K-FAC's best and last validation loss over those of Adam, which takes the best of three
rates for each figure. "Averaged" validates both at the running mean of their weights.
"""

from argparse import ArgumentParser
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import mean
from typing import Any

import torch
from torch import Generator, Tensor, nn
from torch.nn import functional as F

from kfac_gru import KFAC, fuse
from kfac_gru.compare import Averaging, Task, load_task

from .long import corpus
from .long.models import EveryStep

RATES = (0.001, 0.003, 0.01)


def shuffled(name: str, model: Any, loss: Any, rows: Any, batch: int, epochs: int) -> Task:
    """A task on a training and a validation tensor. Its `steps` count epochs."""
    train, held_out = rows

    def epoch(generator: Generator) -> Any:
        return (train[i] for i in torch.randperm(len(train), generator=generator).split(batch))

    return Task(name, model=model, batches=epoch, validation=[held_out], loss=loss, steps=epochs)


def forecast(name: str, series: Tensor, ahead: int = 0, cell: type = nn.GRU) -> Task:
    """Train on 4,000 readings, and validate on the next 1,000.

    Each of 48 states predicts the next reading, or the last one those `ahead`.
    """
    known, channels = series[:4000], series.shape[1]
    parts = ((part - known.mean(0)) / known.std(0) for part in (known, series[4000:5000]))
    rows = [p.unfold(0, 48 + max(1, ahead), gap).mT for p, gap in zip(parts, (1, 4), strict=True)]

    def loss(model: nn.Module, window: Tensor) -> Tensor:
        outputs = model(window[:, :48])
        if ahead:
            return F.mse_loss(outputs[:, -1], window[:, 48:].flatten(1))
        return F.mse_loss(outputs, window[:, 1:])

    model = partial(EveryStep, channels, 25, channels * max(1, ahead), cell)
    return shuffled(name, model, loss, rows, 32, 6)


def drift(_: Path) -> Task:
    """A daily cycle and noise, on levels that wander."""
    cycle = (torch.arange(5000.0)[:, None] * torch.pi / 12 + torch.randn(7)).sin()
    return forecast(
        "drift", cycle + 0.03 * torch.randn(5000, 7).cumsum(0) + 0.3 * torch.randn(5000, 7)
    )


def sales(_: Path) -> Task:
    """Counts of four goods, with a weekly pattern and a trend."""
    days = torch.arange(5000)
    level = 0.4 * torch.randn(7, 4)[days % 7] + days[:, None] * torch.randn(4) / 5000
    return forecast("sales", torch.poisson(20 * level.exp()), ahead=7)


def pupils(_: Path) -> Task:
    """Knowledge tracing: each time step has one noisy right or wrong, for one of 100 skills."""
    skills = torch.randint(100, (4000, 5)).repeat_interleave(8, 1)
    talent = torch.randn(4000, 1) + torch.randn(4000, 100) - torch.randn(100)
    codes = skills + 100 * talent.gather(1, skills).sigmoid().bernoulli().long()

    def loss(model: nn.Module, rows: Tensor) -> Tensor:
        later = rows[:, 1:, None]
        logits = model(rows[:, :-1]).gather(2, later % 100)
        return F.binary_cross_entropy_with_logits(logits, (later >= 100).float())

    def model() -> nn.Module:
        return nn.Sequential(nn.Embedding(200, 48), EveryStep(48, 48, 100, nn.LSTM))

    return shuffled("pupils", model, loss, codes.tensor_split([3000]), 128, 8)


class Selective(nn.Module):
    """A residual state-space layer that chooses from its input how fast to forget."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.inward = nn.Sequential(nn.RMSNorm(width), nn.Linear(width, 3 * width))
        self.conv, self.outward = nn.Conv1d(width, width, 4, groups=width), nn.Linear(width, width)
        self.log_rates = nn.Parameter(torch.linspace(-3, 0.5, width))

    def forward(self, x: Tensor) -> Tensor:
        values, gates, paces = self.inward(x).chunk(3, 2)
        values = F.silu(self.conv(F.pad(values.mT, (3, 0))).mT)
        kept, states = (-F.softplus(paces) * self.log_rates.exp()).exp(), [0 * x[:, 0]]
        for value, share in zip(values.unbind(1), kept.unbind(1), strict=True):
            states.append(value.lerp(states[-1], share))
        return x + self.outward((torch.stack(states[1:], 1) + values) * F.silu(gates))


def text(name: str, core: Callable[[], list[nn.Module]], data: Path) -> Task:
    """Predict the bytes of Tiny Shakespeare, with a look after every 60 batches."""
    rows = torch.tensor([*corpus.read(data, corpus.SHAKESPEARE)]).unfold(0, 33, 32)
    return Task(
        name,
        model=lambda: nn.Sequential(nn.Embedding(128, 48), *core()),
        batches=lambda generator: rows[torch.randint(31000, (60, 24), generator=generator)],
        validation=[rows[31000::8]],
        loss=lambda model, own: F.cross_entropy(model(own[:, :-1]).mT, own[:, 1:]),
        steps=8,
    )


def one_label(_: Path) -> Task:
    """Which of four channels has the largest sum over the last 12 of 64 steps? 200 new batches."""
    return Task(
        "one_label",
        model=partial(EveryStep, 8, 32, 4),
        batches=lambda generator: torch.randn(50, 32, 64, 8, generator=generator),
        validation=[torch.randn(1000, 64, 8)],
        loss=lambda model, x: F.cross_entropy(model(x)[:, -1], x[:, -12:, :4].sum(1).argmax(1)),
        steps=4,
    )


TASKS: dict[str, Callable[[Path], Task]] = {
    "next_hour": lambda data: forecast("next_hour", corpus.readings(data)),
    "next_day": lambda data: forecast("next_day", corpus.readings(data), ahead=24),
    "drift": drift,
    "pupils": pupils,
    "state_space": partial(
        text,
        "state_space",
        lambda: [Selective(48), Selective(48), nn.RMSNorm(48), nn.Linear(48, 128)],
    ),
    "characters": partial(text, "characters", lambda: [EveryStep(48, 48, 128)]),
    "one_label": one_label,
    # No default may be chosen on these three.
    "second_year": lambda data: forecast("second_year", corpus.readings(data)[9000:], cell=nn.LSTM),
    "sales": sales,
    "vowels": lambda data: replace(load_task("vowels", data), steps=20),
}


def looks(build: Callable[[], Task], rate: float | None, seed: int) -> list[float]:
    """Return the best and the last loss, plain and then averaged, of K-FAC or of Adam at a rate."""
    torch.manual_seed(seed)
    task, generator, seen = build(), Generator().manual_seed(seed), []
    model = fuse(task.model())
    optimizer = KFAC(model) if rate is None else torch.optim.Adam(model.parameters(), rate)
    averaging = optimizer if rate is None else Averaging(optimizer)

    @torch.no_grad()
    def validate() -> float:
        return mean(task.loss(model.eval(), own).nan_to_num(99).item() for own in task.validation)

    for _ in range(task.steps):
        for batch in task.batches(generator):
            optimizer.zero_grad()
            task.loss(model.train(), batch).backward()
            optimizer.step()
        plain = validate()
        averaging.eval()
        seen.append((plain, validate()))
        averaging.train()
    return [figure for own in zip(*seen, strict=True) for figure in (min(own), own[-1])]


if __name__ == "__main__":
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("tasks", nargs="*", default=[*TASKS], metavar="TASK")
    parser.add_argument("--data", type=Path, required=True, metavar="DIR")
    parser.add_argument("--seeds", type=int, default=2)
    args = parser.parse_args()
    if unknown := set(args.tasks) - TASKS.keys():
        parser.error(f"no task {sorted(unknown)}; choose from {[*TASKS]}")
    torch.set_num_threads(1)
    print("| Task | Best | Last | Best, averaged | Last, averaged |")
    for name in args.tasks:
        build, seeds = partial(TASKS[name], args.data), range(args.seeds)
        runs = torch.tensor(
            [[looks(build, rate, seed) for seed in seeds] for rate in (None, *RATES)]
        )
        ratios = runs[0].mean(0) / runs[1:].mean(1).amin(0)
        print(f"| `{name}` | {' | '.join(f'{ratio:.2f}' for ratio in ratios)} |", flush=True)
