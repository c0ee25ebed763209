"""The whole reserve path on recorded buffers."""

import pytest
import torch

from .cases import assert_factors, paths
from .fake_cudnn import FakeCudnn
from .record_reserve import FOLDER, rebuild, record

NO_RECORDING = pytest.param("none", marks=pytest.mark.skip("no buffers have been recorded yet"))
TOLERANCE = {"float64": 1e-9, "float32": 1e-2, "float16": 3e-2, "bfloat16": 0.15}


def replay(recording, path):
    case = rebuild(recording)
    with FakeCudnn(lambda _, after_backward: recording["after" if after_backward else "before"]):
        optimizer, _ = case.capture(capture=path)
    assert paths(optimizer) == {path}
    assert_factors(optimizer, case.oracle()[2], TOLERANCE[recording["dtype"]])


@pytest.mark.parametrize("path", ["gradients", "gates"])
@pytest.mark.parametrize("file", sorted(FOLDER.glob("*.pt")) or [NO_RECORDING], ids=str)
def test_buffers_from_a_gpu(file, path):
    replay(torch.load(file, weights_only=True), path)


@pytest.mark.parametrize("path", ["gradients", "gates"])
@pytest.mark.parametrize(("form", "both"), [("padded", False), ("unsorted", True)])
def test_a_recording_of_the_stand_in_replays(form, both, path):
    """This tests the recorder, and says nothing of cuDNN."""
    with FakeCudnn():
        recording = record("float64", form, both, "cpu", 160 if both else 8)
    replay(recording, path)
