"""Multiply all blocks of one shape by their roots at once, in buffers that stay in place."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._curvature.block import Block, Side
from ..kernels._products import planned


def goes_by_rows(block: Block) -> bool:
    """Tell whether the left side is diagonal, so that the step scales the rows by itself.

    It sees every row of every step, where sampled statistics miss most of a rare word's.
    """
    return len(block.sides[0].factor.shape) == 2


def _form(side: Side) -> tuple[object, ...]:
    return (None,) if side.roots is None else (side.roots.shape, side.rank)


def forms(blocks: Sequence[Block]) -> list[tuple[object, ...]]:
    """Return for each block what it must share with the others of its stack."""
    return [(block.shape, goes_by_rows(block), *map(_form, block.sides)) for block in blocks]


class Stacks:
    """The buffers and products for blocks whose forms are as they are now.

    Attributes:
        work: for each block, its matrices before and after :meth:`multiply`.
        thin: with ``leave_thin``, the ``V`` of each block whose only root is a right one of low
            rank. :meth:`multiply` leaves those to the caller, and their gates all share one matrix.
    """

    def __init__(self, blocks: Sequence[Block], like: Tensor, leave_thin: bool) -> None:
        self.work: dict[Block, tuple[Tensor, Tensor]] = {}
        self.thin: dict[Block, Tensor] = {}
        self._products: list[Callable[[], object]] = []
        self._roots: dict[Side, Tensor] = {}
        alike: dict[object, list[Block]] = {}
        for block, form in zip(blocks, forms(blocks), strict=True):
            alike.setdefault(form, []).append(block)
        for same in alike.values():
            spare, (left_side, right_side) = None, same[0].sides
            has_left = left_side.roots is not None and not goes_by_rows(same[0])
            is_thin, shape = leave_thin and right_side.rank and not has_left, same[0].shape
            memory = like.new_zeros(shape[1:] if is_thin else (len(same), *shape))
            before = after = memory.expand(len(same), *shape)
            for left in [False] * (right_side.roots is not None) + [True] * has_left:
                sides = [block.sides[not left] for block in same]
                first, rank = sides[0].roots, sides[0].rank
                assert first is not None
                roots = like.new_zeros(len(same), *first.shape)
                self._roots.update(zip(sides, roots, strict=True))
                if is_thin:
                    self.thin.update(zip(same, roots[:, :, :rank], strict=True))
                else:
                    after, spare = self._plan(after, spare, roots, rank, left)
            self.work.update(zip(same, zip(before, after, strict=True), strict=True))

    def _plan(
        self, matrices: Tensor, spare: Tensor | None, roots: Tensor, rank: int, left: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Add the products of one side, and return the buffer that they fill and a free one."""
        blocks, gates, rows, columns = matrices.shape
        if roots.dim() == 3:
            self._products.append(partial(matrices.mul_, roots.unsqueeze(2)))
            return matrices, spare
        # Gates that share their right root are one tall matrix. No gates share a left one.
        shape = (blocks * roots.shape[1], gates * rows // roots.shape[1], columns)
        flat, roots = matrices.view(shape), roots.flatten(0, 1)
        if rank:
            v = roots[:, :rank]
            thin = flat.new_empty(len(flat), *((rank, columns) if left else (shape[1], rank)))
            down, up = ((v, flat), (v.mT, thin)) if left else ((flat, v.mT), (thin, v))
            self._products += [partial(torch.bmm, *down, out=thin)]
            self._products += [partial(flat.baddbmm_, *up, alpha=-1)]
            return matrices, spare
        result = torch.zeros_like(matrices) if spare is None else spare
        pair = (roots, flat) if left else (flat, roots)
        self._products.append(planned(*pair, result.view(shape)))
        return result, matrices

    def multiply(self) -> None:
        """Take over any new roots, and run the products."""
        for side, place in self._roots.items():
            if side.roots is not place:
                assert side.roots is not None
                side.roots = place.copy_(side.roots)
        for product in self._products:
            product()
