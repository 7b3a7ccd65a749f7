"""How an operator's dimensions relate, written like an einsum. All parallel rules follow from this."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from ffcli.ir.dim import Dim, common_factor, exact_quotient, product
from ffcli.ir.tensor import Shape


@dataclass(frozen=True)
class Factors:
    """An operator's factors, such as `"... i, o i, o -> ... o"` for a linear layer.

    A word is one dimension and one factor, `(g c)` is a dimension that is a product (outermost first),
    and `...` stands for leading dimensions that broadcast. A factor that the outputs have is *kept*:
    splitting it slices them. One that they lack is *summed*: splitting it gives partial sums. `_` is
    *whole*: it cannot be split. Terms for operands that a node does not have are ignored.
    """

    spec: str
    #: Groups of operands. The operator is linear in each group as a whole, with the others held fixed.
    linear: Sequence[Sequence[int]] = ()
    #: Operands that are added to the result at the end, and so must be added only once.
    bias: Sequence[int] = ()
    #: Sizes of factors that never stand alone in a dimension, and cannot be found by division.
    sizes: Mapping[str, Dim] = field(default_factory=dict)
    #: A function applied to the result, which rules out partial sums there.
    then: str | None = None


def words(rank: int, whole: Collection[int] = ()) -> list[str]:
    """A factor for each dimension."""
    return ["_" if axis in whole else f"d{axis}" for axis in range(rank)]


def spec(operands: Sequence[Sequence[str]], outputs: Sequence[Sequence[str]]) -> str:
    """The text of `Factors`, from a list of words for each operand and each output."""
    return " -> ".join(", ".join(map(" ".join, side)) for side in (operands, outputs))


def aligned(rank: int, whole: Collection[int] = (), operands: int = 1, outputs: int = 1) -> str:
    """The spec for operands and outputs that match dimension by dimension."""
    return spec([words(rank, whole)] * operands, [words(rank, whole)] * outputs)


def regrouped(source: Shape, target: Shape) -> Factors:
    """The factors of a reshape: the finest product that both shapes are groupings of."""
    sides = [list(source), list(target)]  # what is left of each dimension
    groups: list[list[list[str]]] = [[[] for _ in shape] for shape in sides]
    sizes: dict[str, Dim] = {}
    i = j = 0
    while i < len(source) and j < len(target) and 0 not in source:
        a, b = sides[0][i], sides[1][j]
        if a == 1 or b == 1:
            i, j = i + (a == 1), j + (b == 1)
            continue
        shared = a if exact_quotient(b, a) else b if exact_quotient(a, b) else common_factor(a, b)
        if shared == 1:
            groups[0][i].append("_")
            groups[1][j].append("_")
            i, j = _next_common_boundary(source, target, i, j)
            continue
        sizes[name := f"f{len(sizes)}"] = shared
        groups[0][i].append(name)
        groups[1][j].append(name)
        sides[0][i], sides[1][j] = a // shared, b // shared
    before, after = ([f"({' '.join(group)})" if group else "_" for group in side] for side in groups)
    return Factors(spec([before], [after]), linear=[[0]], sizes=sizes)


def _next_common_boundary(source: Shape, target: Shape, i: int, j: int) -> tuple[int, int]:
    tails = {product(target[k:]): k for k in range(len(target), j, -1)}
    return next((k, tails[tail]) for k in range(i + 1, len(source) + 1) if (tail := product(source[k:])) in tails)
