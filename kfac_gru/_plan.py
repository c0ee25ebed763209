"""Decide which parameters of a model get Kronecker blocks, and why the others do not."""

import warnings
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from . import _torch
from ._capture.base import Capture, join
from ._capture.recorder import Recorder
from ._curvature.block import Site
from ._discovery import find_models
from ._layers import capture_type
from ._settings import Settings

Exclusion = str | nn.Module | type
_Held = dict[str, nn.Parameter | None]


@dataclass(frozen=True)
class Scope:
    """Where the layers are.

    Attributes:
        model: the one that the user gave, if any.
        search: whether to look for the layers that own the parameters instead.
    """

    model: nn.Module | None
    exclude: tuple[Exclusion, ...]
    search: bool

    @staticmethod
    def of(model: nn.Module | None, exclude: Exclusion | Iterable[Exclusion]) -> "Scope":
        """Search if there is no model, or if it is a mere container with no layer."""
        exclude = (exclude,) if isinstance(exclude, Exclusion) else tuple(exclude)
        exclude = tuple(_unwrap(item) if isinstance(item, nn.Module) else item for item in exclude)
        model = None if model is None else _unwrap(model)
        modules = () if model is None else model.modules()
        has_layers = any(capture_type(m) or isinstance(m, torch.jit.ScriptModule) for m in modules)
        return Scope(model, exclude, not has_layers)


