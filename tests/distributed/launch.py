"""Start real ranks, under a time limit."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[2]
SECONDS = int(os.environ.get("LAUNCH_SECONDS", 240))
ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "OMPI_MCA_mpi_yield_when_idle": "1",
    "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
}


def mpiexec(ranks):
    pytest.importorskip("mpi4py")
    # An MPI wheel beside this Python comes first, as it does for mpi4py.
    program = shutil.which("mpiexec", path=Path(sys.executable).parent) or shutil.which("mpiexec")
    if program is None:
        pytest.skip("needs an MPI")
    return [program, "-n", str(ranks), sys.executable]


def torchrun(ranks):
    rendezvous = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *rendezvous]


def launch(launcher, *arguments, seconds=SECONDS, stderr=subprocess.STDOUT):
    """Return the exit status and the output. A hang fails the test and leaves no process behind."""
    process = subprocess.Popen(
        [*launcher, *map(str, arguments)],
        cwd=ROOT,
        env=os.environ | ENVIRONMENT,
        text=True,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=stderr,
    )
    try:
        output, _ = process.communicate(timeout=seconds)
    except subprocess.TimeoutExpired:
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.send_signal(signal.SIGKILL)
        pytest.fail(f"still running after {seconds} s:\n{process.communicate()[0]}")
    return process.returncode, output
