"""Describe any of torch's matrix products as an ``einsum``, and find an operand's rows in it."""

from collections.abc import Callable, Sequence
from math import prod
from string import ascii_letters
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional


class Product(NamedTuple):
    """``alpha · einsum(terms -> result, operands) + bias``.

    Attributes:
        weights: the places of the operands that may be weights.
        keeps_inputs: whether torch holds on to a contiguous operand itself, rather than to a copy.
    """

    terms: Sequence[str]
    result: str
    operands: Sequence[Tensor]
    weights: Sequence[int]
    bias: Tensor | None = None
    alpha: float = 1
    keeps_inputs: bool = False


def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Product:
    rows, outputs = ascii_letters[: input.dim() - 1], "O" * (weight.dim() - 1)
    return Product(
        (rows + "I", outputs + "I"), rows + outputs, (input, weight), (1,), bias, 1, True
    )


def _matmul(input: Tensor, other: Any = None, *, mat2: Any = None, **_: Any) -> Product:
    pair = input, other if mat2 is None else mat2
    left, right = (ascii_letters[: max(0, t.dim() - 2)][::-1] for t in pair)
    rows, columns = ("M" * (pair[0].dim() > 1), "N" * (pair[1].dim() > 1))
    terms = left + rows + "K", right + "K" + columns
    return Product(terms, max(left, right, key=len) + rows + columns, pair, (0, 1))


def _added(*tensors: Tensor, alpha: float = 1, beta: float = 1, **named: Any) -> Product:
    names = ("input", "mat1", "batch1", "mat2", "batch2")
    bias, first, second = (*tensors, *(named[name] for name in names if name in named))[-3:]
    return _matmul(first, second)._replace(bias=bias if alpha == beta else None, alpha=alpha)


def _einsum(equation: str, *operands: Any) -> Product:
    operands = operands if isinstance(operands[0], Tensor) else operands[0]
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    spare = "".join(letter for letter in ascii_letters if letter not in left)
    pairs = list(zip(left.split(","), operands, strict=True))
    dots = [spare[: t.dim() - len(term.replace("...", ""))][::-1] for term, t in pairs]
    terms = [term.replace("...", own) for (term, _), own in zip(pairs, dots, strict=True)]
    weights = range(len(terms)) if len(terms) > 1 else ()
    return Product(terms, result.replace("...", max(dots, key=len)), operands, weights)


#: For each function, what describes a call of it that has succeeded.
DESCRIBERS: dict[Callable[..., Any], Callable[..., Product]] = {
    functional.linear: _linear,
    torch.einsum: _einsum,
    torch.linalg.matmul: _matmul,
    Tensor.__matmul__: _matmul,
    **{getattr(owner, n): _matmul for owner in (torch, Tensor) for n in ("matmul", "mm", "bmm")},
    **{getattr(owner, n): _added for owner in (torch, Tensor) for n in ("addmm", "baddbmm")},
}


class Roles(NamedTuple):
    """What each letter of a product is to one operand, which acts as ``[heads, outputs, inputs]``.

    Attributes:
        term, others, result: the letters of that operand, of the other ones, and of the result.
        lengths: of all letters.
    """

    term: str
    others: tuple[str, ...]
    result: str
    rows: str
    heads: str
    outputs: str
    inputs: str
    lengths: tuple[tuple[str, int], ...]

    @staticmethod
    def of(product: Product, place: int) -> "Roles | None":
        """Return the roles for an operand, unless it does more than multiply the others."""
        term, result = product.terms[place], product.result
        lengths: dict[str, int] = {}
        own: list[str] = []
        met: set[str] = set()
        for index, (letters, tensor) in enumerate(
            zip(product.terms, product.operands, strict=True)
        ):
            for letter, size, stride in zip(letters, tensor.shape, tensor.stride(), strict=True):
                lengths[letter] = max(size, lengths.get(letter, 1))
                if size > 1 and index != place:
                    met.add(letter)
                elif size > 1 and stride:  # An expanded weight is the same for all those rows.
                    own.append(letter)
        if len(set(term)) < len(term):
            return None
        return Roles(
            term,
            (*product.terms[:place], *product.terms[place + 1 :]),
            result,
            rows="".join(c for c in result if c not in own),
            heads="".join(c for c in own if c in result and c in met),
            outputs="".join(c for c in own if c in result and c not in met),
            inputs="".join(c for c in own if c not in result),
            lengths=tuple(lengths.items()),
        )

    @property
    def sizes(self) -> tuple[int, int, int]:
        heads, outputs, inputs = map(self._shape, (self.heads, self.outputs, self.inputs))
        return prod(heads), prod(outputs), prod(inputs)

    def _shape(self, letters: str) -> list[int]:
        return list(map(dict(self.lengths).__getitem__, letters))

    def labels(self, operand: Tensor) -> Tensor:
        """Number the operand's entries from 1, in the order of ``[heads, outputs, inputs]``."""
        letters = self.heads + self.outputs + self.inputs
        labels = torch.zeros(operand.shape, dtype=torch.float64, device=operand.device)
        numbers = torch.arange(1, prod(self.sizes) + 1, dtype=labels.dtype, device=labels.device)
        own = labels[tuple(slice(None) if c in letters else 0 for c in self.term)]
        kept = [c for c in self.term if c in letters]
        own.permute([kept.index(c) for c in letters]).copy_(numbers.view(self._shape(letters)))
        return labels

    def rows_of(self, others: Sequence[Tensor], grad: Tensor) -> tuple[Tensor, Tensor]:
        """Return ``a`` and ``g``, each ``[*rows, heads · width]``."""
        a = self._lined_up(self.others, others, self.heads + self.inputs)
        return a, self._lined_up([self.result], [grad], self.heads + self.outputs)

    def _lined_up(self, terms: Sequence[str], tensors: Sequence[Tensor], width: str) -> Tensor:
        wanted, rows = self.rows + width, self._shape(self.rows) or [1]
        if list(terms) == [wanted] and list(tensors[0].shape) == self._shape(wanted):
            return tensors[0].reshape(*rows, -1)
        present = "".join(c for c in wanted if any(c in term for term in terms))
        values = torch.einsum(f"{','.join(terms)}->{present}", *tensors)
        values = values[tuple(slice(None) if c in present else None for c in wanted)]
        return values.expand(self._shape(wanted)).reshape(*rows, -1)