@dataclass
class Plan:
    """The captures of a model's layers, for one list of parameters. A change makes a new plan.

    Attributes:
        parameters: those in the optimizer's groups.
        names: of these and of the model's other parameters.
        reasons: for a parameter, why it has no block if it turns out to have none.
    """

    scope: Scope
    parameters: list[Tensor] = field(default_factory=list)
    modules: dict[nn.Module, str] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    reasons: dict[Tensor, str] = field(default_factory=dict)
    captures: dict[nn.Module, Capture] = field(default_factory=dict)
    _shapes: list[tuple[int, torch.Size]] | None = None
    _models: list[nn.Module] = field(default_factory=list)
    _excluded: set[nn.Module] = field(default_factory=set)
    _held: dict[nn.Module, _Held] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _shapes=[(id(p), p.shape) for p in state["parameters"]])

    @property
    def sites(self) -> list[Site]:
        return [site for capture in self.captures.values() for site in capture.sites]

    def fits(self, parameters: Sequence[Tensor]) -> bool:
        """Tell whether the groups are as planned, and each layer holds its trained parameters."""
        if self._shapes is None or self._shapes != [(id(p), p.shape) for p in parameters]:
            return False
        for module, held in self._held.items():
            if not _holds(module, held):
                # Weight dropout swaps in a tensor at every call, and that one is not trained.
                now, then = (
                    {(k, id(p)) for k, p in d.items()}
                    for d in (_torch.own_parameters(module), held)
                )
                if {address for _, address in now ^ then} & {*map(id, parameters)}:
                    return False
        return True

    def revised(self, parameters: Sequence[Tensor], recorder: Recorder, recipe: Settings) -> "Plan":
        """Plan for ``parameters``. Under the same recipe, an unchanged layer keeps its capture."""
        scope, first = self.scope, not self.names
        plan = Plan(scope, list(parameters), _models=self._models, _excluded=set(self._excluded))
        if not scope.search:
            plan._models = [] if scope.model is None else [scope.model]
        elif not self.names.keys() >= set(parameters):
            plan._models = find_models(parameters)
        for index, model in enumerate(plan._models):
            for path, module in _named_modules(model, str(index) * (len(plan._models) > 1)):
                plan.modules.setdefault(module, path)
                if any(_matches(item, path, module) for item in scope.exclude):
                    plan._excluded.add(module)
        free = plan._name(recipe)
        plan._shapes = [(id(p), p.shape) for p in parameters]
        current, recorder.recipe = recorder.recipe, recipe
        try:
            plan._declare(free, self if recipe is current else Plan(scope), recorder)
        finally:
            recorder.recipe = current
        if first:
            plan._check_coverage()
        return plan

    def _name(self, recipe: Settings) -> set[Tensor]:
        """Name all parameters, refuse the impossible, and return those that may get a block."""
        excluded = {parameter for module in self._excluded for parameter in module.parameters()}
        for module, path in self.modules.items():
            if isinstance(module, nn.DataParallel):
                raise TypeError("nn.DataParallel hides its replicas: use DistributedDataParallel")
            for name, parameter in module.named_parameters(path, recurse=False):
                self.names.setdefault(parameter, name)
                reason = "excluded" if parameter in excluded else _reason(module, name, recipe)
                self.reasons.setdefault(parameter, reason)
        for tensor in self.parameters:
            self.names.setdefault(tensor, f"(parameter {len(self.names)})")
        for tensor, name in self.names.items():
            if nn.parameter.is_lazy(tensor):
                raise ValueError(f"{name} is lazy: run one forward pass before the optimizer")
        for tensor, name in ((tensor, self.names[tensor]) for tensor in self.parameters):
            if tensor.is_complex():
                raise TypeError(f"{name} is complex; store it as real pairs")
            if _torch.is_sharded(tensor):
                raise TypeError(
                    f"{name} is sharded (FSDP or tensor parallelism), but K-FAC needs whole "
                    "matrices on every rank: use DistributedDataParallel, or comm= with MPI"
                )
        return {p for p in self.names if p not in excluded and p.numel()}

    def _declare(self, free: set[Tensor], last: "Plan", recorder: Recorder) -> None:
        layers = [module for module in self.modules if capture_type(module)]
        self._held = {
            part: dict(_torch.own_parameters(part)) for m in layers for part in m.modules()
        }
        before = dict(last._shapes or ())
        resized = {key for key, shape in self._shapes or () if before.get(key, shape) != shape}
        kept = {
            module: capture
            for module, capture in last.captures.items()
            if self.modules.get(module) == last.modules[module]
            and all(_holds(part, last._held.get(part, {})) for part in module.modules())
            and resized.isdisjoint(map(id, module.parameters()))
        }
        for block in (b for c in kept.values() for site in c.sites for b in site.blocks):
            free -= {block.weight, block.bias}
        # A table that is tied to a head goes to the head, whose gradient is dense.
        if recorder.recipe._needs.orderless:
            layers.sort(key=self.modules.__getitem__)
        for module in sorted(layers, key=lambda module: isinstance(module, nn.Embedding)):
            kind = capture_type(module)
            assert kind is not None
            capture = kept.get(module) or kind(module, self.modules[module], recorder, free)
            if capture.sites:
                self.captures[module] = capture

    def _check_coverage(self) -> None:
        named = [pair for model in self._models for pair in _named_modules(model)]
        named += [(path, module) for module, path in self.modules.items()]
        for item in self.scope.exclude:
            if not any(_matches(item, *pair) for pair in named):
                paths = ", ".join(repr(path) for path in self.modules.values() if path)
                raise ValueError(f"exclude has {item!r}, but the model's modules are {paths}")
        if self.scope.search and not self._held and any(p.dim() > 1 for p in self.parameters):
            warnings.warn(
                "no recurrent, linear, convolutional or embedding layer, and no attention, was "
                "found that owns these parameters, so none is preconditioned. If there are such "
                "layers, pass the module that holds them: KFAC(model)",
                stacklevel=2,
            )


def _holds(module: nn.Module, held: _Held) -> bool:
    now = _torch.own_parameters(module)
    return now.keys() == held.keys() and [*map(id, now.values())] == [*map(id, held.values())]


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel | _torch.CompiledModule)


def _unwrap(module: nn.Module) -> nn.Module:
    return _unwrap(next(module.children())) if _is_wrapper(module) else module


def _named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Walk a model. Names leave out the wrappers of DDP and ``torch.compile``."""
    yield path, module
    for name, child in module.named_children():
        yield from _named_modules(child, path if _is_wrapper(module) else join(path, name))


def _matches(item: Exclusion, path: str, module: nn.Module) -> bool:
    return isinstance(module, item) if isinstance(item, type) else item in (path, module)


def _reason(module: nn.Module, name: str, recipe: Settings) -> str:
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "reparametrized weight"
    if capture_type(module) is None:
        return f"no block for {type(module).__name__}"
    if isinstance(module, nn.MultiheadAttention) and not recipe._needs.serves("attention"):
        return "this rule has no block for attention"
    if name.rpartition(".")[2].removeprefix("in_proj_").startswith("bias"):
        return "its weight is reparametrized, shared or absent"
    return "not a plain weight of its layer"
