"""The three capture paths, on cuDNN where there is a GPU and on its stand-in everywhere."""

import warnings
import weakref
from contextlib import nullcontext

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from kfac_gru import KFAC
from kfac_gru import nn as variants
from kfac_gru._capture import cudnn

from .cases import Case, assert_factors, paths
from .fake_cudnn import FakeCudnn, as_bytes
from .record_reserve import HIDDEN

pytestmark = pytest.mark.filterwarnings("error:cuDNN's reserve")


@pytest.fixture
def on_cudnn(device):
    with FakeCudnn() if device == "cpu" else nullcontext():
        yield device


def draw(seed, device, dtype=torch.float64, hidden=37, **options):
    # cuDNN keeps a random state of its own, so the oracle cannot know its dropout masks.
    return Case("gru", seed, hidden=hidden, dropout=device == "cpu", **options).to(device, dtype)


@pytest.mark.parametrize("path", ["gradients", "gates", "recompute"])
@pytest.mark.parametrize("seed", range(12))
def test_every_path_equals_the_oracle(on_cudnn, path, seed):
    case = draw(seed, on_cudnn)
    optimizer, _ = case.capture(capture=path)
    assert paths(optimizer) == {path}
    assert_factors(optimizer, case.oracle()[2])


@pytest.mark.parametrize("path", ["gradients", "gates"])
@pytest.mark.parametrize(
    ("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.float16, 3e-2), (torch.bfloat16, 0.15)]
)
def test_narrow_types(on_cudnn, path, dtype, tolerance):
    case = draw(3, on_cudnn, dtype)
    case.layer.dropout = 0.0
    optimizer, _ = case.capture(capture=path)
    assert paths(optimizer) == {path}
    assert_factors(optimizer, case.oracle()[2], tolerance)


@pytest.mark.parametrize("path", ["gradients", "gates"])
@pytest.mark.parametrize("hidden", HIDDEN[1:])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-2), (torch.float16, 3e-2)])
def test_the_widths_at_which_cudnn_changes_its_algorithm(on_cudnn, path, hidden, dtype, tolerance):
    case = draw(3, on_cudnn, hidden=hidden, form="padded")
    case.layer = torch.nn.GRU(3, hidden, bidirectional=case.layer.bidirectional)
    case.initial = [case.initial[0][: 1 + case.layer.bidirectional]]
    optimizer, _ = case.to(on_cudnn, dtype).capture(capture=path)
    assert paths(optimizer) == {path}
    assert_factors(optimizer, case.oracle()[2], tolerance)


@pytest.mark.parametrize("form", ["padded", "unsorted"])
def test_paths_read_the_same_sample(on_cudnn, form):
    case = draw(5, on_cudnn, batch=16, form=form)
    expected = case.capture(capture="recompute", sample_rows=9)[0].factors()
    for path in ("gradients", "gates"):
        optimizer, _ = case.capture(capture=path, sample_rows=9)
        assert paths(optimizer) == {path}
        torch.testing.assert_close(optimizer.factors(), expected)
        del optimizer  # Of two optimizers on one layer, only the older reaches the buffer.


def test_the_fastest_valid_path_is_chosen(on_cudnn):
    case = draw(1, on_cudnn)
    assert paths(case.capture()[0]) == {"gradients"}
    assert paths(case.capture(recipe="lbann")[0]) == {"gates"}
    retained, _ = case.capture(retain_graph=True)
    assert paths(retained) == {"gates"}
    assert_factors(retained, case.oracle()[2])


def test_saved_tensor_hooks_mean_recompute(on_cudnn):
    layer = torch.nn.GRU(3, 4).to(on_cudnn)
    optimizer = KFAC(layer)
    x = torch.randn(5, 2, 3, device=on_cudnn)
    with torch.autograd.graph.save_on_cpu():
        layer(x)[0].sum().backward()
    assert paths(optimizer) == {"recompute"}
    if on_cudnn == "cuda":
        checkpoint(layer, x, use_reentrant=False)[0].sum().backward()
        assert paths(optimizer) == {"recompute"}


def test_a_default_variant_takes_the_reserve_path(on_cudnn):
    layer = variants.GRU(variants.GRUConfig(3, 4), device=on_cudnn)
    optimizer = KFAC(layer)
    layer(torch.randn(5, 2, 3, device=on_cudnn))[0].sum().backward()
    assert paths(optimizer) == {"gradients"}


CORRUPTIONS = {
    "slots swapped": lambda slots: slots[..., [1, 0, 2, 3, 4, 5], :],
    "rows reordered": lambda slots: slots.roll(1, -3),  # Every bias sum stays right.
    "units reordered": lambda slots: slots.flip(-1),
    "all NaN": lambda slots: slots * torch.nan,
}


@pytest.mark.parametrize("corrupt", CORRUPTIONS.values(), ids=CORRUPTIONS)
@pytest.mark.parametrize("path", ["gradients", "gates"])
def test_a_wrong_layout_warns_once_and_never_reaches_a_factor(on_cudnn, path, corrupt, monkeypatch):
    true_slots = cudnn.reserve_slots

    def wrong_slots(*args, **kwargs):
        return corrupt(true_slots(*args, **kwargs)).contiguous()

    monkeypatch.setattr(cudnn, "reserve_slots", wrong_slots)
    monkeypatch.setattr("kfac_gru.kernels._reserve.reserve_slots", wrong_slots)
    case = draw(2, on_cudnn, form="padded")
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        optimizer, _ = case.capture(capture=path)
        for _ in range(2):
            optimizer.zero_grad()
            case.loss(*case.forward()).backward()
            optimizer.step()
    assert sum("reserve space" in str(warning.message) for warning in caught) == 1
    assert paths(optimizer) == {"recompute"}
    assert_factors(optimizer, case.oracle()[2])


def test_too_small_a_buffer_falls_back():
    case = draw(2, "cpu")
    with FakeCudnn(lambda slots, _: as_bytes(slots)[:64]), pytest.warns(match="reserve space"):
        optimizer, _ = case.capture()
    assert_factors(optimizer, case.oracle()[2])


def test_a_zero_gradient_does_not_vouch_for_a_layout():
    case = draw(2, "cpu", form="padded")
    optimizer = KFAC(case.layer, 0.0, recipe="natural", factor_decay=0.0)
    with FakeCudnn(lambda slots, _: as_bytes(slots.flip(-1))):
        (0 * case.loss(*case.forward())).backward()
        optimizer.step()
        with pytest.warns(match="reserve space"):
            case.loss(*case.forward()).backward()
    optimizer.step()
    assert_factors(optimizer, case.oracle()[2])


def test_a_layout_that_stays_undecided_does_not_silence_the_warning():
    layer = torch.nn.GRU(3, 4)
    optimizer = KFAC(layer)
    with FakeCudnn(lambda slots, _: as_bytes(slots.flip(-1))):
        for _ in range(8):
            (0 * layer(torch.randn(5, 2, 3))[0].sum()).backward()
        with pytest.warns(match="reserve space"):
            layer(torch.randn(5, 7, 3))[0].sum().backward()
    assert paths(optimizer) == {"recompute"}


def test_the_buffer_is_released_while_the_loss_lives():
    layer = torch.nn.GRU(3, 4)
    optimizer = KFAC(layer)
    with FakeCudnn():
        y, _ = layer(torch.randn(5, 2, 3))
    buffer = weakref.ref(y.grad_fn.next_functions[0][0]._saved_result3)
    y.sum().backward()
    assert paths(optimizer) == {"gradients"}
    assert buffer() is None
