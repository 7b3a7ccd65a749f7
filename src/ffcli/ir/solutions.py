"""Solving constraints on one symbol, and saying the solution in the plainest way.

A U-Net of four levels makes four demands of its height, from `height//8 == 2*(height//16)` upwards, and together
they say `height % 16 == 0`. No rule on the form of a formula finds that, but counting does.

A formula in one symbol that is made of sums, quotients by numbers, minima and maxima is quasi-linear: from some
`start` on, it grows by the same amount in each `period`. So whether a comparison of two such formulas holds is
periodic from some point on, and trying every value up to one period past that point decides it for all values.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import takewhile
from typing import NamedTuple

from ffcli.ir import dim
from ffcli.ir.constraints import Condition, Constraint, any_of
from ffcli.ir.dim import Atom, Dim

#: The most values that are tried. Constraints that need more stay as they are.
MAX_TRIED = 1 << 13
#: The most values, or remainders, that a solution is allowed to list one by one.
MAX_LISTED = 6


class _OutOfReach(Exception):
    """A formula is not quasi-linear, or too many values would have to be tried."""


class _Trend(NamedTuple):
    """For each `n >= start`: `f(n) - slope*n` lies from `low` to `high`, and is the same again after `period`."""

    slope: Fraction
    low: Fraction
    high: Fraction
    period: int = 1
    start: int = 0

    def times(self, factor: int) -> _Trend:
        low, high = sorted((self.low * factor, self.high * factor))
        return self._replace(slope=self.slope * factor, low=low, high=high)


class Solutions(NamedTuple):
    """The values of a symbol that meet some constraints: `holds[n]`, whose last `period` entries repeat for ever."""

    holds: tuple[bool, ...]
    period: int

    def has(self, value: int) -> bool:
        """Whether a value of the symbol is a solution."""
        start = len(self.holds) - self.period
        return self.holds[value if value < start else start + (value - start) % self.period]


def restated(conditions: Sequence[Condition], least: int = 0) -> Sequence[Condition]:
    """Conditions on one symbol, in fewer words where there are such. See `describe` for `least`."""
    (name,) = conditions[0].symbols
    solutions = solve(tuple(conditions))
    described = None if solutions is None else describe(solutions, name, least)
    if described is None or _length(described) >= _length(conditions):
        return conditions
    return described


def _length(conditions: Sequence[Condition]) -> int:
    return sum(len(str(condition)) for condition in conditions)


@lru_cache(maxsize=1 << 10)
def solve(conditions: tuple[Condition, ...]) -> Solutions | None:
    """The values that meet all of `conditions`, which have one and the same symbol. None if that is out of reach."""
    try:
        start, period = 0, 1
        for condition in conditions:
            for option in condition.options:
                own_start, own_period = _settles(_gap(option))
                start, period = max(start, own_start), math.lcm(period, own_period)
    except _OutOfReach:
        return None
    if (count := start + period) > MAX_TRIED or not conditions:
        return None
    columns = []
    for condition in conditions:
        verdicts = [_verdicts(option, count) for option in condition.options]
        columns.append(map(any, zip(*verdicts, strict=True)))
    return Solutions(tuple(map(all, zip(*columns, strict=True))), period)


def covers(wider: Solutions, narrower: Solutions) -> bool:
    """Whether each value of `narrower` is one of `wider`."""
    count = max(len(wider.holds), len(narrower.holds)) + math.lcm(wider.period, narrower.period)
    return count <= 2 * MAX_TRIED and all(wider.has(n) for n in range(count) if narrower.has(n))


def describe(solutions: Solutions, name: str, least: int = 0) -> list[Condition] | None:
    """Plain conditions with just these solutions, or None if there are none such.

    Stray values below `least` are left out: the caller knows that the model cannot run there anyway.
    """
    size, count = dim.symbol(name), len(solutions.holds)
    period, remainders = _pattern(solutions)
    if not remainders:
        return _describe_finite(size, [n for n in range(count) if solutions.holds[n]], least)

    misses = [n for n in range(count) if n % period in remainders and not solutions.holds[n]]
    first = misses[-1] + 1 if misses else 0
    found = [n for n in range(least, count) if solutions.holds[n]]
    below = _describe_small(size, [n for n in found if n < first], solutions, least)
    strays = _describe_small(size, [n for n in found if n % period not in remainders], solutions, least)
    periodic = _describe_remainders(size, period, remainders)
    if max(len(below), len(strays), len(periodic)) > MAX_LISTED:
        return None
    conditions = [any_of([*periodic, *strays])] if periodic else []
    if misses:
        conditions.append(any_of([Constraint(size, ">=", first), *below]))
    return conditions


def _describe_small(size: Dim, values: list[int], solutions: Solutions, least: int) -> list[Constraint]:
    """Comparisons that let in `values`, and nothing but solutions: a bound for a run from the start, then a list."""
    if not values:
        return []
    run = list(takewhile(lambda n: solutions.holds[n], range(least, values[-1] + 1)))
    if len(set(run) & set(values)) < 3:
        return [Constraint(size, "==", n) for n in values]
    return [Constraint(run[-1], ">=", size), *(Constraint(size, "==", n) for n in values if n > run[-1])]


def _describe_finite(size: Dim, values: list[int], least: int) -> list[Condition] | None:
    useful = [n for n in values if n >= least] or values
    if len(useful) > 1 and useful[-1] - useful[0] == len(useful) - 1:
        bounds: list[Condition] = [Constraint(useful[-1], ">=", size)]
        if not set(values).issuperset(range(useful[0])):
            bounds.append(Constraint(size, ">=", useful[0]))
        return bounds
    if len(useful) > MAX_LISTED:
        return None
    return [any_of(Constraint(size, "==", n) for n in reversed(useful))]


def _describe_remainders(size: Dim, period: int, remainders: Sequence[int]) -> list[Constraint]:
    if period == 1:
        return []
    firsts = [r for r in remainders if (r - 1) % period not in remainders]
    if len(firsts) == 1 < len(remainders):  # one run of remainders, which may wrap around
        return [Constraint(len(remainders) - 1, ">=", (size + -firsts[0] % period) % period)]
    return [Constraint(size % period, "==", r) if r else Constraint(size, "%", period) for r in remainders]


def _pattern(solutions: Solutions) -> tuple[int, list[int]]:
    """The shortest period of the large solutions, and their remainders by it."""
    start = len(solutions.holds) - solutions.period
    tail = solutions.holds[start:]
    period = next(p for p in range(1, len(tail) + 1) if len(tail) % p == 0 and tail == tail[:p] * (len(tail) // p))
    return period, sorted((start + place) % period for place in range(period) if tail[place])


def _gap(option: Constraint) -> Dim:
    """The formula whose sign decides a comparison."""
    if option.relation != "%":
        return option.left - option.right
    if not isinstance(option.right, int) or option.right == 0:
        raise _OutOfReach
    return option.left % option.right


def _settles(gap: Dim) -> tuple[int, int]:
    """Where the sign of a formula starts to be periodic, and its period."""
    trend = _trend(gap)
    if trend.slope == 0:
        return trend.start, trend.period
    last_crossing = max(-trend.low / trend.slope, -trend.high / trend.slope)
    return max(trend.start, math.floor(last_crossing) + 1), 1


def _trend(size: Dim) -> _Trend:
    total = _Trend(Fraction(0), Fraction(0), Fraction(0))
    for monomial, coefficient in dim.terms(size):
        if len(monomial) > 1:
            raise _OutOfReach
        unit = _atom_trend(monomial[0]) if monomial else _Trend(Fraction(0), Fraction(1), Fraction(1))
        term = unit.times(coefficient)
        total = _Trend(
            total.slope + term.slope,
            total.low + term.low,
            total.high + term.high,
            math.lcm(total.period, term.period),
            max(total.start, term.start),
        )
    return total


@lru_cache(maxsize=1 << 10)
def _atom_trend(atom: Atom) -> _Trend:
    if atom.kind == "symbol":
        return _Trend(Fraction(1), Fraction(0), Fraction(0))
    if atom.kind == "min":
        return _least_trend([_trend(arg) for arg in atom.args])
    if atom.kind == "max":
        return _least_trend([_trend(arg).times(-1) for arg in atom.args]).times(-1)
    numerator, divisor = _trend(atom.args[0]), atom.args[1]
    if not isinstance(divisor, int):
        raise _OutOfReach
    slope = numerator.slope / divisor
    period = numerator.period * (slope * numerator.period).denominator
    return _Trend(slope, (numerator.low - divisor + 1) / divisor, numerator.high / divisor, period, numerator.start)


def _least_trend(trends: Sequence[_Trend]) -> _Trend:
    """The trend of a minimum. In the end, only the arguments that grow most slowly count."""
    slope = min(trend.slope for trend in trends)
    slowest = [trend for trend in trends if trend.slope == slope]
    low, high = min(trend.low for trend in slowest), min(trend.high for trend in slowest)
    start = max(trend.start for trend in trends)
    for faster in trends:
        if faster.slope > slope:
            start = max(start, math.ceil((high - faster.low) / (faster.slope - slope)))
    return _Trend(slope, low, high, math.lcm(*(trend.period for trend in slowest)), start)


def _verdicts(option: Constraint, count: int) -> list[bool]:
    gaps = _values(_gap(option), count, {})
    if option.relation == ">=":
        return [gap >= 0 for gap in gaps]
    return [gap == 0 for gap in gaps]


def _values(size: Dim, count: int, known: dict[Atom, list[int]]) -> list[int]:
    """A formula's values at 0, 1, ..., count - 1."""
    total = [0] * count
    for monomial, coefficient in dim.terms(size):
        column = _atom_values(monomial[0], count, known) if monomial else [1] * count
        total = [so_far + coefficient * value for so_far, value in zip(total, column, strict=True)]
    return total


def _atom_values(atom: Atom, count: int, known: dict[Atom, list[int]]) -> list[int]:
    if atom.kind == "symbol":
        return list(range(count))
    if atom not in known:
        rows = zip(*(_values(arg, count, known) for arg in atom.args), strict=True)
        if atom.kind == "//":
            known[atom] = [numerator // divisor for numerator, divisor in rows]
        else:
            known[atom] = list(map(min if atom.kind == "min" else max, rows))
    return known[atom]
