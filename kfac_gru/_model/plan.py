"""Decide which parameters of a model get Kronecker blocks, and why the others do not."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from .. import _torch
from .._capture.base import Capture
from .._capture.catalog import Catalog
from .._capture.forms import Findings, is_matrix, join
from .._capture.override import Handler
from .._capture.products import Products
from .._capture.recorder import Recorder
from .._curvature.block import as_real
from .._curvature.site import Site
from .._layers import capture_type
from .._recipe import Recipe
from .discovery import find_models, has_forward

Exclusion = str | nn.Module | type
EXCLUDED = "excluded"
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
        parameters: those in the optimizer's groups, but for lazy ones that have no shape yet.
        names: of these and of the model's other parameters.
        reasons: for a parameter, why it has no block if it turns out to have none.
        seekers: the handlers that look for weights outside a layer's own call, by module.
    """

    scope: Scope
    catalog: Catalog
    findings: Findings = field(default_factory=Findings)
    seekers: dict[nn.Module, list[Handler]] = field(default_factory=dict)
    parameters: list[Tensor] = field(default_factory=list)
    modules: dict[nn.Module, str] = field(default_factory=dict)
    names: dict[Tensor, str] = field(default_factory=dict)
    reasons: dict[Tensor, str] = field(default_factory=dict)
    captures: dict[nn.Module, Capture] = field(default_factory=dict)
    _shapes: list[tuple[int, torch.Size]] | None = None
    _models: list[nn.Module] = field(default_factory=list)
    _excluded: set[nn.Module] = field(default_factory=set)
    _edges: list[tuple[dict[str, Any], str, nn.Module]] = field(default_factory=list)
    _held: dict[nn.Module, _Held] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _shapes=[(id(p), p.shape) for p in state["parameters"]])

    @property
    def sites(self) -> list[Site]:
        declared = [site for capture in self.captures.values() for site in capture.sites]
        found = self.catalog.found | self.catalog.bare
        return declared + [found[weight][1] for weight in self.findings.forms]

    def fits(self, parameters: Sequence[Tensor]) -> bool:
        """Tell whether the groups are as planned, and each layer holds its trained parameters."""
        if self._shapes != [(id(p), p.shape) for p in parameters]:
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

    def is_rewired(self) -> bool:
        """Tell whether a new module has taken an old one's place, and some of its parameters."""
        for children, name, child in self._edges:
            now = children.get(name)
            if now is not child and now is not None and {*inside(child)} & {*inside(now)}:
                return True
        return False

    def revised(
        self,
        parameters: Sequence[Tensor],
        recorder: Recorder,
        recipe: Recipe,
        findings: Findings | None = None,
        search: bool = False,
    ) -> "Plan":
        """Plan for ``parameters``. Under the same recipe, an unchanged layer keeps its capture.

        With ``search``, owners that were once looked up are looked up again.
        """
        scope, first, parameters = self.scope, not self.names, shaped(parameters)
        catalog, excluded = Catalog(recipe, recorder.kernels), set(self._excluded)
        plan = Plan(scope, catalog, parameters=list(parameters), _excluded=excluded)
        if not scope.search:
            plan._models = [] if scope.model is None else [scope.model]
        elif search or not self.names.keys() >= set(parameters):
            plan._models = find_models(parameters)
            if recipe._is_default and scope.model is not None and has_forward(scope.model):
                held = set(scope.model.modules())
                plan._models = [scope.model] if held >= set(plan._models) else plan._models
        else:
            plan._models = self._models
        for index, model in enumerate(plan._models):
            for path, module in _named_modules(model, str(index) * (len(plan._models) > 1)):
                plan.modules.setdefault(module, path)
                if any(_matches(item, path, module) for item in scope.exclude):
                    plan._excluded.add(module)
        plain = (m for m in plan.modules if not isinstance(m, torch.jit.ScriptModule))
        for children in map(_torch.own_children, plain):
            plan._edges += [
                (children, name, own) for name, own in children.items() if own is not None
            ]
        free = plan._name(recipe)
        plan._shapes = [(id(p), p.shape) for p in parameters]
        current, recorder.recipe = recorder.recipe, recipe
        last = self if recipe is current else Plan(scope, catalog)
        try:
            plan._declare(free, last, recorder)
        finally:
            recorder.recipe = current
        if recipe._is_default:
            plan._find(free, findings or self.findings, last.catalog, recorder)
            for weight in last.catalog.new if findings is None else ():
                form, site = last.catalog.found[weight]
                if weight in catalog.free and catalog.trimmed(form) is form:
                    catalog.discover(weight, form, site)
        plan.captures = {m: c for m, c in plan.captures.items() if c.sites}
        if first:
            plan._check_exclusions()
        return plan

    def _name(self, recipe: Recipe) -> set[Tensor]:
        """Name all parameters, refuse the impossible, and return those that may get a block."""
        excluded = {parameter for module in self._excluded for parameter in inside(module)}
        for module, path in self.modules.items():
            for name, parameter in nn.Module.named_parameters(module, path, recurse=False):
                if is_lazy(parameter):
                    continue
                self.names.setdefault(parameter, name)
                reason = _reason(module, name, parameter, recipe)
                self.reasons.setdefault(parameter, EXCLUDED if parameter in excluded else reason)
        for tensor in self.parameters:
            self.names.setdefault(tensor, f"(parameter {len(self.names)})")
        for tensor, name in ((tensor, self.names[tensor]) for tensor in self.parameters):
            if _torch.is_sharded(tensor):
                raise TypeError(
                    f"{name} is sharded (FSDP or tensor parallelism), but K-FAC needs whole "
                    "matrices on every rank: use DistributedDataParallel, or comm= with MPI"
                )
        return {p for p in self.names if p not in excluded and p.numel()}

    def _declare(self, free: set[Tensor], last: "Plan", recorder: Recorder) -> None:
        layers = [m for m in self.modules if capture_type(m) and not any(map(is_lazy, inside(m)))]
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
            and resized.isdisjoint(map(id, inside(module)))
        }
        for block in (b for c in kept.values() for site in c.sites for b in site.blocks):
            free -= {block.weight, block.bias}
        # A table that is tied to a head goes to the head, whose gradient is dense.
        if recorder.recipe._is_default:
            layers.sort(key=self.modules.__getitem__)
        for module in sorted(layers, key=lambda module: isinstance(module, nn.Embedding)):
            kind = capture_type(module)
            assert kind is not None
            capture = kept.get(module) or kind(module, self.modules[module], recorder, free)
            self.captures[module] = capture
            if isinstance(capture.stand_in, Products):
                self.catalog.linear |= {site.blocks[0].weight: site for site in capture.sites}

    def _find(self, free: set[Tensor], known: Findings, last: Catalog, recorder: Recorder) -> None:
        """Build the blocks of the ``known`` forms that still fit, and choose where to look."""
        catalog, forms = self.catalog, {}
        catalog.free = {p: self.names[p] for p in self.parameters if p in free}
        for weight in sorted(known.forms.keys() & catalog.free.keys(), key=self.names.__getitem__):
            form = known.forms[weight]
            before, site = (last.bare if form.is_bare else last.found).get(weight, (None, None))
            fits = as_real(weight).numel() == math.prod(form.arrangement.shape)
            if fits and weight in catalog.free:
                forms[weight] = catalog.trimmed(form)
                is_same = before is forms[weight] and site and site.name == self.names[weight]
                catalog.add(weight, forms[weight], site if is_same else None)
        declared = {b.weight: c for c in self.captures.values() for s in c.sites for b in s.blocks}
        self.findings = Findings(forms, frozenset(known.sought & declared.keys()))

        products: Handler = Products(recorder)
        wanted = {p: products for p in (*forms, *catalog.free) if p.dim() > 1}
        incomplete = [(m, c) for m, c in self.captures.items() if wanted and not c.is_whole]
        self.seekers = {m: [c] for m, c in incomplete if c.stand_in != products.stand_in}
        wanted |= {p: declared[p] for p in self.findings.sought if p not in catalog.linear}
        wanted |= {p: products for p in self.findings.sought if p in catalog.linear}
        for module in filter(_may_multiply, self.modules if wanted else ()):
            own = {wanted[p]: None for p in inside(module) if p in wanted}
            if (capture := self.captures.get(module)) is not None and capture.sites:
                own = {h: None for h in own if h.stand_in != capture.stand_in}
            if own:
                self.seekers.setdefault(module, []).extend(own)

    def _check_exclusions(self) -> None:
        named = [pair for model in self._models for pair in _named_modules(model)]
        named += [(path, module) for module, path in self.modules.items()]
        for item in self.scope.exclude:
            if not any(_matches(item, *pair) for pair in named):
                paths = ", ".join(repr(path) for path in self.modules.values() if path)
                raise ValueError(f"exclude has {item!r}, but the model's modules are {paths}")


