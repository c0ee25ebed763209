"""Catch the rows of every matrix product that a weight takes part in."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.utils.parametrize import ParametrizationList

from .. import _torch
from .._curvature.site import Site
from .contraction import DESCRIBERS, Product, Roles
from .forms import Form, Matrix
from .origin import STANDS_FOR, Route, routes, unmasked
from .override import Function, Handler
from .placement import Placement, arrangement
from .recorder import Recorder, Tensors, in_graph_capture


class _Use(NamedTuple):
    site: Site
    placement: Placement


@dataclass(frozen=True)
class Products(Handler):
    """The handler of any module in whose ``forward`` such a product may come.

    Two with the same recorder are equal, so that nested modules see each call once.
    """

    recorder: Recorder
    rank: ClassVar[int] = -1

    def __call__(self, function: Function) -> Function:
        if torch.compiler.is_compiling():
            return function
        is_wanted = self.recorder.recipe._is_default or function is functional.linear
        return partial(self._call, function) if is_wanted and function in DESCRIBERS else function

    @property
    def stand_in(self) -> Callable[[Function], Function]:
        return self

    def wants(self, module: nn.Module, args: tuple[Any, ...]) -> bool:
        return torch.is_grad_enabled() and not torch.compiler.is_compiling()

    def around(self, module: nn.Module, call: Callable[[], Any]) -> Any:
        """Let the result of a parametrization stand for its parameter, whatever it computes."""
        if not isinstance(module, ParametrizationList):
            return call()
        catalog, originals = self.recorder.catalog, list(module.parameters(recurse=False))
        before, catalog.muted = catalog.muted, frozenset(originals)
        try:
            weight = call()
        finally:
            catalog.muted = before
        alike = [p for p in originals if p.requires_grad and p.shape == weight.shape]
        if alike and weight.grad_fn is not None and not routes(weight):
            weight.grad_fn.metadata[STANDS_FOR] = alike[-1]
        return weight

    def _call(self, function: Function, *args: Any, **kwargs: Any) -> Any:
        output = function(*args, **kwargs)
        if not (isinstance(output, Tensor) and output.requires_grad and torch.is_grad_enabled()):
            return output
        if output.is_complex() or any(isinstance(own, _torch.ExpandedWeight) for own in args):
            return output
        product = DESCRIBERS[function](*args, **kwargs)
        if any(t.layout != torch.strided or t.is_nested or not t.numel() for t in product.operands):
            return output
        for place in product.weights:
            output = self._tap(product, place, output)
        return output

    def _tap(self, product: Product, place: int, output: Tensor) -> Tensor:
        operand, catalog = product.operands[place], self.recorder.catalog
        if not operand.requires_grad or operand.is_meta or in_graph_capture():
            return output
        found = routes(operand) if self.recorder.recipe._is_default else [Route(unmasked(operand))]
        found = [route for route in found if route.parameter not in catalog.muted]
        if not found or (roles := Roles.of(product, place)) is None:
            return output
        uses = [use for route in found if (use := self._use(route, roles, product, operand))]
        if not uses:
            return output
        # Where torch works on a copy of an input, the caller may overwrite the original.
        others = [t.to(output.dtype) for i, t in enumerate(product.operands) if i != place]
        saved = [t.contiguous() if product.keeps_inputs else t.detach().clone() for t in others]
        read = partial(self._read, uses, roles, product.alpha)
        return self.recorder.tap([use.site for use in uses], [output], saved, read)[0]

    def _use(self, route: Route, roles: Roles, product: Product, operand: Tensor) -> _Use | None:
        """Return the block of a route's parameter, which gets one now if it may."""
        catalog, weight = self.recorder.catalog, route.parameter
        site = catalog.site_of(weight)
        if site is None and catalog.may_find(weight):
            site = self._discover(route, _labels(route, roles, operand), roles, product.bias)
        if site is None or not site.factors.keys() >= {"a", "g"}:
            return None
        block = site.blocks[0]
        if block.kind != "dense" or self.recorder.trained_weight(site) is None:
            return None
        is_usual = not route.moves and roles.term == roles.outputs + roles.inputs
        if is_usual and block.arrangement.is_plain and block.arrangement.shape == roles.sizes:
            return _Use(site, Placement(roles.sizes))
        key = (
            *route.signature(),
            operand.shape,
            roles.term,
            roles.heads,
            roles.outputs,
            roles.inputs,
        )
        if key not in catalog.placements:
            labels = _labels(route, roles, operand)
            fits = labels.numel() == torch.Size(block.arrangement.shape).numel()
            arranged = block.arrangement.matrices(labels) if fits else labels.new_zeros(0, 0, 0)
            catalog.placements[key] = Placement.of(arranged, roles.sizes)
        return None if (placement := catalog.placements[key]) is None else _Use(site, placement)

    def _discover(
        self, route: Route, labels: Tensor, roles: Roles, bias: Tensor | None
    ) -> Site | None:
        catalog, arranged = self.recorder.catalog, arrangement(labels, roles.sizes)
        placement = arranged and Placement.of(arranged.matrices(labels), roles.sizes)
        if arranged is None or placement is None:
            return None
        gates, index = arranged.shape[0], tuple(range(arranged.shape[0]))
        has_bias = placement.is_whole and gates == 1 and roles.outputs == roles.result[-1:]
        names = ("",) if gates == 1 else tuple(f"head{gate}" for gate in index)
        matrix = Matrix("weight", "bias", names, ("a", index), ("g", index))
        bias = bias if has_bias else None
        form = Form("dense", matrix, {"a": gates, "g": gates}, bias, arranged, route.scale)
        return catalog.discover(route.parameter, form)

    def _read(
        self, uses: Sequence[_Use], roles: Roles, alpha: float, saved: Tensors, grads: Tensors
    ) -> None:
        (grad,) = grads
        assert grad is not None
        others = [tensor for tensor in saved if tensor is not None]
        rows, heads = roles.rows_of(others, grad if alpha == 1 else alpha * grad), roles.sizes[0]
        for site, placement in uses:
            a, g, total = self.recorder.sample(site, *rows)
            a, g = placement.spread(a.unflatten(1, (heads, -1)), g.unflatten(1, (heads, -1)))
            # Products with several slices of a weight together count as one with all of it.
            gates, outputs, inputs = placement.fractions()
            site.add({"a": a, "g": g}, total * outputs, "direct", cover=gates * inputs)


def _labels(route: Route, roles: Roles, operand: Tensor) -> Tensor:
    """Return the operand's labels in the parameter's places, or none if it repeats an entry."""
    with torch.no_grad():
        labels = roles.labels(operand)
        return route.carry(labels).long() * (route.carry(labels.sign()).max() <= 1)
