"""The examples run as a user would run them."""

import doctest
import re
import runpy
import sys
from importlib import import_module

import pytest

from .distributed.launch import ROOT, launch, mpiexec, torchrun


@pytest.fixture
def run(monkeypatch, capsys):
    def script(path, *arguments):
        monkeypatch.syspath_prepend((ROOT / path).parent)
        monkeypatch.setattr(sys, "argv", [path, *map(str, arguments)])
        runpy.run_path(str(ROOT / path), run_name="__main__")
        return capsys.readouterr().out

    return script


def last_number(output):
    return float(re.findall(r"\d+\.\d+", output)[-1])


@pytest.mark.parametrize("name", ["01_packed_classifier", "02_encoder_decoder"])
def test_the_synthetic_examples_learn(run, name):
    assert last_number(run(f"examples/{name}.py", "--steps", 80)) > 0.8


def test_truncated_backprop_resumes(run, tmp_path):
    def train(steps, file):
        return run(
            "examples/03_truncated_backprop.py", "--steps", steps, "--checkpoint", tmp_path / file
        )

    train(3, "cut.pt")
    resumed = train(12, "cut.pt")
    assert "resuming at step 3" in resumed
    assert last_number(resumed) == pytest.approx(last_number(train(12, "whole.pt")), abs=1e-3)
    assert last_number(resumed) < 5  # A GPU does not repeat the last digits.


def test_diagnostics_are_logged_and_plotted(run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert 0 <= last_number(run("examples/07_diagnostics.py")) <= 1
    assert (tmp_path / "out/diagnostics.png").read_bytes()[1:4] == b"PNG"


@pytest.mark.frameworks
@pytest.mark.filterwarnings("ignore")
def test_lightning(run):
    pytest.importorskip("lightning")
    assert last_number(run("examples/04_lightning.py", "--steps", 15)) < 4


@pytest.mark.mpi
def test_the_mpi_example_and_its_ddp_twin_agree():
    losses = []
    for launcher, script in ((mpiexec(2), "05_mpi.py"), (torchrun(2), "06_ddp.py")):
        status, output = launch(launcher, f"examples/{script}", "--steps", 20, "--hidden", 32)
        assert status == 0, output
        losses += map(float, re.findall(r"validation loss (\S+)", output))
    assert losses[0] == pytest.approx(losses[1], abs=0.01)
    assert losses[0] < 4


def test_the_first_steps_do_what_their_page_says(capsys):
    page = (ROOT / "docs/first-steps.md").read_text(encoding="utf-8")
    program, table = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)
    exec(program, {})
    loss, *lines = (line.split() for line in capsys.readouterr().out.splitlines())
    assert float(loss[1]) < 0.05
    assert all(line.split() in lines for line in table.splitlines())


@pytest.mark.parametrize("module", ["_optimizer", "_recipe", "_capture.fused", "nn._layers"])
def test_docstrings(module):
    result = doctest.testmod(import_module(f"kfac_gru.{module}"))
    assert result.attempted
    assert not result.failed