def shaped(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Leave out the lazy parameters that still wait for their first batch."""
    return [p for p in parameters if type(p) is nn.Parameter or not is_lazy(p)]


def inside(module: nn.Module) -> Iterator[Tensor]:
    """Yield all parameters of a module, however its class lists them."""
    return (parameter for _, parameter in nn.Module.named_parameters(module))


def _holds(module: nn.Module, held: _Held) -> bool:
    now = _torch.own_parameters(module)
    return now.keys() == held.keys() and [*map(id, now.values())] == [*map(id, held.values())]


def _may_multiply(module: nn.Module) -> bool:
    """Tell whether a module's own code may use a weight in a product. torch's containers do not."""
    if isinstance(module, torch.jit.ScriptModule) or _is_wrapper(module):
        return False
    is_torchs = str(getattr(type(module).forward, "__module__", "")).startswith("torch.nn.modules.")
    return not is_torchs or isinstance(module, nn.Linear)


def _is_wrapper(module: nn.Module) -> bool:
    return isinstance(module, DistributedDataParallel | nn.DataParallel | _torch.CompiledModule)


def _unwrap(module: nn.Module) -> nn.Module:
    return _unwrap(next(module.children())) if _is_wrapper(module) else module


def _named_modules(module: nn.Module, path: str = "") -> Iterator[tuple[str, nn.Module]]:
    """Walk a model. Names leave out the wrappers of data parallelism and ``torch.compile``."""
    yield path, module
    for name, child in module.named_children():
        yield from _named_modules(child, path if _is_wrapper(module) else join(path, name))


def _matches(item: Exclusion, path: str, module: nn.Module) -> bool:
    return isinstance(module, item) if isinstance(item, type) else item in (path, module)


def _reason(module: nn.Module, name: str, parameter: Tensor, recipe: Recipe) -> str:
    if recipe._is_default and is_matrix(parameter):
        return "no product and no dense gradient so far"
    if parameter.is_complex():
        return "complex"
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return "reparametrized weight"
    if capture_type(module) is None:
        return f"no block for {type(module).__name__}"
    if isinstance(module, nn.MultiheadAttention) and not recipe._is_default:
        return "this rule has no block for attention"
    if name.rpartition(".")[2].removeprefix("in_proj_").startswith("bias"):
        return "its weight is reparametrized, shared or absent"
    return "not a plain weight of its layer"
