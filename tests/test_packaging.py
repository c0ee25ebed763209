"""A wheel built from the sdist, and a git URL with no compiler, both run outside the checkout."""

import os
import subprocess
import sys

import pytest

from .distributed.launch import ROOT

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
        subprocess.run(["git", "clone", "--quiet", ROOT, tmp_path / "clone"], check=True)
        compiler = tmp_path / "unoptimized"  # Three optimized builds would take a minute.
        compiler.write_text('#!/bin/sh\nexec c++ "$@" -O0 -U_FORTIFY_SOURCE\n')
        compiler.chmod(0o755)
        build = "-m", "build", "--no-isolation", "--outdir", tmp_path, tmp_path / "clone"
        python(*build, env=os.environ | {"CC": str(compiler), "CXX": str(compiler)})
        (package,) = tmp_path.glob("*-py3-none-*.whl")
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
