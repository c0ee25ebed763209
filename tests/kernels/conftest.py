import ctypes
import shutil

import pytest

from kfac_gru._capture import fused
from kfac_gru.kernels.cpu import library

from . import host


def pytest_generate_tests(metafunc):
    if "instruction_set" in metafunc.fixturenames:
        metafunc.parametrize("instruction_set", list(library.builds()), indirect=True)


@pytest.fixture
def instruction_set(request, monkeypatch):
    """Each build that this processor runs. One that is missing is a failure."""
    if request.config.getoption("emulator"):
        return request.param
    loaded = library.Library(ctypes.CDLL(str(library.builds()[request.param])), request.param)
    monkeypatch.setattr(library, "load", lambda: loaded)
    return request.param


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    return tmp_path_factory.mktemp("host")


@pytest.fixture
def use_kernels(device, monkeypatch, build_folder):
    """A function that switches from the twins to the CUDA sources, and returns their device."""
    if device == "cuda":
        pytest.importorskip("cupy")
    elif not shutil.which("c++"):
        pytest.skip("the host build needs a C++ compiler")

    def switch():
        if device == "cpu":
            host.install(monkeypatch, build_folder)
        return device

    return switch


@pytest.fixture
def small_steps_on_kernels(monkeypatch):
    """Send single time steps to the kernels even where torch would be faster."""
    monkeypatch.setattr(fused, "_LEAST_WEIGHTS", 0)
