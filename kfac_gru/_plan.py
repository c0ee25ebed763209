"""Decide which parameters of a model get Kronecker blocks, and why the others do not."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from ._capture.base import Capture, join
from ._capture.recorder import Recorder
from ._layers import capture_type

Exclusion = str | nn.Module | type


def named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Walk a model. Names leave out the wrappers of DDP and ``torch.compile``."""
    yield path, module
    wrapper = isinstance(module, DistributedDataParallel | torch._dynamo.OptimizedModule)
    for name, child in module.named_children():
        yield from named_modules(child, path if wrapper else join(path, name))


def require_model(model: Any, caller: str) -> None:
    """Refuse what is not a model that can be trained here."""
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"{caller} needs the layers: write {caller}(model), not {caller}(model.parameters()); "
            "to train only some parameters, add params="
        )
    for path, module in named_modules(model):
        if isinstance(module, nn.DataParallel):
            raise TypeError("nn.DataParallel hides its replicas: use DistributedDataParallel")
        for name, parameter in module.named_parameters(path, recurse=False):
            if nn.parameter.is_lazy(parameter):
                raise ValueError(f"{name} is lazy: run one forward pass before {caller}(model)")


class Plan:
    """The captures of a model's layers.

    Attributes:
        names: each parameter's name.
        reasons: for a parameter, why it has no block if it turns out to have none.
    """

    def __init__(self, model: nn.Module, exclude: Exclusion | Iterable[Exclusion]) -> None:
        self.model = model
        self.names: dict[Tensor, str] = {}
        self.reasons: dict[Tensor, str] = {}
        self._exclude = [exclude] if isinstance(exclude, Exclusion) else list(exclude)
        self._planned: set[nn.Module] = set()
        for item in self._exclude:
            if not any(_matches(item, *named) for named in named_modules(model)):
                paths = ", ".join(repr(path) for path, _ in named_modules(model) if path)
                raise ValueError(f"exclude has {item!r}, but the model's modules are {paths}")

    def extend(self, recorder: Recorder) -> dict[nn.Module, Capture]:
        """Plan the modules that are new since the last call, and return their captures."""
        excluded = {
            parameter
            for path, module in named_modules(self.model)
            if any(_matches(item, path, module) for item in self._exclude)
            for parameter in module.parameters()
        }
        paths: dict[nn.Module, str] = {}
        for path, module in named_modules(self.model):
            if module not in self._planned:
                paths.setdefault(module, path)
        self._planned.update(paths)
        free: set[Tensor] = set()
        for module, path in paths.items():
            for name, parameter in module.named_parameters(path, recurse=False):
                if parameter not in self.names:
                    self.names[parameter] = name
                    self.reasons[parameter] = _reason(module, name, parameter in excluded)
                    if parameter not in excluded and parameter.numel():
                        free.add(parameter)
        captures = {}
        # A table that is tied to a head goes to the head, whose gradient is dense.
        for module in sorted(paths, key=lambda module: isinstance(module, nn.Embedding)):
            if kind := capture_type(module):
                capture = kind(module, paths[module], recorder, free)
                if capture.sites:
                    captures[module] = capture
        return captures


def _matches(item: Exclusion, path: str, module: nn.Module) -> bool:
    return isinstance(module, item) if isinstance(item, type) else item in (path, module)


def _reason(module: nn.Module, name: str, excluded: bool) -> str:
    if excluded:
        return "excluded"
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "reparametrized weight"
    if capture_type(module) is None:
        return f"no block for {type(module).__name__}"
    if name.rpartition(".")[2].startswith("bias"):
        return "its weight is reparametrized, shared or absent"
    return "not a plain weight of its layer"
