from pathlib import Path

import pytest
import torch

from kfac_gru.kernels.cpu import library

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--library", type=Path, help="test this build of the CPU kernels alone")


def pytest_configure(config):
    if path := config.getoption("library"):
        library.builds = lambda: {"chosen": path.resolve()}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
