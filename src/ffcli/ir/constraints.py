"""What is assumed of the symbols: comparisons of sizes, alternatives among them, and their simplest forms.

A shape rule states its demand in the terms that it has at hand, such as `seq == min(seq, 512)` where a slice of
a position table is added to the tokens. `simplest` turns that into what a person would say, `512 >= seq`. It
splits an equation into cases by the argument that each `min` and `max` takes, and drops the cases that cannot arise
or that another covers. If single comparisons are left, they take its place. A condition that has only one symbol is
also solved outright; see `ffcli.ir.solutions`.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal, NamedTuple, TypeAlias

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim, Expr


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
    def options(self) -> tuple[Constraint, ...]:
        """The comparisons of which one must hold: here, only this."""
        return (self,)

    @property
    def symbols(self) -> frozenset[str]:
        """The names of the symbols on either side."""
        return dim.symbols((self.left, self.right))

    @property
    def is_bound(self) -> bool:
        """Whether it only sets a symbol's least or greatest value."""
        number, size = sorted((self.left, self.right), key=complexity)
        return self.relation == ">=" and isinstance(number, int) and str(size) in self.symbols

    @property
    def holds(self) -> bool | None:
        """True for all values of the symbols, False for none, or None if that is undecided."""
        if self.relation == ">=":
            return dim.at_most(self.right, self.left)
        if self.relation == "%":
            return self.right != 0 and dim.equal(self.left % self.right, 0)
        return dim.equal(self.left, self.right)

    def substitute(self, values: Mapping[str, Dim]) -> Constraint:
        """The comparison with some symbols replaced."""
        return Constraint(dim.substitute(self.left, values), self.relation, dim.substitute(self.right, values))


@dataclass(frozen=True)
class AnyOf:
    """Comparisons joined by `or`. Broadcasting needs `a == b or a == 1 or b == 1`."""

    options: tuple[Constraint, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.options))

    @property
    def symbols(self) -> frozenset[str]:
        """The names of the symbols in any of the options."""
        return frozenset().union(*(option.symbols for option in self.options))

    @property
    def holds(self) -> bool | None:
        """True for all values of the symbols, False for none, or None if that is undecided."""
        verdicts = {option.holds for option in self.options}
        if True in verdicts:
            return True
        return None if None in verdicts else False

    def substitute(self, values: Mapping[str, Dim]) -> AnyOf:
        """The condition with some symbols replaced."""
        return AnyOf(tuple(option.substitute(values) for option in self.options))


#: One entry of a graph's `constraints`.
Condition: TypeAlias = Constraint | AnyOf
#: Comparisons that all hold.
_Case: TypeAlias = tuple[Constraint, ...]

ALWAYS = Constraint(0, "==", 0)
#: How many minima and maxima of one equation are taken apart.
MAX_SPLITS = 3


