"""What is assumed of the symbols: comparisons of sizes, alternatives among them, and their simplest forms.

A shape rule states its demand in the terms that it has at hand, such as `seq == min(seq, 512)` where a slice of
a position table is added to the tokens. `simplest` turns that into what a person would say, `512 >= seq`. The
rules here look at the form of a comparison. One that has a single symbol is also solved outright; see
`ffcli.ir.solutions`.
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
        return Constraint(dim.substitute(self.left, values), self.relation, dim.substitute(self.right, values))


@dataclass(frozen=True)
class AnyOf:
    """Comparisons joined by `or`. Broadcasting needs `a == b or a == 1 or b == 1`."""

    options: tuple[Constraint, ...]

    def __str__(self) -> str:
        return " or ".join(map(str, self.options))

    def __iter__(self):  # type: ignore[no-untyped-def]
        return (side for option in self.options for side in (option.left, option.right))

    @property
    def symbols(self) -> frozenset[str]:
        return frozenset().union(*(option.symbols for option in self.options))

    @property
    def holds(self) -> bool | None:
        """True for all values of the symbols, False for none, or None if that is undecided."""
        verdicts = {option.holds for option in self.options}
        if True in verdicts:
            return True
        return None if None in verdicts else False

    def substitute(self, values: Mapping[str, Dim]) -> AnyOf:
        return AnyOf(tuple(option.substitute(values) for option in self.options))


#: One entry of a graph's `constraints`.
Condition: TypeAlias = Constraint | AnyOf


def any_of(options: Iterable[Constraint]) -> Condition:
    """The condition that one of `options` holds."""
    distinct = tuple(dict.fromkeys(options))
    return distinct[0] if len(distinct) == 1 else AnyOf(distinct)


def equality(a: Dim, b: Dim) -> Constraint:
    """`a == b` without the factor that the sides share, in one order whichever way round they come."""
    simple, other = sorted(cancelled(a, b), key=complexity)
    return Constraint(other, "==", simple) if isinstance(simple, int) else Constraint(simple, "==", other)


def broadcastable(a: Dim, b: Dim) -> Condition:
    """The condition on which two sizes broadcast together."""
    ones = [Constraint(size, "==", 1) for size in sorted((a, b), key=complexity)]
    return any_of([equality(a, b), *ones])


def complexity(size: Dim) -> tuple[bool, int, str]:
    """A key that sorts numbers first, and then shorter formulas."""
    return isinstance(size, Expr), len(str(size)), str(size)


def cancelled(a: Dim, b: Dim) -> tuple[Dim, Dim]:
    """Two sizes without the factor that they share, which tells only that both may be 0."""
    shared = dim.common_factor(a, b) if a != 0 and b != 0 else 1
    return a // shared, b // shared


@lru_cache(maxsize=1 << 12)
def simplest(condition: Condition) -> Condition:
    """An equivalent condition, without the options that cannot hold or that another one covers."""
    options = [_plainer(option) for option in condition.options]
    options = [option for option in dict.fromkeys(options) if option.holds is not False]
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
    return all(_follows_from(case, wanted) for case in known.options)


def _follows_from(case: Constraint, wanted: Condition) -> bool:
    if case in wanted.options:
        return True
    if case.relation == "%" or not case.symbols <= wanted.symbols:
        return False
    try:
        if case.relation == "==" and (values := solved(case)):
            return bool(any_of(map(_plainer, wanted.substitute(values).options)).holds)
        slack = case.left - case.right
        bounds = [option for option in wanted.options if option.relation == ">="]
        return any(dim.at_most(slack, bound.left - bound.right) for bound in bounds)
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
    """An equation with a minimum, a maximum or a remainder opened up, where one comparison then says the same."""
    if option.relation != "==":
        return option
    gap = option.left - option.right
    for monomial, coefficient in dim.terms(gap):
        if len(monomial) != 1:
            continue
        (atom,) = monomial
        if atom.kind == "//":
            numerator, divisor = atom.args
            if isinstance(divisor, int) and numerator % divisor in (gap, -gap):
                return Constraint(numerator, "%", divisor)
        elif atom.kind != "symbol" and abs(coefficient) == 1:
            extreme = (dim.minimum if atom.kind == "min" else dim.maximum)(*atom.args)
            if opened := _opened(atom, target=extreme - coefficient * gap):
                return opened
    return option


def _opened(atom: dim.Atom, target: Dim) -> Constraint | None:
    """`min(...) == target` or `max(...) == target`, as a comparison of the arguments."""
    if atom.kind == "min":
        candidates = [arg for arg in atom.args if dim.at_most(arg, target) is not False]
    else:
        candidates = [arg for arg in atom.args if dim.at_most(target, arg) is not False]
    if len(candidates) == 1:
        return _plainer(equality(candidates[0], target)) if candidates[0] != target else Constraint(0, "==", 0)
    if target not in candidates:
        return None
    candidates.remove(target)
    if atom.kind == "min":
        return Constraint(dim.minimum(*candidates), ">=", target)
    return Constraint(target, ">=", dim.maximum(*candidates))
