"""Trace an operand back through autograd's graph, to the parameters that it is made of."""

from collections import deque
from typing import Any, NamedTuple

from torch import Tensor

from .. import _torch

#: Under this key a node's metadata names the parameter that its output stands for.
STANDS_FOR = "kfac_gru.parameter"

_MOST_NODES = 256


class Move(NamedTuple):
    """A node that only moves entries, with the output and the input that are on the way."""

    node: Any
    output: int
    input: int


class Route(NamedTuple):
    """The way from an operand to a parameter, without the nodes that act entry by entry.

    Attributes:
        scale: a leaf with one entry for each of its rows, such as the magnitudes under weight norm.
    """

    parameter: Tensor
    moves: tuple[Move, ...] = ()
    scale: Tensor | None = None

    def signature(self) -> tuple[Any, ...]:
        """Return what is equal for two routes that move the same entries alike."""
        return self.parameter, *(
            (type(node), output, input, *_torch.saved_arguments(node))
            for node, output, input in self.moves
        )

    def carry(self, values: Tensor) -> Tensor:
        """Put values of the operand's entries in the parameter's places, with zeros elsewhere."""
        for node, output, input in self.moves:
            given = [values if i == output else None for i in range(len(_torch.outputs(node)))]
            moved = node(*given)
            values = moved if isinstance(moved, Tensor) else moved[input]
        return values


def routes(operand: Tensor) -> list[Route]:
    """Return one route to each leaf that an operand is made of, or none if it is an activation.

    Inputs of another shape are left aside, such as the norms of a normalized weight.
    """
    if operand.grad_fn is None:
        return [Route(operand)]
    found: dict[Tensor, Route] = {}
    scales: dict[tuple[int, ...], Tensor] = {}
    pending: deque[tuple[Any, int, tuple[Move, ...]]] = deque()
    pending.append((operand.grad_fn, operand.output_nr, ()))
    for _ in range(_MOST_NODES):
        if not pending:
            own = found.values()
            return [
                r._replace(scale=scales.get((*r.parameter.shape[:1], r.parameter.dim())))
                for r in own
            ]
        node, output, moves = pending.popleft()
        if (leaf := node.metadata.get(STANDS_FOR, getattr(node, "variable", None))) is not None:
            found.setdefault(leaf, Route(leaf, moves))
            continue
        inputs = [(i, n, nr) for i, (n, nr) in enumerate(node.next_functions) if n is not None]
        if (nature := _torch.nature(node)) == "moving":
            pending += [(n, nr, (*moves, Move(node, output, i))) for i, n, nr in inputs]
            continue
        shape = _torch.outputs(node)[output].shape
        alike = [(n, nr, moves) for _, n, nr in inputs if _torch.outputs(n)[nr].shape == shape]
        if nature == "mixing" or not alike:
            break
        for leaf in (n.variable for _, n, _ in inputs if hasattr(n, "variable")):
            if leaf.dim() > 1 and leaf.numel() == len(leaf) and leaf.shape != shape:
                scales[len(leaf), leaf.dim()] = leaf
        pending += alike
    return []


def unmasked(weight: Tensor) -> Tensor:
    """Return the parameter behind ``parameter * mask``, and any other weight as it is."""
    node: Any = weight.grad_fn
    if not _torch.is_product_by_entry(node):
        return weight
    return next((n.variable for n, _ in node.next_functions if hasattr(n, "variable")), weight)
