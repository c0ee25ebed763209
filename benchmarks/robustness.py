"""Runs that go wrong for other reasons than speed, each beside AdamW. One seed."""

import argparse
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from kfac_gru import KFAC, fuse
from kfac_gru.compare import Task, compare, load_task


class Classifier(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(8, 32), nn.Linear(32, 4)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(x)[1][0])


def fitted(_: Any) -> None:
    """20,000 steps with no schedule on 256 sequences, a tenth of whose labels are noise."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(6, 2304, 8, generator=generator)
    y = x[..., :4].sum(0).argmax(1)
    y[::10] = torch.randint(4, y[::10].shape, generator=generator)
    builders: dict[str, Callable[[nn.Module], Any]] = {"K-FAC": KFAC}
    for rate, decay in ((1e-3, 0.01), (1e-2, 0.01), (1e-2, 0.1)):
        builders[f"AdamW {rate}/{decay}"] = lambda m, rate=rate, decay=decay: torch.optim.AdamW(
            m.parameters(), rate, (0.9, 0.99), weight_decay=decay, fused=True
        )
    for name, build in builders.items():
        torch.manual_seed(0)
        model, marks = fuse(Classifier()), []
        optimizer = build(model)
        for step in range(1, 20_001):
            rows = torch.randint(256, (32,))
            F.cross_entropy(model(x[:, rows]), y[rows]).backward()
            optimizer.step()
            optimizer.zero_grad()
            if step % 10_000 == 0:
                with torch.no_grad():
                    loss = F.cross_entropy(model(x[:, 256:]), y[256:])
                    largest = max(p.abs().max() for p in model.parameters())
                marks.append(f"held-out loss {loss:.2f}, largest weight {largest:.1f}")
        print(f"{name}: {'; then '.join(marks)}", flush=True)


def wild(data: str | None) -> None:
    """etth1, and the same with one input in 10,000 of the training batches set to -9999."""
    clean = load_task("etth1", data)

    def batches(generator: torch.Generator) -> Iterator[Any]:
        for x, *rest in clean.batches(generator):
            yield x.masked_fill(torch.rand(x.shape, generator=generator) < 1e-4, -9999), *rest

    for task in (clean, replace(clean, name="wild", batches=batches)):
        (tuned,) = compare(task, [], tune_only=True).rows
        settings = {
            "lr": tuned["rate"],
            "weight_decay": tuned["weight_decay"],
            "betas": (0.9, 0.99),
        }
        adamw = final_loss(task, lambda m, s=settings: torch.optim.AdamW(m.parameters(), **s), True)
        print(f"{task.name}: K-FAC {final_loss(task, KFAC, True):.4g}, tuned AdamW {adamw:.4g}")


def rates(data: str | None) -> None:
    """The rates that frameworks choose for Adam, given to both."""
    fixed: dict[str, Callable[[nn.Module], Any]] = {}
    for rate in (1e-3, 3e-4):
        fixed[f"kfac at {rate}"] = lambda m, rate=rate: KFAC(m.parameters(), rate)
        fixed[f"adam at {rate}"] = lambda m, rate=rate: torch.optim.Adam(m.parameters(), rate)
    for name in ("text", "chorales", "etth1", "vowels"):
        task = load_task(name, data)
        print(name, {label: f"{final_loss(task, build):.4g}" for label, build in fixed.items()})


def final_loss(task: Task, build: Callable[[nn.Module], Any], decay: bool = False) -> float:
    """Train in a plain loop, with gradients clipped at 1."""
    torch.manual_seed(0)
    model, generator = fuse(task.model()), torch.Generator().manual_seed(0)
    optimizer, batches = build(model), iter(())
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, float(not decay), task.steps)
    for _ in range(task.steps):
        if (batch := next(batches, None)) is None:
            batch = next(batches := iter(task.batches(generator)))
        optimizer.zero_grad()
        task.loss(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
    with torch.no_grad():
        return sum(task.loss(model.eval(), b).item() for b in task.validation) / len(
            task.validation
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    cases = {case.__name__: case for case in (fitted, wild, rates)}
    parser.add_argument("case", choices=cases)
    parser.add_argument("--data", metavar="DIR")
    args = parser.parse_args()
    torch.set_num_threads(1)
    cases[args.case](args.data)
