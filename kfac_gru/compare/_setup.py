"""The arguments that a comparison and a sweep share, checked and put to use."""

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.optim import Optimizer

from ._errors import SetupError, require
from ._optimizers import REFERENCE, Entrant, built_in, rate_tuned
from ._ranks import choose_device
from ._runner import Runner
from ._train import Conditions

Location = str | os.PathLike[str] | None


def field_of(
    optimizers: Sequence[str],
    tuned: Mapping[str, Callable[[Any, float], Optimizer]] | None,
    fixed: Mapping[str, Callable[[Any], Optimizer]] | None,
    comm: Any,
) -> list[Entrant]:
    """The entrants, with the reference first."""
    names = [optimizers] if isinstance(optimizers, str) else optimizers
    entrants = [built_in(name, comm) for name in dict.fromkeys([REFERENCE, *names])]
    entrants += [rate_tuned(name, build) for name, build in (tuned or {}).items()]
    entrants += [Entrant(name, build, None) for name, build in (fixed or {}).items()]
    check_unique("optimizer", [entrant.name for entrant in entrants])
    return entrants


def runner_for(
    schedule: str,
    clip: float | None,
    device: str | torch.device | None,
    comm: Any,
    out: Location,
    rivals: Location,
    progress: bool,
) -> Runner:
    if progress:
        require("plot", "tqdm")
    conditions = Conditions(schedule, clip, choose_device(device, comm), comm)
    journal = None if out is None else Path(out) / "journal.jsonl"
    return Runner(conditions, journal, None if rivals is None else Path(rivals), progress)


def check_unique(kind: str, names: list[str]) -> None:
    if not names or len(set(names)) < len(names):
        raise SetupError(f"expected one or more {kind}s with different names, got {names}")


def check_counts(**counts: int) -> None:
    for name, count in counts.items():
        if count < 1:
            raise SetupError(f"{name} must be at least 1, got {count}")
