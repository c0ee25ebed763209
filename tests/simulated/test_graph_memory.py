"""What a CUDA graph would hold: every storage that the captured step reads or writes."""

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from kfac_gru import KFAC, _base, _optimizer
from kfac_gru._capture import recorder
from kfac_gru._step import engine, gradients

from ..kernels import host


class Older(TorchDispatchMode):
    """Notes the storages that operations use and that were there before."""

    def __init__(self):
        super().__init__()
        self.used, self.made = {}, []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        made = {tensor.untyped_storage()._cdata for tensor in self.made}
        for tensor in tree_leaves((args, kwargs)):
            if isinstance(tensor, torch.Tensor) and tensor.dim():
                storage = tensor.untyped_storage()
                if storage._cdata not in made:
                    self.used[storage._cdata] = StorageWeakRef(storage)
        result = func(*args, **(kwargs or {}))
        fresh = (t for t in tree_leaves(result) if isinstance(t, torch.Tensor))
        self.made += [t for t in fresh if t.untyped_storage()._cdata not in self.used]
        return result


class Wide(nn.Module):
    """The rank of its roots follows the batch. One matrix gets its block by its use."""

    def __init__(self):
        super().__init__()
        self.layer, self.own = nn.Linear(170, 4), nn.Parameter(torch.randn(4, 3))

    def forward(self, x):
        return self.layer(x) @ self.own


def backward(model, optimizer, rows):
    optimizer.zero_grad(set_to_none=False)
    model(torch.randn(rows, 170)).square().mean().backward()


def captured_step(optimizer, monkeypatch):
    with monkeypatch.context() as patch, Older() as mode:
        patch.setattr(gradients, "_is_free_to_read", lambda _: False)
        for module in (engine, _base, _optimizer, recorder):
            patch.setattr(module, "in_graph_capture", lambda: True)
        optimizer.step()
    return mode.used


def warmed_up(**settings):
    model = Wide()
    optimizer = KFAC(model, capturable=True, **settings)
    for _ in range(2):
        backward(model, optimizer, 256)
        optimizer.step()
    backward(model, optimizer, 256)
    return model, optimizer


@pytest.mark.parametrize("settings", [{}, {"kernels": False}, {"precondition_bias": False}])
def test_eager_steps_on_other_batches_leave_it_all_in_use(settings, monkeypatch, tmp_path_factory):
    host.install(monkeypatch, tmp_path_factory.getbasetemp())
    model, optimizer = warmed_up(**settings)
    held = captured_step(optimizer, monkeypatch)
    for rows in (255, 900, 20):
        backward(model, optimizer, rows)
        optimizer.step()
    assert held
    assert not any(storage.expired() for storage in held.values())
    backward(model, optimizer, 256)
    assert captured_step(optimizer, monkeypatch).keys() == held.keys()


@pytest.mark.parametrize("change", ["load", "move"])
def test_state_that_is_replaced_raises_once_and_frees_nothing(change, monkeypatch):
    model, optimizer = warmed_up(kernels=False)
    held = captured_step(optimizer, monkeypatch)
    model.own.data = model.own.data.clone() if change == "move" else model.own.data
    with pytest.raises(RuntimeError, match="capture a new graph"):
        optimizer.step() if change == "move" else optimizer.load_state_dict(optimizer.state_dict())
    optimizer.step()
    assert not any(storage.expired() for storage in held.values())
