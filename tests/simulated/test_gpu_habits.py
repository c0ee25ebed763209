"""Settings and rules of a GPU that a CPU can check."""

import runpy
import subprocess
import sys
import warnings
from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from kfac_gru import KFAC
from kfac_gru._capture import stock
from kfac_gru.distributed import _mpi, _routes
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


def test_a_gpu_with_no_cupy_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    monkeypatch.setattr(torch.version, "cuda", "12.8")
    with pytest.warns(match=r'pip install "kfac-gru\[cuda12\]"'):
        assert not launch._cupy_works.__wrapped__(torch.device("cuda", 0))


def test_a_launch_leaves_no_context_on_another_gpu(monkeypatch):
    """Setting a GPU creates its context. CuPy always sets the previous one, and torch need not."""
    current, contexts, launched_on = [0], {1}, []

    @contextmanager
    def select(index, is_lazy):
        before, current[0] = current[0], index
        yield
        current[0] = before
        contexts.update([index] if is_lazy else [index, before])

    stream = SimpleNamespace(from_external=lambda _: nullcontext())
    cuda = SimpleNamespace(Device=lambda index: select(index, False), Stream=stream)
    monkeypatch.setitem(sys.modules, "cupy", SimpleNamespace(cuda=cuda))
    monkeypatch.setattr(torch.cuda, "device", lambda device: select(device.index, True))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda _: None)
    monkeypatch.setattr(launch, "_compile", lambda *_: lambda *_: launched_on.extend(current))
    with launch.kernel("step", SimpleNamespace(device=torch.device("cuda", 1), dtype=None)) as run:
        run(1)
    assert (launched_on, current, contexts) == ([1], [0], {1})


@pytest.mark.parametrize("has_free_matrix", [False, True])
def test_cudnn_s_warning_about_our_copies_is_not_shown(has_free_matrix):
    """A warning from C++ names the Python code that made the call."""
    callers = []

    def note(frame, event, function):
        if event == "c_call" and function is torch.gru:
            callers.append(frame.f_globals["__name__"])

    model = loops.Model(nn.GRU(4, 8, 2, batch_first=True))
    model.spare = nn.Parameter(torch.eye(2)) if has_free_matrix else None
    optimizer = KFAC(model, kernels=False)
    sys.setprofile(note)
    try:
        model(loops.batch(0))
    finally:
        sys.setprofile(None)
    optimizer.zero_grad()
    text = "RNN module weights are not part of single contiguous chunk of memory."
    with warnings.catch_warnings(record=True, action="always") as shown:
        runpy.run_module(stock.__name__)  # pytest has dropped the filter since the import.
        for module in (callers[-1], "torch.nn.modules.rnn"):
            warnings.warn_explicit(text, UserWarning, module, 1, module)
    assert [own.filename for own in shown if own.category is UserWarning] == [module]


def test_gpus_are_told_apart_by_more_than_their_index(monkeypatch):
    def place(uuid, *indices):
        properties = SimpleNamespace(uuid=uuid)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
        tensors = [SimpleNamespace(device=torch.device("cuda", index)) for index in indices]
        return _routes._place(tensors, "NCCL")

    on_cpu = _routes._place([torch.ones(1)], "NCCL")
    assert not _routes._obstacle([place("a", 0, 0), place("b", 0)])
    assert "share a GPU" in _routes._obstacle([place("a", 0), place("b", 1), place("a", 1)])
    assert "several devices" in _routes._obstacle([place("a", 0), place("b", 1, 2)])
    assert "kinds of device" in _routes._obstacle([place("a", 0), on_cpu])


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
