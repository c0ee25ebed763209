"""What is kept does not grow with the data."""

import gc

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from kfac_gru import KFAC

from .. import loops


def live_bytes():
    while gc.collect():  # A finalizer can leave new garbage.
        pass
    tensors = [o for o in gc.get_objects() if type(o) in (torch.Tensor, torch.nn.Parameter)]
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_memory_depends_on_neither_length_nor_batch_nor_micro_batches(recipe):
    def held(size, length, micro_batches):
        model = loops.new_model()
        optimizer = KFAC(model, recipe=recipe, factor_interval=1)
        loops.run(model, optimizer, range(2))
        for step in range(micro_batches):
            loops.backward(model, loops.batch(step, size, length))
        before_step = live_bytes()
        optimizer.step()
        return before_step, live_bytes()

    assert held(120, 50, 1) == held(12, 5, 20) == held(12, 5, 1)


def test_the_work_on_statistics_stops_growing_with_the_batch():
    def extra(size):
        counts = []
        for watched in (False, True):
            model = loops.new_model()
            optimizer = KFAC(model, kernels=False) if watched else None
            loss = model(loops.batch(0, size, 8)).sum()
            with FlopCounterMode(display=False) as counter:
                loss.backward()
            counts.append(counter.get_total_flops())
            del optimizer
        return counts[1] - counts[0]

    assert 0 < extra(256) == extra(2560)
