"""Multiply all blocks of one shape by their roots at once: on a GPU, each product is a launch."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from .._curvature.block import Block, Side


def _form(side: Side) -> tuple[object, ...]:
    return (None,) if side.roots is None else (side.roots.shape, side.rank)


class Stacks:
    """The buffers and products for blocks whose forms are as they are now.

    The blocks' roots become views of the stacks. Diagonal left ones are left to the caller.

    Attributes:
        work: for each block, its matrices before and after :meth:`multiply`.
    """

    def __init__(self, blocks: Sequence[Block], like: Tensor) -> None:
        self.work: dict[Block, tuple[Tensor, Tensor]] = {}
        self._products: list[Callable[[], object]] = []
        alike: dict[object, list[Block]] = {}
        for block in blocks:
            form = block.shape, block.goes_by_rows, *map(_form, block.sides)
            alike.setdefault(form, []).append(block)
        for same in alike.values():
            before = after = like.new_zeros(len(same), *same[0].shape)
            spare = None
            for left in (False,) if same[0].goes_by_rows else (False, True):
                sides = [block.sides[not left] for block in same]
                if own := [side.roots.to(like) for side in sides if side.roots is not None]:
                    roots = torch.stack(own)
                    for side, view in zip(sides, roots, strict=True):
                        side.roots = view
                    after, spare = self._plan(after, spare, roots, sides[0].rank, left)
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
        self._products.append(partial(torch.bmm, *pair, out=result.view(shape)))
        return result, matrices

    def multiply(self) -> None:
        for product in self._products:
            product()
