"""Write today's format to tests/data, once: python -m tests.record_checkpoint"""

import copy
from pathlib import Path

import torch

from kfac_gru import KFAC
from kfac_gru._state.header import VERSION

from . import loops

if __name__ == "__main__":
    recorded = {}
    for recipe in loops.RECIPES:
        model = loops.new_model()
        optimizer = KFAC(model, recipe=recipe)
        loops.run(model, optimizer, range(13))
        saved = copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})
        last = loops.run(model, optimizer, range(13, 30)).state_dict()
        recorded[recipe] = saved | {"model at step 30": last}
    with (Path(__file__).parent / f"data/checkpoint-v{VERSION}.pt").open("xb") as file:
        torch.save(recorded, file)
