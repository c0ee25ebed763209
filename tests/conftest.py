import gc
from pathlib import Path

import pytest
import torch

from kfac_gru.kernels.cpu import library

from .kernels import emulated

torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption("--library", type=Path, help="test this build of the CPU kernels alone")
    parser.addoption("--emulator", help="the command that runs tests/kernels/guest.c for it")
    parser.addoption("--no-skips", action="store_true", help="fail a test that is skipped")
    parser.addoption("--at-once", action="store_true", help="print each failure as it happens")


class AtOnce:
    """A run that is killed never comes to pytest's own report."""

    def __init__(self, config):
        self.config = config

    def pytest_runtest_logreport(self, report):
        if report.failed:
            terminal = self.config.get_terminal_writer()
            terminal.line(f"\nFAILED {report.nodeid}\n{report.longreprtext}")
            terminal.flush()


def pytest_configure(config):
    if config.getoption("at_once"):
        config.pluginmanager.register(AtOnce(config))
    if path := config.getoption("library"):
        library.builds = lambda: {"chosen": path.resolve()}
    if command := config.getoption("emulator"):
        loaded = library.Library(emulated.Library([*command.split(), path.resolve()]), "chosen")
        library.load = lambda: loaded


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and item.config.getoption("no_skips"):
        report.outcome, report.longrepr = "failed", f"it may not be skipped: {report.longrepr[2]}"
    return report


def pytest_collection_finish():
    gc.freeze()  # Else each search for a parameter's owner walks all of torch's objects.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param
