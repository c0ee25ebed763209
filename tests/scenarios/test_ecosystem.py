"""Schedulers, closures and trainers."""

import pytest
import torch
from torch.optim import lr_scheduler as schedulers

from kfac_gru import KFAC

from .. import loops
from ..loops import assert_same, new_model, trained

SCHEDULERS = {
    "LambdaLR": lambda o: [lambda step: 1 / (1 + step)],
    "MultiplicativeLR": lambda o: [lambda step: 0.9],
    "StepLR": lambda o: [3],
    "MultiStepLR": lambda o: [[2, 5]],
    "ConstantLR": lambda o: [],
    "LinearLR": lambda o: [],
    "ExponentialLR": lambda o: [0.9],
    "PolynomialLR": lambda o: [],
    "CosineAnnealingLR": lambda o: [10],
    "CosineAnnealingWarmRestarts": lambda o: [4],
    "CyclicLR": lambda o: [0.001, 0.01, 3],
    "OneCycleLR": lambda o: [0.01, 12],
    "ReduceLROnPlateau": lambda o: ["min", 0.5, 1],
    "SequentialLR": lambda o: [[schedulers.LinearLR(o), schedulers.StepLR(o, 2)], [4]],
    "ChainedScheduler": None,
}


def test_the_list_of_schedulers_is_complete():
    assert SCHEDULERS.keys() == set(schedulers.__all__) - {"LRScheduler"}


def schedule(name, optimizer):
    if name == "ChainedScheduler":
        return schedulers.ChainedScheduler([schedulers.LinearLR(optimizer)])
    return getattr(schedulers, name)(optimizer, *SCHEDULERS[name](optimizer))


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_scheduler_drives_it_as_it_drives_sgd(name):
    model, twin = new_model(), new_model()
    optimizer, by_hand = KFAC(model, 0.01, momentum=0.9), KFAC(twin)
    sgd = torch.optim.SGD([torch.zeros(1)], 0.01, momentum=0.9)
    pair = [schedule(name, optimizer), schedule(name, sgd)]
    for step in range(10):
        by_hand.param_groups[0] |= {key: sgd.param_groups[0][key] for key in ("lr", "momentum")}
        loops.run(twin, by_hand, [step])
        loops.run(model, optimizer, [step])
        sgd.step()
        for scheduler in pair:
            scheduler.step(*[1.0] * (name == "ReduceLROnPlateau"))
    assert_same(model, twin, tolerance=0)


def test_a_tensor_as_the_rate():
    assert_same(trained(lr=torch.tensor(0.01, dtype=torch.float64)), trained(lr=0.01))


def test_a_closure():
    model = new_model()
    optimizer = KFAC(model)
    for step in range(30):

        def closure(step=step):
            optimizer.zero_grad()
            loops.backward(model, loops.batch(step))
            return step

        with torch.no_grad():
            assert optimizer.step(closure) == step
    assert_same(model, trained(), tolerance=0)


@pytest.mark.frameworks
def test_accelerate_with_accumulation():
    accelerator = pytest.importorskip("accelerate").Accelerator(
        cpu=True, gradient_accumulation_steps=2
    )
    model = new_model()
    model, optimizer = accelerator.prepare(model, KFAC(model))
    for step in range(30):
        for words in loops.batch(step).chunk(2):
            with accelerator.accumulate(model):
                accelerator.backward(loops.loss_of(model(words), words))
                optimizer.step()
                optimizer.zero_grad()
    assert_same(model, trained())
