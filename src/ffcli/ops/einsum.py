"""Sums of products, in Einstein's notation."""

from __future__ import annotations

import re
import string
from collections import Counter
from collections.abc import Sequence

from pydantic import field_validator

from ffcli.errors import Error, Mismatch
from ffcli.ir.dim import Dim, product
from ffcli.ir.factors import Factors, spec
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, np, torch
from ffcli.text import counted, quote

_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


class Einsum(Op):
    """A sum of products, such as `"bsd,dhe->bhse"`. Operands are contracted from left to right."""

    name = "einsum"
    family = "matrix"
    variadic = True

    equation: str

    @field_validator("equation")
    @classmethod
    def _well_formed(cls, equation: str) -> str:
        equation = "".join(equation.split())
        if not re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", equation):
            raise ValueError(f'expected an equation such as "ij,jk->ik", found {quote(equation)}')
        return equation

    def subscripts(self, ranks: Sequence[int]) -> tuple[list[str], str]:
        """A letter for each dimension of the operands and of the result, also where the equation has none."""
        left, arrow, right = self.equation.partition("->")
        terms = left.split(",")
        if len(terms) != len(ranks):
            raise Error(f"the equation has {counted(len(terms), 'operand')}, but there are {len(ranks)}")

        hidden = []
        for term, rank in zip(terms, ranks, strict=True):
            hidden.append(rank - len(term.replace("...", "")))
            if hidden[-1] < 0 or (hidden[-1] > 0 and "..." not in term):
                raise Error(f"the term {quote(term)} does not fit an operand of {counted(rank, 'dimension')}")
        unused = "".join(letter for letter in string.ascii_letters if letter not in self.equation)
        if max(hidden) > len(unused):
            raise Error(f"the equation is past the limit of {len(string.ascii_letters)} dimensions")
        leading = unused[: max(hidden)]
        operands = [term.replace("...", leading[len(leading) - n :]) for term, n in zip(terms, hidden, strict=True)]

        if not arrow:
            uses = Counter(filter(str.isalpha, left))
            right = "..." + "".join(sorted(letter for letter, count in uses.items() if count == 1))
        result = right.replace("...", leading)
        if len(set(result)) < len(result) or not set(result) <= set("".join(operands)):
            raise Error("each subscript of the result must stand once in it, and also in an operand")
        return operands, result

    def infer_shape(self, sizes: Sizes, *shapes: Shape) -> Shape:
        operands, result = self.subscripts(list(map(len, shapes)))
        extents = _extents(sizes, operands, shapes)
        for term, shape in zip(operands, shapes, strict=True):
            for letter, size in zip(term, shape, strict=True):
                first = shape[term.index(letter)]
                sizes.equal(first, size, f"the diagonal {letter} runs along sizes {first} and {size}")
        return tuple(extents[letter] for letter in result)

    def factors(self, *operands: TensorType) -> Factors:
        terms, result = self.subscripts([len(tensor.dims) for tensor in operands])
        diagonals = {letter for term in terms for letter in term if term.count(letter) > 1}
        *before, after = (["_" if letter in diagonals else letter for letter in term] for term in (*terms, result))
        return Factors(spec(before, [after]), linear=[[index] for index in range(len(terms))])

    def macs(self, y: Shape, *shapes: Shape) -> Dim:
        """A pair of operands with no subscript to sum over is an elementwise product, which is not counted."""
        terms, result = self.subscripts(list(map(len, shapes)))
        extents = _extents(Sizes(), terms, shapes)
        varying = [
            {letter for letter, size in zip(term, shape, strict=True) if size != 1}
            for term, shape in zip(terms, shapes, strict=True)
        ]
        total: Dim = 0
        held = varying[0]
        for index, letters in enumerate(varying[1:], 2):
            needed = set(result).union(*varying[index:])
            summed = (held & letters) - needed
            held = (held | letters) & needed
            if summed:
                total += product(extents[letter] for letter in held | summed)
        return total

    def numpy(self, at: LocalShards, *arrays: Array) -> Array:
        return np.einsum(self._explicit(arrays), *arrays, optimize=True)

    def pytorch(self, at: LocalShards, *tensors: Array) -> Array:
        return torch.einsum(self._explicit(tensors), *tensors)

    def _explicit(self, arrays: Sequence[Array]) -> str:
        terms, result = self.subscripts([array.ndim for array in arrays])
        return f"{','.join(terms)}->{result}"


def _extents(sizes: Sizes, terms: Sequence[str], shapes: Sequence[Shape]) -> dict[str, Dim]:
    """The size of each subscript. A size of 1 is broadcast."""
    extents: dict[str, Dim] = {}
    for term, shape in zip(terms, shapes, strict=True):
        for letter, size in zip(term, shape, strict=True):
            try:
                (extents[letter],) = sizes.broadcast((extents.get(letter, 1),), (size,))
            except Mismatch as error:
                cause = f"the subscript {letter} has the sizes {extents[letter]} and {size}"
                raise Mismatch(cause, error.sizes) from None
    return extents
