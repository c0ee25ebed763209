"""Installs from a clone with no symbolic links, and from a git URL with no compiler."""

import os
import subprocess
import sys
import tarfile
from types import SimpleNamespace

import pytest

from . import conftest
from .distributed.launch import ROOT

CLONE = ["git", "clone", "--quiet", "--config", "core.symlinks=false"]
PROBE = """
import importlib.resources, sys, torch
for extra in ("mpi4py", "cupy", "matplotlib", "pytorch_optimizer"):
    sys.modules[extra] = None
import kfac_gru, kfac_gru.compare, kfac_gru.distributed, kfac_gru.fisher, kfac_gru.nn
from kfac_gru.kernels.cuda import launch as _launch
assert _launch.__file__.startswith(sys.argv[1]), _launch.__file__
assert importlib.resources.files("kfac_gru").joinpath("py.typed").is_file()
assert all("__global__" in _launch.source(n, torch.half) for n in ("get_g", "step"))
model = torch.nn.GRU(2, 3)
optimizer = kfac_gru.KFAC(model)
model(torch.ones(4, 2))[0].sum().backward()
optimizer.step()
print(len(optimizer.factors()), optimizer.summary().split("layers: ")[1].split()[0])
"""


def python(*arguments, **options):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_it_installs_and_runs(source, tmp_path):
    pytest.importorskip("build")
    target, package = tmp_path / "site", f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*CLONE, ROOT, tmp_path / "clone"], check=True)
        with open(tmp_path / "clone/kfac_gru/kernels") as link:
            assert link.read() == "../kernels"
        compiler = tmp_path / "unoptimized"  # Three optimized builds would take a minute.
        compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0 -U_FORTIFY_SOURCE\n')
        compiler.chmod(0o755)
        tools = {"CC": str(compiler), "CXX": str(compiler), "PYTHON": sys.executable}
        subprocess.run([tmp_path / "clone/.ci/wheel"], env=os.environ | tools, check=True)
        (package,) = tmp_path.glob("clone/dist/*-py3-none-manylinux*.whl")
        with tarfile.open(next(tmp_path.glob("clone/dist/*.tar.gz"))) as sdist:
            assert not [name for name in sdist.getnames() if "/tests" in name]
        # Without any install, too. -S leaves out this environment's own editable one.
        paths = os.pathsep.join([".", *(path for path in sys.path if "site-packages" in path)])
        probe = "import kfac_gru.kernels as k; print(k.__file__)"
        found = python(
            "-S", "-c", probe, cwd=tmp_path / "clone", env=os.environ | {"PYTHONPATH": paths}
        )
        assert found.stdout.strip() == str(tmp_path / "clone/kernels/__init__.py")
    options = "--no-deps", "--no-build-isolation", "--no-cache-dir", "--target", target
    python(
        "-m", "pip", "install", *options, package, env=os.environ | {"CC": "false", "CXX": "false"}
    )
    assert {entry.name for entry in target.iterdir() if "-" not in entry.name} == {
        "bin",
        "kfac_gru",
    }
    environment = os.environ | {"PYTHONPATH": str(target)}
    done = python("-c", PROBE, target, cwd=tmp_path, env=environment)
    assert done.stdout == ("6 native\n" if source == "wheel" else "6 torch\n")
    assert done.stderr.count("CPU kernels are missing") == (source == "git")


def test_the_gpu_script_runs_in_rehearsal(tmp_path):
    environment = os.environ | {"REHEARSE": "1", "PYTHON": sys.executable, "OMP_NUM_THREADS": "1"}
    script = [ROOT / "benchmarks/gpu.sh", tmp_path]
    done = subprocess.run(script, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "of Adam's on stock" in done.stdout
    assert len(list(tmp_path.glob("reserve/*.pt"))) == 24


def test_a_skipped_test_fails_the_gpu_script():
    item = SimpleNamespace(config=SimpleNamespace(getoption={"no_skips": True}.get))
    report = SimpleNamespace(skipped=True, outcome="skipped", longrepr=("", 0, "needs CuPy"))
    next(hook := conftest.pytest_runtest_makereport(item))
    with pytest.raises(StopIteration):
        hook.send(report)
    assert (report.outcome, report.longrepr) == ("failed", "it may not be skipped: needs CuPy")
