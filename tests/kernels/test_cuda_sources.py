"""The CUDA kernels against their torch twins: on a GPU, and everywhere through a host build."""

import ctypes
import sys
from importlib import metadata
from pathlib import Path

import pytest
import torch

from kfac_gru.kernels import WeightType, get_g, unpack_reserve_space
from kfac_gru.kernels.cuda import launch as _launch

from ..cases import Case, assert_factors, assert_near, paths
from ..fake_cudnn import FakeCudnn, as_bytes

pytestmark = pytest.mark.filterwarnings("error:the CUDA kernel")


@pytest.mark.parametrize("dtype", _launch.DTYPES)
@pytest.mark.parametrize("select", [None, [6, 0, 3], []])
def test_unpack_reads_the_documented_slots(use_kernels, dtype, select):
    layers, directions, rows, hidden = 3, 2, 7, 5
    slots = torch.randn(layers, directions, rows, 6, hidden).to(dtype)
    reserve = as_bytes(slots, inner=torch.randn(layers - 1, rows, directions * hidden).to(dtype))
    index = None if select is None else torch.tensor(select, dtype=torch.int64)
    place = {"layers": layers, "directions": directions, "layer": 1, "direction": 1}
    twin = unpack_reserve_space(reserve, dtype, rows, hidden, **place, select=index)
    reserve = reserve.to(use_kernels())
    kernel = unpack_reserve_space(reserve, dtype, rows, hidden, **place, select=index)
    expected = slots[1, 1] if select is None else slots[1, 1][index]
    for gates in (twin, kernel):
        assert torch.equal(torch.stack(gates, 1).cpu(), expected[:, [0, 1, 3]])


@pytest.mark.parametrize("dtype", _launch.DTYPES)
@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("through_time", [False, True])
def test_get_g_equals_its_twin(use_kernels, dtype, reverse, through_time):
    sizes, hidden = [4, 4, 3, 1], 7
    values = torch.rand(6, sum(sizes), hidden).to(dtype)
    values[1, :, 0] = 1  # A saturated update gate.
    weight, dh_n = torch.randn(3 * hidden, hidden).to(dtype), torch.randn(4, hidden).to(dtype)

    def run(device):
        *gates, h_prev, dy = values.to(device)
        options = {"dh_n": dh_n.to(device), "reverse": reverse, "through_time": through_time}
        return get_g(gates, h_prev, dy, weight.to(device), sizes, **options)

    twin = run("cpu")
    for name, g in run(use_kernels()).items():
        assert_near(g, twin[name], 1e-13 if dtype == torch.float64 else 1e-5, name)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_widens_exactly(use_kernels, dtype):
    device = use_kernels()
    dy = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(dtype).view(-1, 1).to(device)
    zero = torch.zeros_like(dy)  # With these gates, g_Wh is dy itself.
    g = get_g([zero] * 4, zero, dy, zero[:3], [len(dy)], through_time=False)[WeightType.Wh]
    torch.testing.assert_close(g, dy.float(), rtol=0, atol=1.2e-38, equal_nan=True)


@pytest.mark.gpu
def test_kernels_run_on_the_current_stream():
    pytest.importorskip("cupy")
    slots = torch.zeros(1, 1, 64, 6, 32, device="cuda")
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(10**8)
        slots.fill_(1)
        r, _, _ = unpack_reserve_space(slots.flatten().view(torch.uint8), torch.float32, 64, 32)
        assert r.eq(1).all()


@pytest.mark.parametrize("device", ["cpu"])
@pytest.mark.parametrize("seed", range(4))
def test_the_gates_path_through_the_host_build(use_kernels, seed):
    use_kernels()
    case = Case("gru", seed)
    with FakeCudnn():
        optimizer, _ = case.capture(capture="gates")
    assert paths(optimizer) == {"gates"}
    assert_factors(optimizer, case.oracle()[2])


@pytest.mark.parametrize("dtype", _launch.DTYPES)
@pytest.mark.parametrize("name", sorted(f.stem for f in Path(_launch.__file__).parent.glob("*.cu")))
def test_nvrtc_compiles_the_source(name, dtype):
    """NVRTC is the compiler that CuPy calls. It needs no GPU."""
    try:
        files = {file.name: file.locate() for file in metadata.files("nvidia-cuda-nvrtc")}
    except metadata.PackageNotFoundError:
        pytest.skip("needs the nvidia-cuda-nvrtc package")
    ctypes.CDLL(next(str(f) for n, f in files.items() if n.startswith("libnvrtc-builtins.so")))
    nvrtc = ctypes.CDLL(next(str(f) for n, f in files.items() if n.startswith("libnvrtc.so")))
    program, size = ctypes.c_void_p(), ctypes.c_size_t()
    source = _launch.source(name, dtype).encode()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernel.cu", 0, None, None) == 0
    status = nvrtc.nvrtcCompileProgram(program, 1, (ctypes.c_char_p * 1)(b"-arch=sm_90"))

    def fetch(part):
        getattr(nvrtc, f"nvrtcGet{part}Size")(program, ctypes.byref(size))
        buffer = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{part}")(program, buffer)
        return buffer.value.decode()

    assert (status, fetch("ProgramLog")) == (0, "")
    assert f".entry {name}(" in fetch("PTX")


def test_a_cupy_that_cannot_work_gives_way_to_the_twins(monkeypatch, tmp_path):
    (tmp_path / "cupy.py").write_text("raise ImportError('made for another CUDA')")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "cupy", raising=False)
    with pytest.warns(match="made for another CUDA.*torch twins"):
        assert not _launch._cupy_works.__wrapped__(torch.device("cuda", 0))
