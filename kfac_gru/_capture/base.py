"""What a kind of layer must provide, and how it declares its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from .. import _torch
from .._curvature.block import Arrangement, Kind
from .._curvature.site import Site
from .compiled import Traceable, tap_whole
from .forms import Form, Matrix, row_counts
from .origin import routes, unmasked
from .override import StandIn
from .recorder import Reader, Recorder


class Capture(ABC):
    """Stands in for the one torch function through which a module applies its weights.

    Args:
        free: the parameters that have no block yet. Those that get one here are removed.

    Attributes:
        is_whole: whether all its matrices have blocks. If not, a call may show their parameters.
    """

    rank: ClassVar[int] = 0
    modules: ClassVar[tuple[type[nn.Module], ...]]

    def __init__(self, module: nn.Module, name: str, recorder: Recorder, free: set[Tensor]) -> None:
        self.recorder = recorder
        self.sites: list[Site] = []
        self.is_whole = True
        self._site_of: dict[Tensor, Site] = {}
        self.declare(module, name, free)

    @classmethod
    def accepts(cls, module: nn.Module) -> bool:
        """Tell whether a module is of this kind."""
        return isinstance(module, cls.modules)

    @classmethod
    def is_stock(cls, module: nn.Module) -> bool:
        """Tell whether a module's ``forward`` is torch's own for this kind."""
        return any(type(module).forward is kind.forward for kind in cls.modules)

    @property
    def function(self) -> Callable[..., Any]:
        """The function to stand in for, unless the kind has a :attr:`stand_in` of its own."""
        raise NotImplementedError

    @abstractmethod
    def declare(self, module: Any, name: str, free: set[Tensor]) -> None:
        """Call :meth:`add_site` for each of the module's sites."""

    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Return what :attr:`function` returns, tapped for the backward pass."""
        raise NotImplementedError

    @property
    def stand_in(self) -> StandIn:
        return self.replace

    def replace(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what is to run in the place of a function that the module calls."""
        return self.call if function is self.function else function

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        # A graph break is too dear for a weight that may never be found.
        return bool(self.sites) or not torch.compiler.is_compiling()

    def around(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        return call()

    def traceable(self, module: Any) -> Traceable | None:
        """Return a form for ``torch.compile``: that takes a stock layer with a plain reader."""
        is_plain = self.sites and self.is_stock(module)
        read = self.plain_reader(module, self.sites[0]) if is_plain else None
        if read is None:
            return None
        return Traceable(tap_whole, {0: partial(self.recorder.read_now, self.sites[0], read)})

    def plain_reader(self, module: Any, site: Site) -> Reader | None:
        """Return what takes ``([input], [gradient])`` of the stock layer, if the kind can."""
        return None

    def sites_of(
        self, kind: Kind, matrices: Sequence[Matrix], tensors: Mapping[str, Tensor | None]
    ) -> list[Site]:
        """Find the trained sites by the ``tensors`` that a call really uses, which may add some."""
        sites: dict[Site | None, None] = {}
        for matrix in matrices:
            weight = tensors.get(matrix.weight)
            if not isinstance(weight, Tensor):
                continue
            if weight in self._site_of or not self.recorder.recipe._is_default:
                sites[self._site_of.get(unmasked(weight))] = None
                continue
            for route in (route for route in routes(weight) if not route.moves):
                if (site := self._site_of.get(route.parameter)) is None:
                    arrangement = Arrangement.stacked(route.parameter, len(matrix.gates))
                    bias, counts = tensors.get(matrix.bias or ""), row_counts(matrices)
                    form = Form(kind, matrix, counts, bias, arrangement, route.scale)
                    site = self._found(route.parameter, form)
                sites[site] = None
        return [site for site in sites if site and self.recorder.trained_weight(site) is not None]

    def _found(self, weight: Tensor, form: Form) -> Site | None:
        """Return the site of a parameter from which one of this layer's weights is computed."""
        catalog = self.recorder.catalog
        if catalog.may_find(weight):
            return catalog.discover(weight, form)
        known, site = catalog.found.get(weight, (form, None))
        parts = attrgetter("kind", "matrix", "counts", "arrangement")
        return site if parts(known) == parts(form) else None

    def add_site(
        self,
        module: nn.Module,
        site: Site,
        kind: Kind,
        matrices: Sequence[Matrix],
        free: set[Tensor],
        suffix: str = "",
    ) -> None:
        """Give ``site`` a block for each of ``matrices`` that is a plain, free parameter."""

        def claim(name: str | None) -> Tensor | None:
            is_pruned = recipe._is_default and f"{name}{suffix}_mask" in buffers
            parameter = _torch.own_parameters(module).get(f"{name}{suffix}" + "_orig" * is_pruned)
            if parameter not in free or parameter.is_complex():
                return None
            free.remove(parameter)
            return parameter

        recipe, buffers = self.recorder.recipe, dict(module.named_buffers(recurse=False))

        counts = row_counts(matrices)
        for matrix in matrices:
            if (weight := claim(matrix.weight)) is None:
                self.is_whole &= matrix.weight == "weight_hr" and not getattr(
                    module, "proj_size", 0
                )
                continue
            arrangement = Arrangement.stacked(weight, len(matrix.gates))
            form = Form(kind, matrix, counts, claim(matrix.bias), arrangement)
            form.add_block(site, weight, recipe, self.recorder.kernels)
            self._site_of[weight] = site
        if site.blocks:
            self.sites.append(site)
