"""Symbolic sizes: canonical polynomials over symbols and `//`, `min` and `max` atoms.

A size with no symbol in it is always a plain `int`. Expressions are interned, so two that are built
alike are one object, and comparing or hashing them costs nothing. `a % b` is held as `a - b*(a//b)`,
which lets padding to a multiple cancel against the division that follows it.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property, lru_cache
from typing import Any, Literal, TypeAlias, TypeGuard
from weakref import WeakValueDictionary

from ffcli.errors import Error

MAX_TERMS = 500
MAX_CHARACTERS = 10_000
MAX_NESTING = 40

Dim: TypeAlias = "int | Expr"
Monomial: TypeAlias = "tuple[Atom, ...]"
Terms: TypeAlias = "tuple[tuple[Monomial, int], ...]"
Kind: TypeAlias = Literal["symbol", "//", "min", "max"]

_atoms: WeakValueDictionary[str, Atom] = WeakValueDictionary()
_expressions: WeakValueDictionary[Terms, Expr] = WeakValueDictionary()


class Atom:
    """What a polynomial cannot look inside: a symbol, a quotient, a minimum or a maximum."""

    def __init__(self, kind: Kind, args: tuple[Dim, ...], text: str) -> None:
        self.kind, self.args, self.text = kind, args, text
        self.symbols: frozenset[str] = frozenset([text]) if kind == "symbol" else symbols(args)
        inner = (atom.nesting for arg in args for monomial, _ in terms(arg) for atom in monomial)
        self.nesting: int = 1 + max(inner, default=0)
        if self.nesting > MAX_NESTING:
            raise _too_large()
        self.never_negative: bool = kind == "symbol" or (any if kind == "max" else all)(map(_plainly_nonnegative, args))


class Expr:
    """A size that depends on symbols. Make one with `symbol` and ordinary arithmetic."""

    def __init__(self, terms: Terms) -> None:
        self.terms = terms

    @cached_property
    def symbols(self) -> frozenset[str]:
        """The names of its symbols."""
        return frozenset().union(*(atom.symbols for monomial, _ in self.terms for atom in monomial))

    @cached_property
    def text(self) -> str:
        """The formula in Python's syntax, as files have it."""
        return _spell(self)

    def __repr__(self) -> str:
        return self.text

    def __reduce__(self) -> tuple[Any, ...]:
        plain = [([(a.kind, a.args, a.text) for a in monomial], c) for monomial, c in self.terms]
        return _restore, (plain,)

    def __add__(self, other: Dim) -> Dim:
        return _add(self, other) if isinstance(other, int | Expr) else NotImplemented

    def __mul__(self, other: Dim) -> Dim:
        return _multiply(self, other) if isinstance(other, int | Expr) else NotImplemented

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __pos__(self) -> Dim:
        return self

    def __sub__(self, other: Dim) -> Dim:
        return 0 if other is self else self + -other

    def __rsub__(self, other: int) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: int) -> Dim:
        return _floor_divide(other, self)

    def __mod__(self, other: Dim) -> Dim:
        return self - other * (self // other)

    def __rmod__(self, other: int) -> Dim:
        return other - self * (other // self)


def symbol(name: str) -> Expr:
    """The size with this name. Like every size, it is taken not to be negative."""
    return _expression((((_atom("symbol", (), name),), 1),))


def symbols(dims: Iterable[object]) -> frozenset[str]:
    """The names of the symbols in some sizes. Anything that is no formula has none."""
    found: set[str] = set()
    for dim in dims:
        if isinstance(dim, Expr):
            found |= dim.symbols
    return frozenset(found)


def terms(dim: Dim) -> Terms:
    """The monomials and their coefficients, highest degree first."""
    if isinstance(dim, Expr):
        return dim.terms
    return (((), dim),) if dim else ()


def product(dims: Iterable[Dim]) -> Dim:
    """The product of some sizes, which is 1 for none."""
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def ceil_divide(a: Dim, b: Dim) -> Dim:
    """`a / b` rounded up, for a positive `b`."""
    return (a + b - 1) // b


def minimum(*dims: Dim) -> Dim:
    """The least of some sizes, without those that can be shown never to be it."""
    return _extreme("min", dims)


def maximum(*dims: Dim) -> Dim:
    """The greatest of some sizes, without those that can be shown never to be it."""
    return _extreme("max", dims)


def substitute(dim: Dim, values: Mapping[str, Dim]) -> Dim:
    """`dim` with the given symbols replaced."""
    if isinstance(dim, int) or values.keys().isdisjoint(dim.symbols):
        return dim

    def replaced(atom: Atom) -> Dim:
        if atom.kind == "symbol":
            return values.get(atom.text, _of(atom))
        args = tuple(substitute(arg, values) for arg in atom.args)
        return _floor_divide(*args) if atom.kind == "//" else _extreme(atom.kind, args)

    return sum(c * product(map(replaced, monomial)) for monomial, c in dim.terms)


def at_most(a: Dim, b: Dim) -> bool | None:
    """Whether `a <= b` for all values of the symbols (True), for none (False), or undecided (None)."""
    gap = b if a == 0 else b - a
    if isinstance(gap, int):
        return gap >= 0
    return True if _nonnegative(gap) else False if _nonnegative(-gap - 1) else None


def equal(a: Dim, b: Dim) -> bool | None:
    """Whether `a == b` for all values of the symbols (True), for none (False), or undecided (None)."""
    gap = a - b
    if isinstance(gap, int):
        return gap == 0
    below, above = at_most(a, b), at_most(b, a)
    if below is False or above is False or _constant(gap) % stride(gap):
        return False
    return True if below and above else None


def stride(expr: Expr) -> int:
    """The largest integer that divides the coefficient of every term but the constant."""
    return math.gcd(*(c for monomial, c in expr.terms if monomial))


def exact_quotient(a: Dim, b: Dim) -> Dim | None:
    """`a / b` where long division leaves nothing over."""
    if b == 0:
        return None
    if b == 1:
        return a
    if isinstance(a, int) and isinstance(b, int):
        return None if a % b else a // b
    lead, lead_coefficient = terms(b)[0]
    quotient: Dim = 0
    while a != 0:
        monomial, coefficient = terms(a)[0]
        rest = _without(monomial, lead)
        if rest is None or coefficient % lead_coefficient:
            return None
        step = polynomial([(rest, coefficient // lead_coefficient)])
        quotient, a = quotient + step, a - step * b
    return quotient


def common_factor(a: Dim, b: Dim) -> Dim:
    """The largest single term that divides every term of both."""
    every = (*terms(a), *terms(b))
    shared: Monomial = ()
    for atom in every[0][0] if every else ():
        if all(_without(monomial, (*shared, atom)) is not None for monomial, _ in every):
            shared = (*shared, atom)
    return polynomial([(shared, math.gcd(*(c for _, c in every)))])


def _atom(kind: Kind, args: tuple[Dim, ...], text: str) -> Atom:
    if len(text) > MAX_CHARACTERS:
        raise _too_large()
    return _atoms.get(text) or _atoms.setdefault(text, Atom(kind, args, text))


def _expression(terms: Terms) -> Expr:
    return _expressions.get(terms) or _expressions.setdefault(terms, Expr(terms))


def _of(atom: Atom) -> Expr:
    return _expression((((atom,), 1),))


def _restore(plain: list[tuple[list[Any], int]]) -> Dim:
    return polynomial((tuple(_atom(*atom) for atom in monomial), c) for monomial, c in plain)


def _too_large() -> Error:
    return Error(
        f"a size's formula is past the limit of {MAX_TERMS} terms, {MAX_CHARACTERS:,} characters "
        f"or {MAX_NESTING} levels",
        hint="give its symbols values",
    )


def polynomial(summands: Iterable[tuple[Monomial, int]]) -> Dim:
    """The sum of some `terms`."""
    gathered: dict[Monomial, int] = {}
    for monomial, coefficient in summands:
        gathered[monomial] = gathered.get(monomial, 0) + coefficient
    kept = [term for term in gathered.items() if term[1]]
    if not any(monomial for monomial, _ in kept):
        return gathered.get((), 0)
    length = sum(len(atom.text) + 1 for monomial, _ in kept for atom in monomial)
    bits = sum(coefficient.bit_length() for _, coefficient in kept)
    if len(kept) > MAX_TERMS or max(length, bits) > MAX_CHARACTERS:
        raise _too_large()
    kept.sort(key=lambda term: (-len(term[0]), [atom.text for atom in term[0]]))
    return _expression(tuple(kept))


def _constant(dim: Dim) -> int:
    return sum(c for monomial, c in terms(dim) if not monomial)


def _without(monomial: Monomial, atoms: Monomial) -> Monomial | None:
    rest = list(monomial)
    for atom in atoms:
        if atom not in rest:
            return None
        rest.remove(atom)
    return tuple(rest)


@lru_cache(maxsize=1 << 14)
def _add(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int) and b.bit_length() < 64 and len(a.terms) < MAX_TERMS:
        # Only the constant changes, which is the last term, so there is nothing to sort.
        *varying, (last, constant) = a.terms if not a.terms[-1][0] else (*a.terms, ((), 0))
        return _expression((*varying, (last, constant + b)) if constant + b else tuple(varying))
    return polynomial((*terms(a), *terms(b)))


@lru_cache(maxsize=1 << 14)
def _multiply(a: Expr, b: Dim) -> Dim:
    if isinstance(b, int) and abs(b) == 1:
        return _expression(tuple([(monomial, c * b) for monomial, c in a.terms]))
    if len(terms(a)) * len(terms(b)) > 20 * MAX_TERMS:
        raise _too_large()
    return polynomial(
        (tuple(sorted(m + n, key=lambda atom: atom.text)), c * d) for m, c in terms(a) for n, d in terms(b)
    )


@lru_cache(maxsize=1 << 14)
def _floor_divide(a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise Error("a size is divided by zero")
    if isinstance(a, int) and isinstance(b, int):
        return a // b
    if (quotient := exact_quotient(a, b)) is not None:
        return quotient
    if terms(b)[0][1] < 0:
        return -a // -b
    if (shared := common_factor(a, b)) != 1:
        return (a // shared) // (b // shared)
    if isinstance(b, int):
        whole = polynomial((m, c // b) for m, c in terms(a) if not m or c % b == 0)
        return whole + _divide_remainder(a - whole * b, b)
    return _quotient(a, b)


def _divide_remainder(a: Dim, b: int) -> Dim:
    """`a // b`, where `b` divides no coefficient of `a` and exceeds its constant."""
    if isinstance(a, int):
        return 0
    if a.terms[0][1] < 0:
        return -((b - 1 - a) // b)
    if (step := math.gcd(b, stride(a))) > 1:
        return polynomial((m, c // step) for m, c in a.terms) // (b // step)
    for monomial, coefficient in a.terms:
        if len(monomial) == coefficient == 1 and monomial[0].kind == "//":
            numerator, divisor = monomial[0].args
            if isinstance(divisor, int):
                return (numerator + divisor * (a - _of(monomial[0]))) // (divisor * b)
    return _quotient(a, b)


def _quotient(a: Dim, b: Dim) -> Expr:
    return _of(_atom("//", (a, b), f"{_operand(a)}//{_operand(b)}"))


@lru_cache(maxsize=1 << 14)
def _extreme(kind: Literal["min", "max"], dims: tuple[Dim, ...]) -> Dim:
    kept = _unbeaten(kind, [arg for dim in dims for arg in arguments(dim, kind)])
    # min(a + min(b, c), d) is min(a + b, a + c, d), which is the simpler if that leaves no more arguments.
    opened = [arg for dim in kept for arg in _distributed(dim, kind)]
    if len(opened) > len(kept) and len(opened := _unbeaten(kind, opened)) <= len(kept):
        return _extreme(kind, tuple(opened))
    # min(2*a, 1) is min(a, 1) where a is not negative.
    if kind == "min" and 1 in kept and any(map(_plain_multiple, kept)):
        return minimum(*(dim // stride(dim) if _plain_multiple(dim) else dim for dim in kept))
    if len(kept) > MAX_NESTING:
        raise _too_large()
    kept.sort(key=lambda dim: (isinstance(dim, int), str(dim)))
    return kept[0] if len(kept) == 1 else _of(_atom(kind, tuple(kept), f"{kind}({', '.join(map(str, kept))})"))


def _unbeaten(kind: Kind, dims: list[Dim]) -> list[Dim]:
    def beats(a: Dim, b: Dim) -> bool | None:
        return at_most(a, b) if kind == "min" else at_most(b, a)

    kept: list[Dim] = []
    for dim in sorted(dict.fromkeys(dims), key=lambda dim: (len(str(dim)), str(dim))):
        if not any(beats(other, dim) for other in kept):
            kept = [other for other in kept if not beats(dim, other)] + [dim]
    return kept


def _distributed(dim: Dim, kind: Kind) -> list[Dim]:
    """The sizes that `dim` is the minimum or the maximum of, where it is a sum with such a term."""
    for monomial, coefficient in terms(dim):
        if len(monomial) == coefficient == 1 and monomial[0].kind == kind:
            return [dim - _of(monomial[0]) + arg for arg in monomial[0].args]
    return [dim]


def _plain_multiple(dim: Dim) -> TypeGuard[Expr]:
    return isinstance(dim, Expr) and stride(dim) > 1 and not _constant(dim) and _plainly_nonnegative(dim)


def arguments(dim: Dim, kind: Kind) -> tuple[Dim, ...]:
    """The sizes that `dim` is the minimum or the maximum of, as `kind` says; or else `dim` alone."""
    match terms(dim):
        case [([atom], 1)] if atom.kind == kind:
            return atom.args
    return (dim,)


def _plainly_nonnegative(dim: Dim) -> bool:
    return all(c > 0 and all(atom.never_negative for atom in monomial) for monomial, c in terms(dim))


@lru_cache(maxsize=1 << 14)
def _nonnegative(dim: Dim) -> bool:
    """Whether `dim >= 0` can be proved, by replacing one atom at a time with its bounds."""
    steps_left = 200

    def prove(dim: Dim) -> bool:
        nonlocal steps_left
        if _plainly_nonnegative(dim):
            return True
        steps_left -= 1 + len(terms(dim)) // 8  # a step on a long formula takes longer
        if steps_left < 0 or (found := _outermost_atom(dim)) is None:
            return False
        atom, weight, rising = found
        rest = dim - weight * _of(atom)
        if atom.kind != "//":
            one_is_enough = (atom.kind == "max") == rising
            return (any if one_is_enough else all)(prove(rest + weight * arg) for arg in atom.args)
        numerator, divisor = atom.args
        if rising and atom.never_negative and prove(rest):
            return True
        # Everything is an integer, so it is enough that divisor * dim > -divisor.
        bound = numerator - divisor + 1 if rising else numerator
        if (times := exact_quotient(weight, divisor)) is not None:
            return prove(rest + times * bound)
        return prove(divisor * rest + weight * bound + divisor - 1)

    try:
        return prove(dim)
    except Error:  # the proof outgrew the limits on a formula, which leaves the question open
        return False


def _outermost_atom(dim: Dim) -> tuple[Atom, Dim, bool] | None:
    """The most deeply nested atom that has bounds, what multiplies it, and whether that is positive."""
    found = []
    for monomial, coefficient in terms(dim):
        for place, atom in enumerate(monomial):
            others = monomial[:place] + monomial[place + 1 :]
            bounded = atom.kind in ("min", "max") or (atom.kind == "//" and isinstance(atom.args[1], int))
            if bounded and all(other.never_negative for other in others):
                found.append((atom, others, coefficient))
    if not found:
        return None

    def urgency(item: tuple[Atom, Monomial, int]) -> tuple[int, bool, bool]:
        """Cases are split before an argument is chosen, since the right choice may differ between the cases."""
        atom, _, coefficient = item
        return atom.nesting, atom.kind == ("min" if coefficient > 0 else "max"), coefficient < 0

    atom, others, coefficient = max(found, key=urgency)
    return atom, polynomial([(others, coefficient)]), coefficient > 0


def _operand(dim: Dim) -> str:
    """`dim` as text that can stand beside `//` or `%`."""
    match terms(dim):
        case [([atom], 1)] if atom.kind != "//":
            return atom.text
    return str(dim) if isinstance(dim, int) and dim >= 0 else f"({dim})"


def spell_remainder(a: Dim, b: Dim) -> str:
    """`a % b` as text, with the brackets that it needs."""
    return f"{_operand(a)} % {_operand(b)}"


def _spell(expr: Expr) -> str:
    for monomial, _ in expr.terms:
        if len(monomial) == 1 and monomial[0].kind == "//":
            numerator, divisor = monomial[0].args
            with suppress(Error):  # a remainder that is past the limits is not this expression
                if expr is numerator - divisor * _of(monomial[0]):
                    return spell_remainder(numerator, divisor)
    text = ""
    for monomial, coefficient in sorted(expr.terms, key=lambda term: term[1] < 0):
        alone = len(monomial) == abs(coefficient) == 1 and (coefficient > 0 or bool(text))
        parts = [f"({atom.text})" if atom.kind == "//" and not alone else atom.text for atom in monomial]
        if abs(coefficient) != 1 or not monomial:
            parts.insert(0, str(abs(coefficient)))
        sign = (" - " if text else "-") if coefficient < 0 else (" + " if text else "")
        text += sign + "*".join(parts)
    return text
