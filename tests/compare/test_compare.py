import csv
import json
import math
import sys
from dataclasses import replace
from itertools import pairwise

import pytest
from torch import nn

from kfac_gru import KFAC, Recipe
from kfac_gru.compare import Comparison, _runner, compare
from kfac_gru.compare._optimizers import NAMES
from kfac_gru.compare._outcomes import Outcome, Trial
from kfac_gru.compare._search import Hit
from kfac_gru.compare._timing import Cost
from kfac_gru.compare._train import Curve, train

from .toy import regression, sgd


@pytest.fixture
def runs(monkeypatch):
    """The curves of the runs that are made rather than read from a journal."""
    made = []

    def counted(*args, **kwargs):
        made.append(train(*args, **kwargs))
        return made[-1]

    monkeypatch.setattr(_runner, "train", counted)
    return made


def test_every_optimizer_learns():
    # The first layer is a hidden one, which Muon steps itself.
    task = regression(steps=20, model=lambda: nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 1)))
    start = train(task, sgd(0.0)).best
    result = compare(task, NAMES, seeds=1, device="cpu", tuning_runs=2)
    rows = {row["optimizer"]: row for row in result.rows}
    assert set(rows) == set(NAMES)
    assert all(row["loss"] < start for row in rows.values())
    assert rows["kfac"]["rate"] is None
    assert rows["adamw"]["steps_ratio"] == rows["adamw"]["seconds_ratio"] == 1


def test_seeds_are_paired_and_divergence_is_a_row(tmp_path):
    fixed = {"one": sgd(0.1), "same": sgd(0.1), "wild": sgd(1e38)}
    result = compare(regression(), [], fixed=fixed, seeds=2, device="cpu")
    adamw, one, same, wild = json.loads(result.to_json())["rows"]
    losses = [[trial["curve"]["losses"] for trial in row["trials"]] for row in (one, same)]
    assert losses[0] == losses[1]
    assert losses[0][0] != losses[0][1]
    curves = [trial["curve"]["losses"] for trial in adamw["trials"]]
    targets = [min(curve[-1], *map(max, pairwise(curve))) for curve in curves]
    assert [trial["target"] for trial in one["trials"]] == targets
    assert (wild["diverged"], wild["reached"], wild["loss"]) == (2, 0, None)
    assert "diverged 2/2" in str(result)
    assert [path.read_bytes()[1:4] for path in result.plot(tmp_path)] == [b"PNG"]


def test_resume_repeats_only_the_run_that_was_cut(tmp_path, runs):
    first = compare(regression(), [], seeds=1, out=tmp_path)
    runs.clear()
    assert compare(regression(), [], seeds=1, out=tmp_path).rows[0]["loss"] == first.rows[0]["loss"]
    assert runs == []
    journal = tmp_path / "journal.jsonl"
    journal.write_bytes(journal.read_bytes()[:-20])
    for _ in range(2):
        compare(regression(), [], seeds=1, out=tmp_path)
        assert len(runs) == 1


def test_rivals_run_once_in_a_journal_of_their_own(tmp_path, runs):
    options = {"schedule": "constant", "seeds": 1, "rivals": tmp_path / "rivals.jsonl"}
    tuned = compare(regression(), [], tune_only=True, **options)
    assert "best loss by rate/decay" in str(tuned)
    assert (
        len({point["weight_decay"] for point in json.loads(tuned.to_json())["rows"][0]["grid"]}) > 1
    )
    compare(regression(), [], **options)
    runs.clear()
    result = compare(regression(), [], **options)
    assert (runs, result.rows[0]["rate"]) == ([], tuned.rows[0]["rate"])
    assert "anneals by itself" in str(compare(regression(), **options))
    assert "kfac" not in options["rivals"].read_text()


def test_changed_task_or_recipe_is_run_again(tmp_path, runs):
    def made(task, recipe):
        runs.clear()
        fixed = {"mine": lambda model: KFAC(model, 0.01, recipe=recipe)}
        compare(task, [], fixed=fixed, seeds=1, schedule="constant", out=tmp_path)
        return len(runs)

    task = regression(steps=3)
    everything = made(task, "default")
    assert made(task, Recipe.preset("default")) == 0
    assert 1 <= made(task, "natural") <= 2  # The budget, and the longer one after a miss.
    assert made(replace(task, version="2"), "default") == everything


def outcome(task, optimizer, hits):
    full = Curve([100], [1.0])
    trials = [Trial(i, 1.0, full, n and Hit(n, 100, full)) for i, n in enumerate(hits)]
    result = Outcome(task, optimizer, {}, trials)
    result.cost, result.stock_cost = Cost([0, 100], [0, 2.0]), Cost([0, 100], [0, 4.0])
    return result


def test_medians_ranges_and_geometric_means():
    outcomes = [
        outcome("a", "adamw", [100, 80, 50]),
        outcome("a", "mine", [20, 40, None]),
        outcome("b", "adamw", [100]),
        outcome("b", "mine", [20]),
    ]
    result = Comparison({}, outcomes)
    row = list(csv.DictReader(result.to_csv().splitlines()))[1]
    assert [row[f"steps_ratio{end}"] for end in ("_min", "", "_max")] == ["0.2", "0.5", ""]
    assert (row["steps"], row["reached"], row["step_ms"]) == ("40", "2", "20.0")
    mean = json.loads(result.to_json())["geometric_means"][1]
    assert mean["seconds_ratio"] == pytest.approx(math.sqrt(0.5 * 0.2))
    assert mean["stock_ratio"] == pytest.approx(mean["seconds_ratio"] / 2)
    assert "0.50 (0.20-none)" in str(result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"optimizers": ["adam"]}, "unknown optimizer 'adam'"),
        ({"optimizers": ["soap"]}, r'pip install "\.\[compare\]"'),
        ({"fixed": {"kfac": sgd(1)}}, "different names"),
        ({"schedule": "cosine"}, "unknown schedule"),
        ({"clip": 0}, "clip must be above 0"),
        ({"seeds": 0}, "seeds must be"),
        ({"device": "abacus"}, "cannot use device 'abacus'"),
    ],
)
def test_bad_settings_are_refused_before_training(options, message, runs, monkeypatch):
    monkeypatch.setitem(sys.modules, "pytorch_optimizer", None)
    with pytest.raises(ValueError, match=message):
        compare(regression(), **options)
    assert runs == []
