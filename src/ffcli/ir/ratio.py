"""Sizes on their way through floating-point arithmetic, as in `floor(height * 0.5)`.

A result is followed only while rounding cannot change the integers on either side of it. That holds for
sizes below 2**24, which single precision holds exactly.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import lru_cache
from typing import TypeAlias

from ffcli.ir.dim import Dim, Expr, at_most, exact_quotient
from ffcli.lazy import np

MAX_DENOMINATOR = 1024
#: A scale that is no binary fraction is taken for a nearby fraction if the two agree on every size up to this.
CHECKED_SIZES = 1 << 16


@dataclass(frozen=True, slots=True)
class Ratio:
    """A quotient of sizes. The denominator is positive."""

    numerator: Dim
    denominator: Dim

    @property
    def is_exact(self) -> bool:
        """Whether floating point holds it with no rounding."""
        return isinstance(self.denominator, int) and self.denominator.bit_count() == 1

    def floor(self) -> Dim:
        """The quotient, rounded down."""
        return self.numerator // self.denominator

    def ceil(self) -> Dim:
        """The quotient, rounded up."""
        return -(-self.numerator // self.denominator)


Real: TypeAlias = "int | float | Expr | Ratio"


def to_ratio(x: Real) -> Ratio | None:
    """A number or a size as a ratio. None for a float that is no small binary fraction."""
    if isinstance(x, float):
        small = abs(x) < 2**31 and (x * MAX_DENOMINATOR).is_integer()
        return Ratio(*x.as_integer_ratio()) if small else None
    return x if isinstance(x, Ratio) else Ratio(x, 1)


def add(x: Real, y: Real) -> Real | None:
    """`x + y`, or None if rounding could change it."""
    a, b = to_ratio(x), to_ratio(y)
    if a is None or b is None or not ((a.is_exact and b.is_exact) or 1 in (a.denominator, b.denominator)):
        return None
    return _reduced(a.numerator * b.denominator + b.numerator * a.denominator, a.denominator * b.denominator)


def negate(x: Real) -> Real:
    """`-x`, which never rounds."""
    return Ratio(-x.numerator, x.denominator) if isinstance(x, Ratio) else -x


def multiply(x: Real, y: Real) -> Real | None:
    """`x * y`, or None if rounding could change it."""
    a, b = to_ratio(x), to_ratio(y)
    if a is None or b is None:
        scale, size = (x, y) if a is None else (y, x)
        if not isinstance(size, Expr) or (near := _nearby(scale, both_ways=True)) is None:
            return None
        return _reduced(size * near.numerator, near.denominator)
    if not (a.is_exact and b.is_exact):
        return None
    return _reduced(a.numerator * b.numerator, a.denominator * b.denominator)


def divide(x: Real, y: Real) -> Real | None:
    """`x / y`, or None if rounding could change it or `y` may not be positive."""
    a, b = to_ratio(x), to_ratio(y)
    if a is None or b is None or not (a.is_exact and b.is_exact) or b.numerator == 0 or not at_most(0, b.numerator):
        return None
    return _reduced(a.numerator * b.denominator, a.denominator * b.numerator)


def scaled(size: Dim, scale: Real) -> Dim | None:
    """`floor(size * scale)` in single precision, if a formula gives that."""
    if isinstance(scale, float) and isinstance(size, int):
        return int(np.float32(size) * np.float32(scale))
    ratio = to_ratio(scale) or _nearby(scale, both_ways=False)
    if ratio is None or (isinstance(scale, Ratio) and not scale.is_exact):
        return None
    return size * ratio.numerator // ratio.denominator


def _reduced(numerator: Dim, denominator: Dim) -> Real:
    whole = exact_quotient(numerator, denominator)
    if whole is None:
        return Ratio(numerator, denominator)
    return float(whole) if isinstance(whole, int) else whole


@lru_cache(maxsize=256)
def _nearby(scale: float, *, both_ways: bool) -> Ratio | None:
    from fractions import Fraction

    if not 0 < scale < MAX_DENOMINATOR:
        return None
    top, bottom = Fraction(scale).limit_denominator(MAX_DENOMINATOR).as_integer_ratio()
    sizes = np.arange(CHECKED_SIZES)
    products = sizes.astype(np.float32) * np.float32(scale)
    floors_agree = (np.floor(products) == sizes * top // bottom).all()
    ceilings_agree = (np.ceil(products) == -(-sizes * top // bottom)).all()
    return Ratio(top, bottom) if floors_agree and (ceilings_agree or not both_ways) else None
