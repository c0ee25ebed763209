"""Training on a pretended device, whose tensors hold real values and never mix with the host's."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

from kfac_gru import KFAC
from kfac_gru.kernels.cuda import launch

from .. import loops
from ..test_products import MODELS

DEVICE, aten = torch.device("meta"), torch.ops.aten
TRANSFERS = (aten.copy_, aten._to_copy, aten.index, aten.index_put_, aten._index_put_impl_)


class Remote(torch.Tensor):
    is_meta = False
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        layout = {"strides": values.stride(), "storage_offset": values.storage_offset()}
        own = cls._make_wrapper_subclass(
            cls, values.shape, **layout, dtype=values.dtype, device=DEVICE
        )
        own.held = values
        return own

    def tolist(self):
        return self.cpu().tolist()

    # torch would make true meta tensors of a list or a number here, which hold no values.
    def __getitem__(self, index):
        return super().__getitem__(torch.tensor(index) if isinstance(index, list) else index)

    def __setitem__(self, index, value):
        super().__setitem__(index, value if torch.is_tensor(value) else self.new_full((), value))

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        raise AssertionError(f"{func} ran outside the simulation")


def waits_on_a_gpu(func, args, kwargs, tensors):
    """A copy from the host waits unless told not to. So do masks, and checked factorizations."""
    if any(not isinstance(tensor, Remote) and tensor.dim() for tensor in tensors):
        return not (kwargs.get("non_blocking") or args[-1] is True)
    if func is aten.index.Tensor:
        return any(tensor.dtype == torch.bool for tensor in tensors)
    is_checked = "linalg" in func.name() and "norm" not in func.name()
    return is_checked or torch.Tag.dynamic_output_shape in func.tags


class Device(TorchDispatchMode):
    """Counts how often the host reads from the device, and how often a GPU would be waited for."""

    reads = waits = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        tensors = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor)]
        is_remote = any(isinstance(tensor, Remote) for tensor in tensors)
        if is_remote and func.overloadpacket not in TRANSFERS:
            assert all(isinstance(t, Remote) or not t.dim() for t in tensors), (
                f"{func} mixes devices"
            )
        stays = is_remote if kwargs.get("device") is None else kwargs["device"] == DEVICE
        stays = isinstance(args[0], Remote) if func.overloadpacket is aten.copy_ else stays
        plain, named = tree_map_only(Remote, lambda tensor: tensor.held, (args, kwargs))
        result = func(*plain, **named | ({"device": "cpu"} if "device" in named else {}))
        is_read = is_remote and (not stays or isinstance(result, bool | int | float))
        self.reads += is_read
        self.waits += is_read or (stays and waits_on_a_gpu(func, args, kwargs, tensors))
        if not stays:
            return result
        wrapped = tree_map_only(torch.Tensor, Remote, result)
        if func.is_view or func._schema.is_mutable:
            return return_and_correct_aliasing(func, args, kwargs, wrapped)
        return wrapped


@pytest.mark.parametrize("build", [loops.Model, MODELS["own matrices"], MODELS["wired"]])
def test_it_trains_there_as_here_and_an_ordinary_step_reads_nothing(build, monkeypatch):
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    settings = {"factor_interval": 2, "inverse_interval": 4, "sample_rows": 16}
    expected = loops.trained(kind=build, steps=4, **settings)
    model = loops.new_model(build)
    with Device() as device:
        model.to(DEVICE)
        optimizer = KFAC(model, **settings)
        loops.run(model, optimizer, range(3))
        before = device.reads
        loops.run(model, optimizer, [3])
        assert device.reads == before > 0
        weights = [parameter.detach().cpu() for parameter in model.parameters()]
    torch.testing.assert_close(weights, list(expected.parameters()))


@pytest.mark.parametrize("recipe", ["default", "natural"])
def test_a_step_with_roots_waits_twice(recipe, monkeypatch):
    """Once for the factors' diagonals, and once to check the roots."""
    monkeypatch.setattr(torch.__future__, "_overwrite_module_params_on_conversion", True)
    monkeypatch.setattr(Remote, "is_cuda", True)
    monkeypatch.setattr(launch, "serves", lambda _: False)
    model, x = loops.new_model(), loops.batch(0)
    settings = {"factor_interval": 1, "inverse_interval": 1, "sample_rows": 16}
    with Device() as device:
        model, x = model.to(DEVICE), x.to(DEVICE)
        optimizer = KFAC(model, recipe=recipe, method="products", **settings)
        for _ in range(2):
            before = device.waits
            model(x).square().mean().backward()
            optimizer.step()
    assert device.waits - before == 2


def test_a_mix_is_noticed():
    with Device(), pytest.raises(AssertionError, match="mixes devices"):
        torch.ones(2).to(DEVICE) + torch.ones(2)
