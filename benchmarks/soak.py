"""A long run with a fault about every 100 steps, which must keep up with a clean one.

``soak_ranks.py`` does the same for a job whose rank is killed.
"""

import argparse
import io
import random
import sys
import warnings
from collections import Counter
from pydoc_data.topics import topics

import psutil
import torch
from workload import DEVICE, Model, Shape

from kfac_gru import KFAC

FAULTS = ("NaN batch", "infinite gradient", "zero loss", "reload")
SHAPE = Shape(length=12, batch=16, hidden=32, vocabulary=128)


def reload(model: Model, optimizer: KFAC) -> tuple[Model, KFAC]:
    file = io.BytesIO()
    torch.save((model.state_dict(), optimizer.state_dict()), file)
    file.seek(0)
    weights, state = torch.load(file, weights_only=True)
    model = Model(SHAPE).to(DEVICE)
    model.load_state_dict(weights)
    optimizer = KFAC(model)
    optimizer.load_state_dict(state)
    return model, optimizer


def run(steps: int, fault_rate: float) -> tuple[float, float]:
    """Return the validation loss, and the growth of resident memory after the first quarter."""
    text = torch.tensor(list("".join(topics.values()).encode("ascii", "replace")), device=DEVICE)
    windows = text[: len(text) // 13 * 13].view(-1, SHAPE.length + 1)
    held_out, training = windows[::10], windows[torch.arange(len(windows)) % 10 > 0]
    torch.manual_seed(0)
    model = Model(SHAPE).to(DEVICE)
    optimizer = KFAC(model)
    batches, dice, faults = torch.Generator().manual_seed(0), random.Random(0), Counter[str]()
    resident = []
    for step in range(steps):
        fault = dice.choice(FAULTS) if dice.random() < fault_rate else "none"
        faults[fault] += 1
        if fault == "reload":
            model, optimizer = reload(model, optimizer)
        words = training[torch.randint(len(training), (SHAPE.batch,), generator=batches)].T
        spoil = (lambda _, x: (x[0] * torch.nan,)) if fault == "NaN batch" else (lambda *_: None)
        with model.gru.register_forward_pre_hook(spoil):
            (model(words) * (fault != "zero loss")).backward()
        if fault == "infinite gradient":
            model.head.weight.grad[0, 0] = torch.inf
        optimizer.param_groups[0]["lr"] = optimizer.recipe.lr * (1 - step / steps)
        optimizer.step()
        optimizer.zero_grad()
        if step in (steps // 4, steps - 1):
            resident.append(psutil.Process().memory_info().rss / 2**20)
    with torch.no_grad():
        loss = float(model(held_out.T))
    if not all(parameter.isfinite().all() for parameter in model.parameters()):
        sys.exit("a weight is not finite")
    print(f"{dict(faults)}\n  {optimizer.summary().splitlines()[-1]}")
    print(f"  validation loss {loss:.4f}, resident MiB {resident[0]:.1f} to {resident[-1]:.1f}")
    return loss, resident[-1] - resident[0]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20_000)
    steps = parser.parse_args().steps
    warnings.filterwarnings("ignore", "a step was skipped")
    faulty, growth = run(steps, 0.01)
    clean, _ = run(steps, 0.0)
    if faulty > 1.01 * clean or growth > 5:
        sys.exit("the faulty run fell behind by more than 1%, or grew by more than 5 MiB")
