"""Sites: the blocks that share their rows, and what a step has brought them so far."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from ..kernels import _moments
from ..kernels._memory import real_type
from .block import Block
from .factor import Factor

#: By key, ``[rows, count, width]``, or its parts along ``count`` where to join them takes a copy.
CutRows = Mapping[str, Tensor | tuple[Tensor, ...]]
#: The key of an input that is always 1, which no capture need deliver.
CONSTANT = "one"
_Parts = list[tuple[Tensor, ...]]
_ENOUGH_ROWS = 512  # With fewer, a sum's time goes into reading and writing the factor.


@dataclass(eq=False)
class Site:
    """The blocks that share their rows: a dense layer, or one recurrent layer and direction.

    Attributes:
        layer: the name without the direction.
        factors: by the key under which a capture delivers their rows.
        rows: how many rows this rank has seen in this step.
        repeated: how many of those came again, from a second pass through one of ``graphs``.
        graphs: the first backward pass through each graph that has brought rows.
        calls: how many backward calls brought them.
        path: how the last rows were captured.
        pending: whether to watch for its rows at every step, until some have come.
        load: the rows of all ranks in the last step that had any.
        from_gradient: whether its factors come from its gradient. Its ``load`` is then assumed.
        leads: whether this rank has found it to be an output layer in this step.
        is_head: whether any rank did so, in the last step that could tell.
        folded_at, rooted_at: the steps of its last statistics and roots in this process.
    """

    name: str
    layer: str
    blocks: list[Block] = field(default_factory=list)
    factors: dict[str, Factor] = field(default_factory=dict)
    rows: float = 0
    repeated: float = 0
    graphs: dict[object, int] = field(default_factory=dict)
    calls: int = 0
    path: str = ""
    pending: bool = True
    load: int = 0
    from_gradient: bool = False
    leads: bool = False
    is_head: bool = False
    folded_at: int | None = None
    rooted_at: int | None = None
    _waiting: dict[float, list[_Parts]] = field(default_factory=dict)
    _waiting_rows: int = 0

    @property
    def source(self) -> Literal["rows", "gradient", None]:
        """Where its factors come from, if it has any yet."""
        return "gradient" if self.from_gradient else "rows" if self.load else None

    @cached_property
    def moments(self) -> list[Factor]:
        """All that is summed and averaged: the factors, and their companions."""
        factors = self.factors.values()
        return [*factors, *(own for factor in factors for own in factor.companions.values())]

    @cached_property
    def _lone_inputs(self) -> dict[Factor, Factor]:
        """Under the default rule, each ``G`` that goes with a single ``A`` with no bias."""
        pairs = {(block.gradients.factor, block.inputs.factor) for block in self.blocks}
        uses = Counter(g for g, _ in pairs)
        return {g: a for g, a in pairs if uses[g] == 1 and a.wild and not a.bias}

    def sums(self) -> dict[Factor, Tensor]:
        """Return the ``square`` of all moments. They start at zero, in one piece of memory."""
        if new := [factor for factor in self.moments if factor.square is None]:
            like, sizes = self.blocks[0].weight, [math.prod(factor.shape) for factor in new]
            memory = like.new_zeros(sum(sizes), dtype=real_type(like.dtype))
            for factor, own in zip(new, memory.split_with_sizes(sizes), strict=True):
                factor.square = own.view(factor.shape)
        return {factor: factor.square for factor in self.moments if factor.square is not None}

    def add(
        self, rows: CutRows, total: float, path: str, chosen: Tensor | None = None, cover: float = 1
    ) -> None:
        """Add a sample that stands for ``total`` rows: all of ``rows``, or the ``chosen`` ones.

        ``cover`` is the part of the inputs that they hold. Small calls wait for :meth:`flush`.
        """
        if CONSTANT in self.factors:
            like = own if isinstance(own := rows[next(iter(self.factors))], Tensor) else own[0]
            rows = {**rows, CONSTANT: like.new_ones(len(like), 1, 1)}
        parts = [(own,) if isinstance(own := rows[key], Tensor) else own for key in self.factors]
        count = len(parts[0][0] if chosen is None else chosen)
        if self.rows and chosen is None and count < _ENOUGH_ROWS:
            self._waiting.setdefault(total / count, []).append(parts)
            self._waiting_rows += count
            if self._waiting_rows >= _ENOUGH_ROWS:
                self.flush()
        else:
            self._sum(parts, chosen, total / count)
        self.rows += total * cover
        self.path = path

    def flush(self) -> None:
        """Sum the rows that are waiting."""
        for weight, calls in self._waiting.items():
            by_factor = zip(*calls, strict=True)
            joined = [tuple(map(torch.cat, zip(*own, strict=True))) for own in by_factor]
            self._sum(joined, None, weight)
        self._waiting, self._waiting_rows = {}, 0

    def _sum(self, parts: _Parts, chosen: Tensor | None, weight: float) -> None:
        sums, rows, given = self.sums(), [], dict(zip(self.factors.values(), parts, strict=True))
        # A row whose input is zero adds nothing to the gradient. Yet its `g` may dwarf all others,
        # as when a layer norm meets the product with a first state of zeros.
        for g, a in self._lone_inputs.items():
            if given[a][0].is_floating_point():
                counts = torch.cat([own.any(2, keepdim=True) for own in given[a]], 1).any(1, True)
                given[g] = tuple(own * counts for own in given[g])
        for factor, own in given.items():
            square = sums[factor]
            if own[0].is_floating_point():
                others = (None if f is None else sums[f] for f in (factor.absolute, factor.nonzero))
                rows.append(_moments.Rows(own, square, factor.wild, *others))
            else:  # The indices of one-hot rows.
                square[0].index_add_(0, own[0], square.new_full(own[0].shape, weight))
        _moments.add(rows, chosen, weight, factor.kernels)

    def take_factors_from(self, *, gradient: bool) -> None:
        """Choose the source of the factors. With another one they start anew."""
        if gradient != self.from_gradient:
            for factor in self.moments:
                if factor.seen is not None:
                    factor.seen.zero_()
        self.from_gradient = gradient

    def clear(self) -> None:
        """Drop this step's rows."""
        self.rows = self.repeated = self.calls = 0
        self.leads = False
        self.graphs.clear()
        self._waiting, self._waiting_rows = {}, 0
        for factor in self.moments:
            factor.square = None
