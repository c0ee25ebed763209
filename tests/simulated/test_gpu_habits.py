"""Settings and rules of a GPU that a CPU can check."""

import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_gru import KFAC
from kfac_gru.distributed import _mpi
from kfac_gru.kernels.cuda import launch

from .. import loops

# Of what torch.use_deterministic_algorithms refuses on CUDA, all that is not a layer's own.
REFUSED = (
    "median",
    "nanmedian",
    "kthvalue",
    "cumsum",
    "histc",
    "bincount",
    "put_",
    "scatter_reduce",
)


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


def test_deterministic_mode(device, deterministic):
    class Strict(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            assert func.overloadpacket.__name__ not in REFUSED
            return func(*args, **(kwargs or {}))

    model = loops.new_model().to(device)
    with Strict():
        loops.run(model, KFAC(model), range(3))
    loops.assert_same(model.cpu(), loops.trained(steps=3))


def test_compiled_rows_stay_out_of_cuda_graphs():
    assert torch.Tag.cudagraph_unsafe in torch.ops.kfac_gru.read_rows.default.tags


@pytest.mark.gpu
def test_reduce_overhead_goes_on_reading_rows():
    layer = nn.Linear(8, 8).cuda()
    compiled, optimizer = (
        torch.compile(layer, mode="reduce-overhead"),
        KFAC(layer, factor_interval=1),
    )
    for step in range(12):
        optimizer.zero_grad()
        compiled(torch.full((4, 8), 1.0 + (step > 4), device="cuda")).square().sum().backward()
        optimizer.step()
    assert optimizer.factors()[""].A[0, 0] > 3


PRECISION = """
import torch
from kfac_gru._curvature import roots
backends, matmul = torch.backends, torch.backends.cuda.matmul
def probe(matrices, *_):
    assert matmul.fp32_precision != "tf32" and not matmul.allow_tf32  # Raises on a mix of both.
    return matrices
roots._METHODS["products"] = probe
def take():
    roots.inverse_roots(torch.eye(2)[None], torch.ones(1), 0.5, "products")
    assert matmul.fp32_precision == "tf32"
backends.fp32_precision = "tf32"
take()
backends.fp32_precision = "none"
assert matmul.fp32_precision == "none", "an inherited setting was pinned"
for level in ("high", "medium"):
    torch.set_float32_matmul_precision(level)
    take()
    assert torch.get_float32_matmul_precision() == level
"""


def test_tf32_is_left_as_it_was_through_either_interface():
    done = subprocess.run([sys.executable, "-c", PRECISION], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_a_table_with_one_row_is_cut_into_many():
    table = nn.Parameter(torch.zeros(1, 64, 768))
    optimizer, table.grad = (
        KFAC(nn.ParameterList([table]), exclude=nn.ParameterList),
        torch.ones_like(table),
    )
    optimizer.step()
    assert optimizer._engine.workspace["stepper"].native._parts[0].shape == (1, 48, 1024)
    torch.testing.assert_close(table, torch.full_like(table, -0.01))


def test_a_gpu_with_no_cupy_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.warns(match=r'pip install "kfac-gru\[cuda12\]"'):
        assert not launch._cupy_works.__wrapped__(torch.device("cuda", 0))


def test_the_gpu_is_chosen_before_mpi_starts(monkeypatch):
    events = []

    def start():
        events.append("MPI")
        node = SimpleNamespace(Get_rank=lambda: 3, Free=lambda: None)
        return SimpleNamespace(
            COMM_WORLD=SimpleNamespace(Split_type=lambda _: node), COMM_TYPE_SHARED=0
        )

    cuda = {"is_available": lambda: True, "device_count": lambda: 2, "set_device": events.append}
    for name, function in (cuda | {"synchronize": lambda _: None}).items():
        monkeypatch.setattr(torch.cuda, name, function)
    monkeypatch.setattr(_mpi, "_import_mpi", start)
    monkeypatch.setenv("OMPI_COMM_WORLD_LOCAL_RANK", "3")
    assert _mpi.local_device() == torch.device("cuda", 1)
    assert events[:2] == [torch.device("cuda", 1), "MPI"]
