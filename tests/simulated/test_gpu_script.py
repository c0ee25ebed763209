"""``benchmarks/gpu.sh`` makes the most of a short time on a GPU."""

import os
import subprocess
import sys

import pytest

from ..distributed.launch import ROOT

CUT_SHORT = """
import os
def test_fails(): raise KeyError("the " + "cause")
def test_is_killed(): os.kill(os.getpid(), 9)
"""


@pytest.fixture
def commands(tmp_path):
    """The arguments of each Python that the script starts."""
    environment = os.environ | {"PYTHON": "echo", "REHEARSE": ""}
    script = ["bash", ROOT / "benchmarks/gpu.sh", tmp_path]
    return subprocess.check_output(script, env=environment, text=True).splitlines()


def test_one_device_comes_first_and_timing_covers_the_start_of_both_layers(commands):
    first, last = (line for line in commands if "-m pytest" in line)
    assert first.endswith("--ignore tests/distributed")
    assert last.endswith(" tests/distributed")
    timings = [line for line in commands[: commands.index(last)] if "step_time" in line]
    assert len({("--lstm" in line, "--first 300" in line) for line in timings}) == 4


def test_a_run_that_is_cut_short_leaves_its_tracebacks(commands, tmp_path):
    (tmp_path / "test_cut.py").write_text(CUT_SHORT)
    arguments = (
        next(line for line in commands if "-m pytest" in line).replace(" -m gpu", "").split()
    )
    command = [sys.executable, *arguments, "-p", "tests.conftest", "test_cut.py"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == -9, done.stdout + done.stderr
    assert "KeyError: 'the cause'" in done.stdout
