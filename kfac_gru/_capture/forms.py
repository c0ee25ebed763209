"""What a block looks like, and how to build one."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch import Tensor

from .. import _constants
from .._curvature.block import Arrangement, Block, Kind, Side, as_real
from .._curvature.cost import is_dense
from .._curvature.factor import Factor
from .._curvature.site import CONSTANT, Site
from .._recipe import Recipe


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


LINEAR = Matrix("weight", "bias", ("",), ("a", (0,)), ("g", (0,)))


def is_matrix(weight: Tensor) -> bool:
    """Tell whether a parameter extends in two or more dimensions."""
    return sum(size > 1 for size in weight.shape) > 1


def row_counts(matrices: Sequence[Matrix]) -> dict[str, int]:
    """Return the ``count`` of each key under which a layer's rows come."""
    counts: dict[str, int] = {}
    for key, index in (side for matrix in matrices for side in (matrix.a, matrix.g)):
        counts[key] = max(counts.get(key, 0), max(index) + 1)
    return counts


@dataclass(frozen=True, eq=False)
class Form:
    """All that it takes to build a weight's block.

    Attributes:
        scale: multiplies each output. It acts as a weight on an input of 1, and gets such a block.
        is_bare: whether it only stands in until a product shows the true one.
    """

    kind: Kind
    matrix: Matrix
    counts: Mapping[str, int]
    bias: Tensor | None
    arrangement: Arrangement
    scale: Tensor | None = None
    is_bare: bool = False

    @staticmethod
    def bare(weight: Tensor) -> "Form":
        """Return the form of a matrix that has been seen in no product."""
        real, rows = as_real(weight), next(size for size in weight.shape if size > 1)
        shape = 1, rows, real.numel() // rows
        arrangement = Arrangement(tuple(real.shape), tuple(range(real.dim())), shape)
        return Form("dense", LINEAR, row_counts([LINEAR]), None, arrangement, is_bare=True)

    def add_block(self, site: Site, weight: Tensor, recipe: Recipe, kernels: bool) -> None:
        """Give ``site`` the block, and those of its factors that it lacks."""

        def side(key: str, index: tuple[int, ...], width: int, **form: Any) -> Side:
            factor = Factor(join(site.name, key), self.counts[key], width, kernels=kernels, **form)
            return Side(site.factors.setdefault(key, factor), index)

        kind, matrix, (_, outputs, inputs) = self.kind, self.matrix, self.arrangement.shape
        if kind == "embedding":
            outputs, inputs = inputs, outputs
        dense = kind != "embedding" and is_dense(recipe, inputs, outputs)
        outlier = _constants.OUTLIER if recipe._is_default else None
        a = side(*matrix.a, inputs, bias=self.bias is not None, dense=dense, wild=outlier)
        if kind != "embedding" and recipe._is_default:
            a.factor.keep_absolute()
        other = max(inputs, outputs * (kind == "recurrent"))
        dense = is_dense(recipe, outputs, other, is_left=kind != "embedding")
        g = side(*matrix.g, outputs, bias=False, dense=dense, wild=None)
        if kind == "dense" and recipe._is_default:
            g.factor.keep_nonzero()
        if kind in ("dense", "recurrent") and recipe._is_default:
            g.factor.keep_trace()
        names = tuple(join(site.name, gate) for gate in matrix.gates)
        site.blocks.append(Block(names, kind, weight, self.bias, a, g, self.arrangement))
        if self.scale is not None:
            form: dict[str, Any] = {"bias": False, "dense": True, "wild": None, "kernels": kernels}
            one = site.factors[CONSTANT] = Factor(join(site.name, CONSTANT), 1, 1, **form)
            one.keep_absolute()
            names = tuple(join(site.name, "scale", gate) for gate in matrix.gates)
            sides = Side(one, (0,) * len(names)), Side(g.factor, g.index)
            arrangement = Arrangement.stacked(self.scale, len(names))
            site.blocks.append(Block(names, kind, self.scale, None, *sides, arrangement))

    def stored(self, places: Mapping[Tensor, Any]) -> dict[str, Any]:
        """Return the form as plain values. ``places`` stands in for each parameter."""
        bias, scale = (None if p is None else places.get(p) for p in (self.bias, self.scale))
        own = {"kind": self.kind, "counts": dict(self.counts), "bias_place": bias, "scale": scale}
        own |= {"is_bare": True} if self.is_bare else {}
        return own | self.matrix._asdict() | self.arrangement._asdict()

    @staticmethod
    def restored(stored: Mapping[str, Any], parameters: Mapping[Any, Tensor]) -> "Form":
        """Undo :meth:`stored`."""
        matrix, arrangement = (
            kind(*(_tuples(stored[name]) for name in kind._fields))
            for kind in (Matrix, Arrangement)
        )
        bias, scale = (parameters.get(stored[name]) for name in ("bias_place", "scale"))
        kind, is_bare = stored["kind"], "is_bare" in stored
        return Form(kind, matrix, stored["counts"], bias, arrangement, scale, is_bare)  # type: ignore[arg-type]


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


@dataclass(frozen=True, eq=False)
class Findings:
    """What watching a model has shown, which its modules do not.

    Attributes:
        forms: those of the weights that no layer declares.
        sought: declared weights that have been used outside their layer's own call.
    """

    forms: Mapping[Tensor, Form] = field(default_factory=dict)
    sought: frozenset[Tensor] = frozenset()

    def encode(self, parameters: Sequence[Tensor]) -> str:
        """Return JSON that names each parameter by its place among ``parameters``."""
        places = {parameter: place for place, parameter in enumerate(parameters)}
        forms = [(places[p], self.forms[p].stored(places)) for p in places if p in self.forms]
        return json.dumps(
            {"forms": forms, "sought": [places[p] for p in places if p in self.sought]}
        )

    @staticmethod
    def decode(text: str, parameters: Sequence[Tensor]) -> "Findings":
        """Undo :meth:`encode`."""
        stored, at = json.loads(text), dict(enumerate(parameters))
        forms = {at[i]: Form.restored(form, at) for i, form in stored["forms"] if i in at}
        return Findings(forms, frozenset(at[i] for i in stored["sought"] if i in at))


def join(*parts: str) -> str:
    """Join the parts of a dotted name, leaving out the empty ones."""
    return ".".join(part for part in parts if part)
