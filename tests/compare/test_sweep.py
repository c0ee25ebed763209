import json
import math
import shlex
from dataclasses import replace

import pytest
import torch

from benchmarks.critical_batch import estimate
from kfac_gru import KFAC
from kfac_gru.__main__ import main
from kfac_gru.compare import _runner, load_task, sweep
from kfac_gru.compare._curve import Curve
from kfac_gru.compare._scaling import Scaling, Stage
from kfac_gru.compare._search import Point, shortest_run
from kfac_gru.compare._timing import Cost
from kfac_gru.compare._traffic import measure_ranks
from kfac_gru.compare._train import Conditions

from .toy import regression, sgd


def noisy(batch):
    def batches(generator):
        x = torch.randn(batch, 3, generator=generator)
        return [(x, x @ torch.tensor([[1.0], [-2.0], [0.5]]) + torch.randn(batch, 1))]

    return regression(batches=batches, steps=20, rate=0.16)


@pytest.mark.parametrize("guess", [3, 100, 4000])
def test_the_search_finds_the_shortest_run_at_its_own_best_rate(guess):
    def run(point, steps):  # Shorter runs want higher rates. The best needs 100 steps.
        loss = 100 / steps * (1 + abs(math.log2(point.rate * steps / 16)) / 4)
        return Curve([steps], [loss], annealed=True)

    point, hit = shortest_run(run, 1.1, guess, 1600, Point(0.01), 16)
    assert (point.rate, hit.steps) == (0.16, 100)
    assert shortest_run(run, 0.001, guess, 1600, Point(0.01), 16)[1] is None


def test_the_search_goes_down_from_a_run_that_overfits():
    def run(point, steps):
        marks = [steps * part // 5 for part in range(1, 6)]
        return Curve(marks, [abs(mark - 30) / 30 + steps / 100 for mark in marks], annealed=True)

    assert shortest_run(run, 0.5, 100, 400, None, 0)[1].steps < 40


def test_no_time_is_modelled_near_a_batch_that_missed():
    own = replace(scaling({8: 400, 32: 110, 128: None}), cost=Cost([0, 9], [0, 1], 1, 1))
    assert [math.isfinite(own.seconds(n, 1, 0)) for n in (1, 4, 16, 64)] == [
        True,
        True,
        False,
        False,
    ]


def scaling(steps):
    return Scaling("task", "optimizer", [1.0], [Stage(b, None, [s]) for b, s in steps.items()])


def test_the_critical_batch_is_where_steps_and_examples_are_twice_their_least():
    fit = scaling({b: 50 * (1 + 96 // b) for b in (8, 32, 96)} | {512: None}).fit
    assert (fit.critical_batch, fit.steps(96)) == pytest.approx((96, 100))
    assert scaling({8: 100, 32: 20}).fit.critical_batch == math.inf
    assert scaling({8: 100, 32: 120}).fit.critical_batch == 0
    assert scaling({8: 100, 32: None}).fit is None


def test_the_model_of_a_link():
    cost = Cost([0, 10, 20], [0, 1, 2], bytes=125e6, messages=2)
    assert cost.on_link(20, 1, 1, 0.01) == pytest.approx(2)
    assert cost.on_link(20, 4, 10, 0.01) == pytest.approx(2 + 20 * (1.5 * 0.1 + 2 * 2 * 2 * 0.01))


def test_the_traffic_is_the_gradient_and_for_kfac_its_factors_too():
    plain, ours = measure_ranks(noisy(4), [sgd(0.1), KFAC], Conditions())
    assert (plain.bytes, plain.messages) == (4 * (4 + 4), 1)  # Four weights, and a header.
    assert ours.bytes > plain.bytes


def test_a_sweep_tunes_at_each_size_and_resumes(tmp_path, monkeypatch):
    first = sweep(noisy, [64, 4], seeds=2, out=tmp_path, tuning_runs=4)
    rows = {(row["optimizer"], row["batch"]): row for row in first.rows}
    assert list(rows) == [("adamw", 4), ("adamw", 64), ("kfac", 4), ("kfac", 64)]
    assert rows["adamw", 64]["steps"] < rows["adamw", 4]["steps"] <= 20
    assert rows["adamw", 64]["examples"] == 64 * rows["adamw", 64]["steps"]
    runs = map(json.loads, (tmp_path / "journal.jsonl").read_text().splitlines())
    assert len({run["rate"] for run in runs if "batch=64" in run["task_version"]}) > 2
    monkeypatch.setattr(_runner, "train", None)
    assert sweep(noisy, [4, 64], seeds=2, out=tmp_path, tuning_runs=4).to_csv() == first.to_csv()


def test_the_command_sweeps_a_users_task_and_models_a_link(tmp_path, capsys):
    command = f"compare {__name__}:noisy --batches 4 16 --seeds 1 --optimizers adamw --link 10"
    assert main([*shlex.split(command), "--steps", "8", "--out", str(tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert "critical batch" in printed
    assert "A model, not a measurement" in printed
    estimates = json.loads((tmp_path / "results.json").read_text())["estimates"]
    assert [row["ranks"] for row in estimates if not row["extrapolated"]] == [1, 2, 4]
    assert estimates[-1]["ranks"] == 256
    assert (tmp_path / "scaling.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("adding --batches 8 8", "two or more batch sizes"),
        ("adding --link 10", "--link needs --batches"),
        ("adding --batches 4 8 --link 0", "a speed above 0"),
        ("adding --batches 4 8 --tune-only", "leave out --tune-only"),
        ("nowhere:task", "No module named 'nowhere'"),
        ("os:getcwd --batches 4 8", "argument 'batch'"),
        ("os:getcwd", "must return a Task"),
    ],
)
def test_a_bad_sweep_gets_one_line(arguments, cause, tmp_path, capsys):
    assert main(["compare", *arguments.split(), "--out", str(tmp_path)]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line


def test_a_batch_larger_than_the_data_is_refused():
    with pytest.raises(ValueError, match="too few for a batch of 4096"):
        load_task("text", text="abc " * 200, batch=4096)


def test_the_diagnostics_estimate_the_sweeps_critical_batch():
    generator = torch.Generator().manual_seed(5)
    truth, held_out = (
        torch.randn(64, 4, generator=generator) / 8,
        torch.randn(1024, 64, generator=generator),
    )

    def task(batch):
        def batches(generator):
            x = torch.randn(batch, 64, generator=generator)
            return [(x, x @ truth + torch.randn(batch, 4, generator=generator))]

        own = {
            "model": lambda: torch.nn.Linear(64, 4),
            "validation": [(held_out, held_out @ truth)],
        }
        return regression(batches=batches, steps=100, **own)

    measured = sweep(task, [8, 64, 512], seeds=1, tuning_runs=3).rows[-1]["critical_batch"]
    assert measured / 2 < estimate(task(8), 8) < measured * 2
