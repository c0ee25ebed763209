"""The sites of weights that are known by their use, and not by a layer's class."""

from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from .._curvature.site import Site
from .._recipe import Recipe
from .forms import Form, is_matrix
from .placement import Placement


@dataclass(eq=False)
class Catalog:
    """Belongs to one plan, and collects what the next one is to know.

    Attributes:
        free: the names of the trained parameters that have no block.
        linear: the sites that linear layers declare, by weight.
        found: the form and site of each other weight that has been seen in use.
        bare: the same of the matrices that have been seen in none. They count as free.
        new: those of ``found`` that the plan lacks.
        is_open: whether this step may add to them.
        muted: the parameters whose parametrization is running.
        placements: by a route and a kind of product.
    """

    recipe: Recipe
    kernels: bool
    free: dict[Tensor, str] = field(default_factory=dict)
    linear: dict[Tensor, Site] = field(default_factory=dict)
    found: dict[Tensor, tuple[Form, Site]] = field(default_factory=dict)
    bare: dict[Tensor, tuple[Form, Site]] = field(default_factory=dict)
    new: list[Tensor] = field(default_factory=list)
    is_open: bool = False
    muted: frozenset[Tensor] = frozenset()
    placements: dict[Any, Placement | None] = field(default_factory=dict)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"placements": {}}

    def site_of(self, weight: Tensor) -> Site | None:
        """Return the site of a linear layer's weight, or of one that has been found."""
        return self.linear.get(weight) or self.found.get(weight, (None, None))[1]

    def may_find(self, weight: Tensor) -> bool:
        """Tell whether a tensor is a matrix that may now get a block."""
        is_free = self.is_open and weight in self.free and not weight.is_complex()
        return is_free and weight.dim() > 1 and weight.requires_grad

    def unseen(self) -> list[Tensor]:
        """Return the matrices that have a dense gradient, though no product has shown them."""
        matrices = (p for p in self.free if is_matrix(p) and p not in self.bare)
        grads = ((p, p.grad) for p in matrices if p.grad is not None)
        return [p for p, grad in grads if not (grad.is_sparse or grad.is_meta) and grad.any()]

    def trimmed(self, form: Form) -> Form:
        """Return a form without a bias or a scale that is not free, or that does not fit."""
        gates, rows, _ = form.arrangement.shape
        has_bias = form.bias in self.free and form.bias.shape == (gates * rows,)
        has_scale = form.scale in self.free and form.scale.numel() == gates * rows
        has_scale = has_scale and form.arrangement.is_plain and form.kind != "embedding"
        if (has_bias or form.bias is None) and (has_scale or form.scale is None):
            return form
        return replace(
            form, bias=form.bias if has_bias else None, scale=form.scale if has_scale else None
        )

    def add(self, weight: Tensor, form: Form, site: Site | None = None) -> Site:
        """Give a free weight a block, in a new site unless one is given."""
        name = self.free[weight] if form.is_bare else self.free.pop(weight)
        for other in (p for p in (form.bias, form.scale) if p is not None):
            del self.free[other]
        if site is None:
            site = Site(name, name)
            form.add_block(site, weight, self.recipe, self.kernels)
        (self.bare if form.is_bare else self.found)[weight] = form, site
        return site

    def discover(self, weight: Tensor, form: Form, site: Site | None = None) -> Site:
        """Add a weight in the middle of a step, so that its rows already count."""
        self.new.append(weight)
        return self.add(weight, self.trimmed(form), site)
