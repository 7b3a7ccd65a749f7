"""What shape rules may ask of sizes, and the record of what had to be assumed."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import Literal, NamedTuple

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.tensor import Shape

#: How many of the latest sizes are tried as evidence in one comparison.
MAX_EVIDENCE = 12


class Constraint(NamedTuple):
    """`left == right`, `left >= right`, or `left % right == 0`."""

    left: Dim
    relation: Literal["==", ">=", "%"]
    right: Dim

    def __str__(self) -> str:
        if self.relation == "%":
            return f"{dim.spell_remainder(self.left, self.right)} == 0"
        return f"{self.left} {self.relation} {self.right}"

    @property
    def holds(self) -> bool | None:
        if self.relation == ">=":
            return dim.at_most(self.right, self.left)
        if self.relation == "%":
            return self.right != 0 and dim.equal(self.left % self.right, 0)
        return dim.equal(self.left, self.right)

    def substitute(self, values: Mapping[str, Dim]) -> Constraint:
        return Constraint(dim.substitute(self.left, values), self.relation, dim.substitute(self.right, values))


class Sizes:
    """Answers a shape rule's demands: met, refused with the rule's `cause`, or noted as a constraint."""

    def __init__(self, stem: str = "u") -> None:
        self.constraints: dict[Constraint, None] = {}
        #: Symbols that stand for sizes which depend on data, in the order that they were made.
        self.fresh_symbols: list[str] = []
        self._taken: set[str] = set()
        self._stem = stem
        self._next = 0
        self._seen: set[Expr] = set()
        # Formulas that cannot be negative only because a tensor has that size, by the symbols in them.
        self._evidence: dict[frozenset[str], dict[Expr, None]] = {}

    def scratch(self) -> Sizes:
        """A record for a part that may never run. It assumes nothing here, and its fresh symbols are its own."""
        inner = Sizes(f"?{self._stem}")
        inner._evidence = {names: dict(known) for names, known in self._evidence.items()}
        return inner

    def observe(self, size: Dim) -> None:
        """Note that a formula is not negative, as when a tensor has that size."""
        if isinstance(size, Expr) and size not in self._seen:
            self._seen.add(size)
            if not dim.at_most(0, size) and isinstance(least := size // dim.stride(size), Expr):
                self._evidence.setdefault(least.symbols, {})[least] = None

    def at_most(self, a: Dim, b: Dim) -> bool | None:
        """Whether `a <= b`, given the sizes that tensors are known to have."""
        verdict, gap = dim.at_most(a, b), b - a
        if verdict is None and isinstance(gap, Expr) and (known := self._evidence.get(gap.symbols)):
            if (gap := gap // dim.stride(gap)) in known or -gap - 1 in known:
                return gap in known
            for size in islice(reversed(known), MAX_EVIDENCE):
                if (holds := dim.at_most(size, gap)) or dim.at_most(size, -gap - 1):
                    return bool(holds)
        return verdict

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return a if self.at_most(a, b) else b if self.at_most(b, a) else dim.minimum(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return a if self.at_most(b, a) else b if self.at_most(a, b) else dim.maximum(a, b)

    def reserve(self, names: Iterable[str]) -> None:
        """Keep fresh symbols away from these names."""
        self._taken.update(names)

    def fresh(self) -> Expr:
        """A new symbol, for a size that depends on the values in a tensor."""
        while (name := f"{self._stem}{self._next}") in self._taken:
            self._next += 1
        self._taken.add(name)
        self.fresh_symbols.append(name)
        return dim.symbol(name)

    def require(self, constraint: Constraint, cause: str, hint: str | None = None) -> None:
        if (holds := constraint.holds) is False:
            raise Error(cause, hint=hint)
        if holds is None:
            self.constraints[constraint] = None

    def equal(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand `a == b`, and return the simpler of the two."""
        if a == b:
            return a
        simple, other = sorted((a, b), key=lambda size: (isinstance(size, Expr), len(str(size)), str(size)))
        sides = (other, simple) if isinstance(simple, int) else (simple, other)
        self.require(Constraint(sides[0], "==", sides[1]), cause, hint)
        return simple

    def at_least(self, a: Dim, b: Dim, cause: str) -> None:
        self.require(Constraint(a, ">=", b), cause)

    def divide(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand that `b` divides `a`, and return the quotient."""
        if (quotient := dim.exact_quotient(a, b)) is not None:
            return quotient
        if b != 0:
            shared = dim.common_factor(a, b)
            a, b = a // shared, b // shared
        self.require(Constraint(a, "%", b), cause, hint)
        return a // b


def broadcast(*shapes: Shape) -> Shape:
    """NumPy's broadcasting. It assumes nothing: two undecided sizes give their maximum."""
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = [1] * rank
    for shape in shapes:
        for axis, size in enumerate(shape, rank - len(shape)):
            result[axis] = _broadcast_size(result[axis], size, axis - rank)
    return tuple(result)


def _broadcast_size(a: Dim, b: Dim, axis: int) -> Dim:
    if a == b or b == 1:
        return a
    if a == 1:
        return b
    if dim.equal(a, b) is dim.equal(a, 1) is dim.equal(b, 1) is False:
        raise Error(
            f"sizes {a} and {b} cannot be broadcast together (axis {axis})",
            hint="along each axis, counted from the last, sizes must be equal or 1",
        )
    return a if isinstance(a, int) else b if isinstance(b, int) else dim.maximum(a, b)
