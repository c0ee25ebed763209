import json
import shlex

import pytest

from kfac_gru.__main__ import main

from ..distributed.launch import launch, mpiexec


@pytest.mark.mpi
def test_two_ranks_sweep(tmp_path):
    options = "--batches 4 8 --optimizers kfac --seeds 1 --steps 4 --link 1 --format json"
    command = ["-m", "kfac_gru", "compare", "tests.compare.test_sweep:noisy", *options.split()]
    status, output = launch(mpiexec(2), *command, "--out", tmp_path)
    assert status == 0, output
    result = json.loads((tmp_path / "results.json").read_text())
    assert (result["settings"]["ranks"], len(result["rows"]), len(result["estimates"])) == (
        2,
        4,
        18,
    )
    assert result["rows"][0]["steps"] <= 4


@pytest.mark.mpi
def test_two_ranks_train_as_one_process_does(text_file, tmp_path, capsys):
    options = shlex.split(
        "--optimizers kfac --seeds 1 --steps 3 --hidden 4 --threads 1 --device cpu"
    )
    command = ["compare", "--text", str(text_file), "--format", "json", *options, "--out"]
    # Standard output alone must be one JSON document. pytest shows the other stream on a failure.
    arguments = "-m", "kfac_gru", *command, tmp_path / "two"
    status, output = launch(mpiexec(2), *arguments, seconds=120, stderr=None)
    assert status == 0, output
    assert main([*command, str(tmp_path / "one")]) == 0
    one, two = json.loads(capsys.readouterr().out), json.loads(output)
    assert (one["settings"]["ranks"], two["settings"]["ranks"]) == (1, 2)
    assert two["rows"][0]["rate"] == one["rows"][0]["rate"]
    assert two["rows"][0]["loss"] == pytest.approx(one["rows"][0]["loss"], rel=1e-3)
    # K-FAC samples rows on each rank, so its factors agree only in expectation.
    assert two["rows"][1]["loss"] == pytest.approx(one["rows"][1]["loss"], rel=0.05)

    lines = (tmp_path / "two" / "journal.jsonl").read_text().splitlines()
    assert len(lines) == len(set(lines))
