import copy
import math
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.nn.utils.rnn import pack_sequence, unpack_sequence

from kfac_gru import KFAC
from kfac_gru.compare import _timing, in_turns
from kfac_gru.compare._batches import place
from kfac_gru.compare._muon import MuonWithAdamW
from kfac_gru.compare._train import Conditions, Run, rate_factor, train

from .toy import draw, regression, sgd, squared_error


def test_schedule_rises_holds_and_decays():
    factors = [rate_factor(step, 100) for step in (0, 2, 30, 65, 100)]
    assert factors == pytest.approx([1 / 3, 1, 1, 0.5, 0])


def test_run_equals_a_plain_loop_with_clipping():
    task = regression()
    torch.manual_seed(3)
    model, generator = task.model(), torch.Generator().manual_seed(3)
    for step in range(10):
        grads = torch.autograd.grad(task.loss(model, draw(generator)), list(model.parameters()))
        norm = max(1.0, float(nn.utils.get_total_norm(grads)))
        for parameter, grad in zip(model.parameters(), grads, strict=True):
            parameter.data -= 0.1 * min(1, (10 - step) / 7) * grad / norm
    curve = train(task, sgd(0.1), seed=3, evaluations=4)
    assert curve.steps == [3, 5, 8, 10]
    assert curve.losses[-1] == pytest.approx(task.loss(model, task.validation[0]).item(), rel=1e-5)


def test_clock_counts_training_only(monkeypatch):
    clock = SimpleNamespace(now=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_timing, "time", clock)

    def batches(generator):
        clock.now += 100
        return [draw(generator)]

    def loss(model, batch):
        clock.now += 1 if model.training else 1000
        return squared_error(model, batch)

    run = Run(regression(batches=batches, loss=loss), sgd(0.1), Conditions(), 0, 80)
    assert in_turns([run.turns], (40, 80)) == [[40, 40]]


@pytest.mark.parametrize("build", [sgd(0.3), KFAC])
def test_every_optimizer_gets_averaged_weights(build):
    def loss(model, batch):
        return squared_error(model, batch) + model.training * model(batch[0]).mean() * torch.randn(
            ()
        )

    task = regression(loss=loss, steps=300)
    plain, averaged = (train(task, build, Conditions(s)).losses for s in ("constant", "averaged"))
    assert sum(averaged[-10:]) < sum(plain[-10:]) / 2


def test_a_drifting_machine_slows_all_runs_alike(monkeypatch):
    clock = SimpleNamespace(now=0, steps=0, perf_counter=lambda: clock.now)
    monkeypatch.setattr(_timing, "time", clock)

    def loss(model, batch):
        clock.steps += 1
        clock.now += 100 + clock.steps  # Five times as slow by the end.
        return squared_error(model, batch)

    first, second = _timing.measure(
        regression(loss=loss, steps=200), [(sgd(0.1), Conditions())] * 2
    )
    assert second(200) / first(200) == pytest.approx(1, abs=0.04)


def test_the_plateau_schedule_halves_a_rate_that_stalls():
    optimizers = []

    def stalled(model):
        optimizers.append(torch.optim.SGD([torch.zeros(1)], 1.0))
        return optimizers[-1]

    train(regression(), stalled, Conditions("plateau"), evaluations=5)
    assert optimizers[0].param_groups[0]["lr"] == 0.25


def test_lengths_stay_on_the_cpu():
    batch = place({"x": torch.ones(2), "lengths": torch.ones(2)}, torch.device("meta"))
    assert (batch["x"].is_meta, batch["lengths"].is_cpu) == (True, True)


def test_non_finite_loss_ends_the_run():
    curve = train(regression(), sgd(1e38))
    assert curve.diverged
    assert curve.best == math.inf


def test_shards_of_nested_and_packed_batches():
    series = [torch.full((length, 1), float(length)) for length in (2, 4, 1, 3)]
    batch = {"x": pack_sequence(series, enforce_sorted=False), "y": (torch.arange(4), "tag")}
    shard = place(batch, torch.device("cpu"), rank=1, ranks=2)
    assert [x.flatten().tolist() for x in unpack_sequence(shard["x"])] == [[4] * 4, [3] * 3]
    assert (shard["y"][0].tolist(), shard["y"][1]) == ([1, 3], "tag")
    with pytest.raises(ValueError, match="batch of 4 cannot be split among 5"):
        place(batch, torch.device("cpu"), ranks=5)


def test_muon_updates_hidden_matrices_and_adamw_the_rest_at_the_scheduled_rate():
    torch.manual_seed(0)
    model = nn.ModuleList([nn.GRU(3, 4), nn.Linear(4, 2)])
    for parameter in model.parameters():
        parameter.grad = torch.randn_like(parameter)
    hidden, head = copy.deepcopy([model[0].weight_hh_l0, model[1].weight])
    hidden.grad, head.grad = model[0].weight_hh_l0.grad.clone(), model[1].weight.grad.clone()
    torch.optim.Muon([hidden], 0.05, weight_decay=0.01, adjust_lr_fn="match_rms_adamw").step()
    torch.optim.AdamW([head], 0.05).step()

    optimizer = MuonWithAdamW(model, 0.1, 0.01)
    optimizer.param_groups[0]["lr"] = 0.05
    optimizer.step()
    torch.testing.assert_close(model[0].weight_hh_l0, hidden)
    torch.testing.assert_close(model[1].weight, head)
