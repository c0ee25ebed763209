"""The loss without each term of the default rule: python -m benchmarks.ablations DIR [TASK...]"""

import sys
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from kfac_gru import KFAC
from kfac_gru._curvature import refresh
from kfac_gru._update import gains, standard
from kfac_gru._update.equation import Constants
from kfac_gru._update.parts import Part, divide
from kfac_gru.compare import Task
from kfac_gru.compare._train import Build, Conditions, train

from .long import UNSCHEDULED, load

STEPS = {"tagger": 600, "stress": 550, "waveform": 700, "pendulum": 600, "batch512": 135}
STEPS |= {"finetune": 110, "teacher": 1500, "scarce": 1500}
DROPPED_STEPS = {"wavedrop": 1000, "weightdrop": 600}
AMPLIFIED_STEPS = {"wavenorm": 1000, "layernorm": 600, "digits": 800, "phonemes": 600, "ppo": 3000}


def constants(**changes: float) -> Any:
    return patch.object(standard, "Constants", partial(Constants, **changes))


def uneven_parts(*arguments: Any) -> list[Part]:
    """Keep the rows' squares only where they stand for a diagonal root."""
    parts = divide(*arguments)
    return [p if p.block and p.block.goes_by_rows else replace(p, row_power=0) for p in parts]


_ALIKE = dict.fromkeys(gains.REACH, gains.REACH["dense"])
#: For each term, the settings and the patches that take it out.
Terms = dict[str, tuple[dict[str, Any], list[Any]]]
WITHOUT: Terms = {
    "Nothing": ({}, []),
    "The decay": ({"shrinkage": 0}, []),
    "Looseness": ({}, [patch.object(gains, "_looseness", lambda *_: 1)]),
    "Annealing": ({"anneal_steps": None}, []),
    "The warm-up": ({}, [constants(first_warmth=1)]),
    "Even rows": ({}, [patch.object(standard, "divide", uneven_parts)]),
    "The short early memory": ({}, [constants(haste=1)]),
    "Longer momentum": ({}, [constants(bounce=2)]),
    "Trust": ({}, [patch.object(gains, "ENOUGH_ROWS", 1)]),
    "Unequal reaches": (
        {},
        [patch.dict(gains.REACH, _ALIKE), patch.dict(gains.GATE_REACH, clear=True)],
    ),
    "The steeper roots": ({}, [patch.object(standard.StandardNeeds, "knee", None)]),
}
WITHOUT_DROPPED: Terms = {
    "Nothing": ({}, []),
    "The flat roots": ({}, [patch.object(refresh, "_DROPPED_DAMPING", 0)]),
    "The shorter reach": ({}, [patch.object(gains, "DROPPED_REACH", 1)]),
}
WITHOUT_AMPLIFIED: Terms = {
    "Nothing": ({}, []),
    "The shorter reach": ({}, [patch.object(gains, "LEAST_AMPLIFIED", 1)]),
}
TABLES = (WITHOUT, STEPS), (WITHOUT_DROPPED, DROPPED_STEPS), (WITHOUT_AMPLIFIED, AMPLIFIED_STEPS)


def last_loss(task: Task, build: Build, steps: int) -> float:
    conditions = Conditions("constant" if task.name in UNSCHEDULED else "linear")
    return train(task, build, conditions, steps=steps, evaluations=1).best


def print_table(terms: Terms, steps: dict[str, int], data: str, chosen: list[str]) -> None:
    tasks = [load(name, data) for name in steps if name in (chosen or steps)]
    for term, (settings, patches) in terms.items() if tasks else ():
        with ExitStack() as stack:
            for own in patches:
                stack.enter_context(own)
            build = partial(KFAC, **settings)
            losses = [last_loss(task, build, steps[task.name]) for task in tasks]
        print(f"| {term} | {' | '.join(f'{loss:.4g}' for loss in losses)} |", flush=True)


if __name__ == "__main__":
    names = [name for _, steps in TABLES for name in steps]
    if unknown := set(sys.argv[2:]) - set(names):
        sys.exit(f"no ablation on {sorted(unknown)}; choose from {names}")
    torch.set_num_threads(1)
    for terms, steps in TABLES:
        print_table(terms, steps, sys.argv[1], sys.argv[2:])
