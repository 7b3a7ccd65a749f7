"""Counts and formulas, rounded until they fit in a table's column."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from decimal import Decimal
from functools import cache
from math import prod
from typing import TypeAlias

from ffcli.analysis.summary import Amount
from ffcli.ir.dim import Atom, Dim, terms
from ffcli.render.abbreviations import Abbreviations

Unit: TypeAlias = Callable[[int | Decimal], str]
#: Products of factors, each in alphabetical order, with their coefficients.
_Polynomial: TypeAlias = dict[tuple[str, ...], Decimal]

_CELL_WIDTH = 24
#: Terms are ranked by their value when every factor is this. It only decides which of them a cell has room for.
_TYPICAL_SIZE = 100


def column(amounts: Sequence[Amount], unit: Unit, names: Abbreviations | None = None) -> tuple[list[str], list[str]]:
    """The factors that most of the amounts share, and each amount divided by them. `names` shortens long factors."""
    smooth = cache(_smooth)
    polynomials = [smooth(amount.known) for amount in amounts]
    leading = [set(max(p, key=lambda factors: _rank(p, factors))) for p in polynomials if p]
    votes = Counter(factor for factors in leading for factor in factors)
    per = sorted(factor for factor, times in votes.items() if 2 * times > len(leading) and factor.isidentifier())
    short = [names.size(factor) if names else factor for factor in per]
    return short, [_cell(amount, p, per, unit, names) for amount, p in zip(amounts, polynomials, strict=True)]


def rounded(amount: Amount, unit: Unit, names: Abbreviations) -> str:
    """One amount, as a cell would have it."""
    return _cell(amount, _smooth(amount.known), (), unit, names)


def _cell(amount: Amount, polynomial: _Polynomial, per: Sequence[str], unit: Unit, names: Abbreviations | None) -> str:
    if not polynomial:
        return "" if amount.complete else "unknown"
    ranked = sorted(polynomial, key=lambda factors: _rank(polynomial, factors), reverse=True)
    # Dividing by factors that the amount does not have would only obscure it.
    undivided = not set(per).issubset(ranked[0])
    text = ""
    for factors in ranked:
        coefficient = polynomial[factors]
        term = _term(abs(coefficient), factors, () if undivided else per, unit, names)
        if not text:
            text = f"-{term}" if coefficient < 0 else term
        elif len(f"{text} + {term}") <= _CELL_WIDTH:
            text += f" - {term}" if coefficient < 0 else f" + {term}"
        else:
            text += " + ..."
            break
    if any(_is_scaling(atom) for atoms, _ in terms(amount.known) for atom in atoms):
        text = f"~{text}"
    if undivided:
        text += " in all"
    return text if amount.complete else f">= {text}"


def _term(
    coefficient: Decimal, factors: Iterable[str], per: Sequence[str], unit: Unit, names: Abbreviations | None
) -> str:
    shorten = names.size if names else str
    powers = Counter(map(shorten, factors))
    powers.subtract(map(shorten, per))
    above = "".join(f"*{name}" + f"^{power}" * (power > 1) for name, power in powers.items() if power > 0)
    below = "".join(f"/{name}" for name, power in powers.items() if power < 0)
    return f"{unit(coefficient)}{above}{below}".removeprefix("1*")


def _rank(polynomial: _Polynomial, factors: tuple[str, ...]) -> Decimal:
    return abs(polynomial[factors]) * Decimal(_TYPICAL_SIZE) ** len(factors)


def _smooth(dim: Dim) -> _Polynomial:
    """With `(height + 1)//2` taken as `height/2`, so that a convolution's count is one term and not a line of them."""
    polynomial: _Polynomial = {}
    for atoms, coefficient in terms(dim):
        parts = list(map(_smooth_atom, atoms))
        factors = tuple(sorted(name for name, _ in parts))
        polynomial[factors] = polynomial.get(factors, 0) + prod((s for _, s in parts), start=Decimal(coefficient))
    return {factors: coefficient for factors, coefficient in polynomial.items() if coefficient}


def _is_scaling(atom: Atom) -> bool:
    """Whether it is `(a*symbol + b)//c`."""
    if atom.kind != "//" or not isinstance(atom.args[1], int):
        return False
    products = [atoms for atoms, _ in terms(atom.args[0]) if atoms]
    return [[factor.kind for factor in atoms] for atoms in products] == [["symbol"]]


def _smooth_atom(atom: Atom) -> tuple[str, Decimal]:
    if _is_scaling(atom) and isinstance(divisor := atom.args[1], int):
        [symbol], slope = terms(atom.args[0])[0]
        return symbol.text, Decimal(slope) / divisor
    return f"({atom.text})" if atom.kind == "//" else atom.text, Decimal(1)
