"""The loss with each term of the default rule taken out: python -m benchmarks.ablations DIR"""

import sys
from contextlib import ExitStack
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from kfac_gru import KFAC
from kfac_gru._update import gains, standard
from kfac_gru._update.equation import Constants
from kfac_gru.compare._train import train

from .long import load

STEPS = {"tagger": 600, "stress": 550, "waveform": 700, "pendulum": 600, "batch512": 135}


def constants(**changes: float) -> Any:
    return patch.object(standard, "Constants", partial(Constants, **changes))


#: For each term, the settings and the patches that take it out.
WITHOUT: dict[str, tuple[dict[str, Any], list[Any]]] = {
    "Nothing": ({}, []),
    "The decay": ({"shrinkage": 0}, []),
    "Annealing": ({"anneal_steps": None}, []),
    "The warm-up": ({}, [constants(first_warmth=1)]),
    "Its least length": ({}, [constants(least_warm_steps=1)]),
    "The short early memory": ({}, [constants(haste=1)]),
    "Longer momentum": ({}, [constants(bounce=2)]),
    "Trust": ({}, [patch.object(gains, "ENOUGH_ROWS", 1)]),
    "Unequal reaches": (
        {},
        [patch.dict(gains.REACH, head=35, hidden=35), patch.dict(gains.GATE_REACH, clear=True)],
    ),
    "The steeper roots": ({}, [patch.object(standard.StandardNeeds, "knee", None)]),
}

if __name__ == "__main__":
    torch.set_num_threads(1)
    tasks = [load(name, sys.argv[1]) for name in STEPS]
    for term, (settings, patches) in WITHOUT.items():
        with ExitStack() as stack:
            for own in patches:
                stack.enter_context(own)
            build = partial(KFAC, **settings)
            losses = [train(t, build, steps=STEPS[t.name], evaluations=1).best for t in tasks]
        print(f"| {term} | {' | '.join(f'{loss:.4g}' for loss in losses)} |", flush=True)
