"""What a kind of layer must provide, and how it declares its blocks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from torch import Tensor, nn

from .. import _torch
from .._curvature.block import Block, Kind, Side, Site
from .._curvature.cost import is_dense
from .._curvature.factor import Factor
from .compiled import Traceable, tap_whole
from .recorder import Reader, Recorder


class Matrix(NamedTuple):
    """A weight tensor of a layer, and the rows that feed it.

    A capture delivers rows as ``{key: [rows, count, width]}``. ``a`` and ``g`` each give a key, and
    for each gate its place among the ``count``.
    """

    weight: str
    bias: str | None
    gates: tuple[str, ...]
    a: tuple[str, tuple[int, ...]]
    g: tuple[str, tuple[int, ...]]


class Capture(ABC):
    """Stands in for the one torch function through which a module applies its weights.

    Args:
        free: the parameters that have no block yet. Those that get one here are removed.
    """

    rank: ClassVar[int] = 0
    modules: ClassVar[tuple[type[nn.Module], ...]]

    def __init__(self, module: nn.Module, name: str, recorder: Recorder, free: set[Tensor]) -> None:
        self.recorder = recorder
        self.sites: list[Site] = []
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
    @abstractmethod
    def function(self) -> Callable[..., Any]:
        """The function to stand in for."""

    @abstractmethod
    def declare(self, module: Any, name: str, free: set[Tensor]) -> None:
        """Call :meth:`add_site` for each of the module's sites."""

    @abstractmethod
    def call(self, *args: Any, **kwargs: Any) -> Any:
        """Return what :attr:`function` returns, tapped for the backward pass."""

    def stand_in(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Return what is to run in the place of a function that the module calls."""
        return self.call if function is self.function else function

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        return True

    def traceable(self, module: Any) -> Traceable | None:
        """Return a form for ``torch.compile``: that takes a stock layer with a plain reader."""
        read = self.plain_reader(module, self.sites[0]) if self.is_stock(module) else None
        if read is None:
            return None
        return Traceable(tap_whole, {0: partial(self.recorder.read_now, self.sites[0], read)})

    def plain_reader(self, module: Any, site: Site) -> Reader | None:
        """Return what takes ``([input], [gradient])`` of the stock layer, if the kind can."""
        return None

    def site_of(self, weights: Sequence[Tensor | None]) -> Site | None:
        """Find the site by the weights that a call really uses, unless it is frozen."""
        site = next((self._site_of[w] for w in map(_unmasked, weights) if w in self._site_of), None)
        return None if site is None or self.recorder.trained_weight(site) is None else site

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
        counts: dict[str, int] = {}
        for key, index in (side for matrix in matrices for side in (matrix.a, matrix.g)):
            counts[key] = max(counts.get(key, 0), max(index) + 1)

        def claim(name: str | None) -> Tensor | None:
            is_pruned = recipe._needs.serves("pruned") and f"{name}{suffix}_mask" in buffers
            parameter = _torch.own_parameters(module).get(f"{name}{suffix}" + "_orig" * is_pruned)
            if parameter not in free:
                return None
            free.remove(parameter)
            return parameter

        recipe, buffers = self.recorder.recipe, dict(module.named_buffers(recurse=False))

        def side(key: str, index: tuple[int, ...], width: int, **form: Any) -> Side:
            factor = Factor(
                join(site.name, key), counts[key], width, kernels=self.recorder.kernels, **form
            )
            return Side(site.factors.setdefault(key, factor), index)

        for matrix in matrices:
            if (weight := claim(matrix.weight)) is None:
                continue
            bias = claim(matrix.bias)
            outputs, inputs = len(weight) // len(matrix.gates), weight[0].numel()
            if kind == "embedding":
                outputs, inputs = inputs, outputs
            dense = kind != "embedding" and is_dense(recipe, inputs, outputs)
            wild = recipe._needs.wild_row
            a = side(*matrix.a, inputs, bias=bias is not None, dense=dense, wild=wild)
            if kind != "embedding" and recipe._needs.equilibrated:
                a.factor.keep_absolute()
            dense = is_dense(recipe, outputs, max(inputs, outputs * (kind == "recurrent")))
            g = side(*matrix.g, outputs, bias=False, dense=dense, wild=None)
            names = tuple(join(site.name, gate) for gate in matrix.gates)
            feedback = matrix.weight == "weight_hh"
            site.blocks.append(Block(names, kind, weight, bias, a, g, feedback))
            self._site_of[weight] = site
        if site.blocks:
            self.sites.append(site)


def _unmasked(weight: Tensor | None) -> Tensor | None:
    """Return the parameter behind ``parameter * mask``, and any other weight as it is."""
    node: Any = weight.grad_fn if type(weight) is Tensor else None
    if type(node).__name__ != "MulBackward0":
        return weight
    return next((n.variable for n, _ in node.next_functions if hasattr(n, "variable")), weight)


def join(*parts: str) -> str:
    """Join the parts of a dotted name, leaving out the empty ones."""
    return ".".join(part for part in parts if part)
