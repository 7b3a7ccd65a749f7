"""What shape rules may ask of sizes, and the record of what had to be assumed."""

from __future__ import annotations

from collections.abc import Iterable
from contextlib import suppress
from itertools import islice

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.constraints import Constraint as Constraint
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.tensor import Shape

#: How many of the latest sizes are tried as evidence in one comparison.
MAX_EVIDENCE = 12
#: How many values of a symbol one observation may rule out.
MAX_RULED_OUT = 16
#: A size that is past any window or padding.
LARGE = 1 << 16


class Sizes:
    """Answers a shape rule's demands: met, refused with the rule's `cause`, or noted as a constraint."""

    def __init__(self, stem: str = "u") -> None:
        self.constraints: dict[Constraint, None] = {}
        #: Symbols that stand for sizes which depend on data, in the order that they were made.
        self.fresh_symbols: list[str] = []
        #: Whether the model was written with `//`, and its exporter took the dividends not to be negative.
        self.divisions_floor = False
        self._taken: set[str] = set()
        self._stem = stem
        self._next = 0
        self._seen: set[Expr] = set()
        # Formulas that cannot be negative only because a tensor has that size, by the symbols in them.
        self._evidence: dict[frozenset[str], dict[Expr, None]] = {}
        # The least value that those leave each symbol.
        self._least: dict[str, int] = {}

    def scratch(self) -> Sizes:
        """A record for a part that may never run. It assumes nothing here, and its fresh symbols are its own."""
        inner = Sizes(f"?{self._stem}")
        inner._evidence = {names: dict(known) for names, known in self._evidence.items()}
        inner._least = dict(self._least)
        return inner

    def observe(self, size: Dim) -> None:
        """Note that a formula is not negative, as when a tensor has that size."""
        if not isinstance(size, Expr) or size in self._seen:
            return
        self._seen.add(size)
        if dim.at_most(0, size) or not isinstance(least := size // dim.stride(size), Expr):
            return
        self._evidence.setdefault(least.symbols, {})[least] = None
        if len(least.symbols) == 1:
            (name,) = least.symbols
            self._least[name] = _first_fit(least, name, self._least.get(name, 0))

    def at_most(self, a: Dim, b: Dim) -> bool | None:
        """Whether `a <= b`, given what has been observed."""
        verdict, gap = dim.at_most(a, b), b - a
        if verdict is not None or not self._evidence or isinstance(gap, int):
            return verdict
        gap //= dim.stride(gap)
        known = self._evidence.get(dim.symbols([gap]), {})
        if gap in known or -gap - 1 in known:
            return gap in known
        raised = {name: dim.symbol(name) + self._least[name] for name in dim.symbols([gap]) if self._least.get(name)}
        if raised and (verdict := dim.at_most(0, dim.substitute(gap, raised))) is not None:
            return verdict
        for size in islice(reversed(known), MAX_EVIDENCE):
            if (holds := dim.at_most(size, gap)) or dim.at_most(size, -gap - 1):
                return bool(holds)
        return None

    def unless_empty(self, least: int, size: Dim) -> bool:
        """Whether `size >= least`. If only a symbol that is 0 stands in the way, that is assumed and listed."""
        return self._given_symbols_from(1, least, size)

    def can_floor(self, dividend: Dim) -> bool:
        """Whether a division that rounds towards zero rounds down here: its dividend is not negative."""
        return self._given_symbols_from(LARGE if self.divisions_floor else 1, 0, dividend)

    def _given_symbols_from(self, start: int, least: int, size: Dim) -> bool:
        if (verdict := self.at_most(least, size)) is not None:
            return verdict
        offset = sum(coefficient for monomial, coefficient in dim.terms(size) if not monomial)
        assumption = Constraint(size - offset, ">=", least - offset)
        raised = {name: dim.symbol(name) + start for name in dim.symbols([size])}
        if assumption not in self.constraints and not dim.at_most(least, dim.substitute(size, raised)):
            return False
        self.constraints[assumption] = None
        self.observe(size - least)
        return True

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

    def assume(self, condition: Constraint) -> None:
        """Record a condition as it is written, as when it comes from a file or from the graph being rewritten."""
        self.constraints[condition] = None

    def broadcast(self, *shapes: Shape) -> Shape:
        return broadcast(*shapes)

    def require(self, constraint: Constraint, cause: str, hint: str | None = None) -> None:
        if (holds := constraint.holds) is False:
            raise Error(cause, hint=hint)
        if holds is None:
            self.constraints[constraint] = None

    def equal(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand `a == b`, and return the simpler of the two."""
        if a == b:
            return a
        simple, other = sorted(_cancelled(a, b), key=_complexity)
        sides = (other, simple) if isinstance(simple, int) else (simple, other)
        self.require(Constraint(sides[0], "==", sides[1]), cause, hint)
        return min(a, b, key=_complexity)

    def at_least(self, a: Dim, b: Dim, cause: str) -> None:
        self.require(Constraint(a, ">=", b), cause)

    def divide(self, a: Dim, b: Dim, cause: str, hint: str | None = None) -> Dim:
        """Demand that `b` divides `a`, and return the quotient."""
        if (quotient := dim.exact_quotient(a, b)) is not None:
            return quotient
        a, b = _cancelled(a, b)
        self.require(Constraint(a, "%", b), cause, hint)
        return a // b


def _complexity(size: Dim) -> tuple[bool, int, str]:
    return isinstance(size, Expr), len(str(size)), str(size)


def _first_fit(size: Expr, name: str, start: int) -> int:
    """A value of a size's one symbol, below which the size is negative or divides by zero."""
    for value in range(start, start + MAX_RULED_OUT):
        with suppress(Error):
            if dim.at_most(0, dim.substitute(size, {name: value})):
                return value
    return start + MAX_RULED_OUT


def _cancelled(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Two sizes without the factor that they share, which tells only that both may be 0."""
    shared = dim.common_factor(a, b) if a != 0 and b != 0 else 1
    return a // shared, b // shared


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
    if dim.equal(*_cancelled(a, b)) is dim.equal(a, 1) is dim.equal(b, 1) is False:
        raise Error(
            f"sizes {a} and {b} cannot be broadcast together (axis {axis})",
            hint="along each axis, counted from the last, sizes must be equal or 1",
        )
    return a if isinstance(a, int) else b if isinstance(b, int) else dim.maximum(a, b)
