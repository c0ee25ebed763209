"""The loss with each term of the default changed: python -m benchmarks.ablations DIR [TASK...]"""

import sys
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from kfac_gru import KFAC
from kfac_gru._curvature import units
from kfac_gru._update import gains, standard
from kfac_gru._update.equation import Constants
from kfac_gru._update.parts import Part, divide
from kfac_gru.compare import Task
from kfac_gru.compare._train import Conditions, train

from .long import UNSCHEDULED, load

STEPS = {"tagger": 600, "stress": 550, "waveform": 700, "phonemes": 300, "batch512": 90}
STEPS |= {"finetune": 110, "teacher": 1500, "scarce": 1500, "wavedrop": 500, "wavenorm": 500}


def constants(**changes: float) -> Any:
    return patch.object(standard, "Constants", partial(Constants, **changes))


def uneven_parts(*arguments: Any) -> list[Part]:
    """Keep the rows' squares only where they stand for a diagonal root."""
    parts = divide(*arguments)
    return [p if p.block and p.block.goes_by_rows else replace(p, row_power=0) for p in parts]


def warm_parts(*arguments: Any) -> list[Part]:
    parts = divide(*arguments)
    for part in (p for p in parts if p.block):
        part.saved[0]["warmth"].fill_(1)
    return parts


def settings(**changes: Any) -> Any:
    return patch(f"{__name__}.KFAC", partial(KFAC, **changes))


CHANGES = {
    "None": nullcontext(),
    "No decay": settings(shrinkage=0),
    "No looseness": patch.object(gains, "_looseness", lambda *_: 1),
    "No annealing": settings(anneal_steps=None),
    "No warm-up": patch.object(standard, "divide", warm_parts),
    "Uneven rows": patch.object(standard, "divide", uneven_parts),
    "`row_damping` 0": constants(row_damping=1e-8),
    "`haste` 1": constants(haste=1),
    "`bounce` 2: no inertia": constants(bounce=2),
    "`patience` 2": constants(patience=2),
    "`REACH` halved": patch.object(gains, "REACH", gains.REACH / 2),
    "`REACH` doubled": patch.object(gains, "REACH", gains.REACH * 2),
    "`DENSE` 1": patch.object(gains, "DENSE", 1),
    "`HEAD` 1, for gates too": patch.object(gains, "HEAD", 1),
    "`ENOUGH_ROWS` 0: full trust": patch.object(gains, "ENOUGH_ROWS", 0),
    "`TRUST_POWER` ½": patch.object(gains, "TRUST_POWER", 0.5),
    "`MOST_AMPLIFIED` 1": patch.object(gains, "MOST_AMPLIFIED", 1),
    "`LEAST_SQUARE` 0": patch.object(gains, "LEAST_SQUARE", 0),
    "No `knee`": patch.object(standard.StandardNeeds, "knee", None),
    "`_BAND` 1": patch.object(units, "_BAND", 1),
}


def last_loss(task: Task) -> float:
    conditions = Conditions("constant" if task.name in UNSCHEDULED else "linear")
    return train(task, KFAC, conditions, steps=STEPS[task.name], evaluations=1).best


if __name__ == "__main__":
    if unknown := set(sys.argv[2:]) - set(STEPS):
        sys.exit(f"no ablation on {sorted(unknown)}; choose from {list(STEPS)}")
    torch.set_num_threads(1)
    tasks = [load(name, sys.argv[1]) for name in sys.argv[2:] or STEPS]
    for name, change in CHANGES.items():
        with change:
            losses = [last_loss(task) for task in tasks]
        print(f"| {name} | {' | '.join(f'{loss:.4g}' for loss in losses)} |", flush=True)
