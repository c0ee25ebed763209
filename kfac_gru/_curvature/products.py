"""Multiply the blocks' matrices by their roots, on this rank or shared out over all."""

from dataclasses import dataclass

from torch import Tensor

from ..distributed._communicator import Communicator
from ..distributed._placement import assign
from .block import Block
from .site import Site

Matrices = dict[Block, Tensor]


@dataclass
class Products:
    """The products of one step.

    Attributes:
        with_bias: whether the column of the bias takes part.
        group: the ranks that share the work, if any do.
        local: the weights that the other ranks do not have.
    """

    sites: list[Site]
    with_bias: bool
    group: Communicator | None
    placement: str
    local: set[Tensor]

    @property
    def is_plain(self) -> bool:
        """Whether this rank multiplies all of every matrix by its roots."""
        return self.with_bias and self.group is None

    def __call__(self, plain: Matrices, diagonal_left: bool = True) -> Matrices:
        """Return the products, with the diagonal left roots or without them. Collective."""

        def product(block: Block) -> Tensor:
            with_left = diagonal_left or not block.goes_by_rows
            return block.precondition(plain[block], self.with_bias, with_left)

        if (group := self.group) is None:
            return {block: product(block) for block in plain}
        alone = {block: product(block) for block in plain if block.weight in self.local}
        plain = {block: matrices for block, matrices in plain.items() if block not in alone}
        layers = {block: site.layer for site in self.sites for block in site.blocks}
        costs = [m.numel() * (m.shape[1] + m.shape[2]) for m in plain.values()]
        owners = assign(self.placement, costs, [layers[block] for block in plain], group.size)
        results = {
            block: product(block).contiguous() if owner == group.rank else m.new_empty(m.shape)
            for (block, m), owner in zip(plain.items(), owners, strict=True)
        }
        group.share("directions", list(results.values()), owners)
        return results | alone