def any_of(options: Iterable[Constraint]) -> Condition:
    """The condition that one of `options` holds."""
    distinct = tuple(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else AnyOf(distinct)


def equality(a: Dim, b: Dim) -> Constraint:
    """`a == b` without the factor that the sides share, in one order whichever way round they come."""
    simple, other = sorted(cancelled(a, b), key=complexity)
    return Constraint(other, "==", simple) if isinstance(simple, int) else Constraint(simple, "==", other)


@lru_cache(maxsize=1 << 12)
def broadcastable(a: Dim, b: Dim) -> Condition:
    """The condition on which two sizes that are not 0 broadcast together, in its simplest form."""
    a, b = sorted((a, b), key=complexity)
    # Where the larger of the two is 1, they are equal.
    ones = [Constraint(size, "==", 1) for size, other in ((a, b), (b, a)) if not dim.at_most(other, size)]
    return simplest(any_of([equality(a, b), *ones]), (Constraint(a, ">=", 1), Constraint(b, ">=", 1)))


def complexity(size: Dim) -> tuple[bool, int, str]:
    """A key that sorts numbers first, and then shorter formulas."""
    return isinstance(size, Expr), len(str(size)), str(size)


def cancelled(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Two sizes without the factor that they share, which tells only that both may be 0."""
    shared = dim.common_factor(a, b) if a != 0 and b != 0 else 1
    return a // shared, b // shared


@lru_cache(maxsize=1 << 12)
def simplest(condition: Condition, given: _Case = ()) -> Condition:
    """A condition that says the same where `given` holds, with no option that cannot hold or that another covers."""
    options = [_plainer(option) for option in condition.options if option.holds is not False]
    cases = [[(option,)] if option.relation != "==" else _cases((option,), given) for option in options]
    alone = [case[0] for found in cases for case in found if len(case) == 1]
    opened: list[Constraint] = []
    for option, found in zip(options, cases, strict=True):
        if () in found:
            return ALWAYS
        needed = [case for case in found if len(case) == 1 or not _rules_in(case, any_of(alone))]
        plain = all(len(case) == 1 for case in needed) and len(needed) <= 2
        opened += [case[0] for case in needed] if plain else [option]

    options = list(dict.fromkeys(opened))
    for option in options[::-1]:
        others = [other for other in options if other != option]
        if others and implies(option, any_of(others)):
            options = others
    return any_of(options)


def conjuncts(condition: Condition) -> list[Condition]:
    """Conditions that together say the same: `min(a, b) >= 1` is `a >= 1` and `b >= 1`."""
    if isinstance(condition, AnyOf) or condition.relation != ">=":
        return [condition]
    lefts, rights = dim.arguments(condition.left, "min"), dim.arguments(condition.right, "max")
    return [Constraint(left, ">=", right) for left in lefts for right in rights]


def implies(known: Condition, wanted: Condition) -> bool:
    """Whether `wanted` can be shown to hold in each of the cases that `known` allows."""
    return all(_rules_in((option,), wanted) for option in known.options)


def _rules_in(case: _Case, wanted: Condition) -> bool:
    """Whether one of the options of `wanted` follows from the comparisons in `case`."""
    if not set(case).isdisjoint(wanted.options):
        return True
    try:
        for place, known in enumerate(case):
            if known.relation == "==" and (values := solved(known)):
                rest = tuple(other.substitute(values) for other in case[:place] + case[place + 1 :])
                remaining = wanted.substitute(values)
                return bool(remaining.holds) or _rules_in(rest, remaining)
        slacks = [known.left - known.right for known in case if known.relation != "%"]
        bounds = [option.left - option.right for option in wanted.options if option.relation == ">="]
        return any(dim.at_most(slack, bound) for slack in slacks for bound in bounds)
    except Error:  # a division by zero, or a formula past the limits
        return False


def solved(equation: Constraint) -> dict[str, Dim]:
    """The value that an equation gives one of its symbols, if one stands alone in it. Otherwise nothing."""
    gap = equation.left - equation.right
    for monomial, coefficient in dim.terms(gap):
        if len(monomial) != 1 or monomial[0].kind != "symbol":
            continue
        name = monomial[0].text
        rest = gap - coefficient * dim.symbol(name)
        value = dim.exact_quotient(-rest, coefficient)
        if value is not None and name not in dim.symbols([rest]):
            return {name: value}
    return {}


def _plainer(option: Constraint) -> Constraint:
    """`a == b*(a//b)` as `a % b == 0`."""
    gap = option.left - option.right
    for monomial, _ in dim.terms(gap) if option.relation == "==" else ():
        if len(monomial) == 1 and monomial[0].kind == "//":
            numerator, divisor = monomial[0].args
            if isinstance(divisor, int) and numerator % divisor in (gap, -gap):
                return Constraint(numerator, "%", divisor)
    return option


def _cases(case: _Case, given: _Case, splits: int = MAX_SPLITS) -> list[_Case]:
    """The ways in which an equation can hold, by which argument each minimum or maximum in it takes.

    The equation comes first in `case`, and the rest are the choices made so far.
    """
    equation, *choices = case
    gap = equation.left - equation.right
    extremes = [(m[0], c) for m, c in dim.terms(gap) if len(m) == 1 and m[0].kind in ("min", "max")]
    if not extremes or not splits:
        return _reduced(case, given) if choices else [case]
    atom, coefficient = extremes[0]
    rest = gap - coefficient * (dim.minimum if atom.kind == "min" else dim.maximum)(*atom.args)
    found = []
    for taken in atom.args:
        pairs = [(other, taken) if atom.kind == "min" else (taken, other) for other in atom.args if other != taken]
        chosen = [Constraint(larger, ">=", smaller) for larger, smaller in pairs]
        found += _cases((_balanced(rest + coefficient * taken), *choices, *chosen), given, splits - 1)
    return found


def _balanced(gap: Dim) -> Constraint:
    """`gap == 0`, with the negative terms on the other side."""
    positive = dim.polynomial((monomial, c) for monomial, c in dim.terms(gap) if c > 0)
    return _plainer(equality(positive, positive - gap)) if gap != 0 else ALWAYS


def _reduced(case: _Case, given: _Case) -> list[_Case]:
    """A case without the comparisons that follow from its others, or nothing if it cannot arise."""
    for part in (*case, *given):
        opposite = Constraint(part.right, ">=", part.left + 1)
        if part.holds is False or (part.relation == ">=" and _rules_in(case, opposite)):
            return []
    kept = [part for part in dict.fromkeys(case) if not part.holds]
    for part in kept[::-1]:
        others = [other for other in kept if other != part]
        if part.relation == ">=" and _rules_in((*others, *given), part):
            kept = others
    return [tuple(kept)]
