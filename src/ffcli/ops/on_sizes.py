"""Elementwise arithmetic on elements that are formulas. Truth values are formulas too, worth 0 or 1.

Each function gets the `Sizes` and one element of each operand, and returns None where no formula fits.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ffcli.ir import dim, ratio
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.ratio import Ratio, Real
from ffcli.ir.sizes import Sizes

Rule = Callable[..., Any]


def plainly(function: Rule) -> Rule:
    """A rule that asks nothing of the sizes."""
    return lambda sizes, *elements: function(*elements)


def on_whole_numbers(rule: Rule) -> Rule:
    """An integer rule, for floats that all hold whole numbers."""

    def apply(sizes: Sizes, *elements: Real) -> Any:
        ratios = [ratio.to_ratio(x) for x in elements]
        whole = [x.numerator for x in ratios if x is not None and x.denominator == 1]
        return rule(sizes, *whole) if len(whole) == len(elements) else None

    return apply


def on_numbers(rule: Rule) -> dict[str, Any]:
    """The facts of an operator that does the same to integers and to floats that hold them."""
    return {"on_integers": rule, "on_floats": on_whole_numbers(rule)}


def at_most(sizes: Sizes, a: Dim, b: Dim) -> Dim:
    """`a <= b`."""
    verdict = sizes.at_most(a, b)
    return dim.minimum(1, dim.maximum(0, b - a + 1)) if verdict is None else verdict


def less(sizes: Sizes, a: Dim, b: Dim) -> Dim:
    """`a < b`."""
    return at_most(sizes, a + 1, b)


def equal(sizes: Sizes, a: Dim, b: Dim) -> Dim:
    """`a == b`."""
    verdict = dim.equal(a, b)
    return dim.minimum(+at_most(sizes, a, b), +at_most(sizes, b, a)) if verdict is None else verdict


def truth(sizes: Sizes, x: Dim) -> Dim:
    """Whether `x` is not 0."""
    return sizes.minimum(1, sizes.maximum(x, -x))


def choose(condition: Dim, left: Dim, right: Dim) -> Dim:
    """`left if condition else right`."""
    return right + condition * (left - right)


def sign(sizes: Sizes, x: Dim) -> Dim:
    """-1, 0 or 1."""
    return sizes.minimum(1, sizes.maximum(-1, x))


def divide(sizes: Sizes, a: Dim, b: Dim) -> Dim | None:
    """Division towards zero."""
    if b == 0 or not (sizes.at_most(0, b) or sizes.at_most(b, 0)):
        return None
    if not sizes.at_most(0, b):
        a, b = -a, -b
    if (quotient := dim.exact_quotient(a, b)) is not None:
        return quotient
    if sizes.can_floor(a):
        return a // b
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def remainder(sizes: Sizes, a: Dim, b: Dim) -> Dim | None:
    """`a % b`, with the sign of the divisor as in Python."""
    if b == 0:
        return None
    if isinstance(b, Expr) and sizes.at_most(0, b):  # the prover has bounds only for a constant divisor
        for known in (b - 1, b - 1 - a % b, a % b):
            sizes.observe(known)
    return a % b


def truncate(sizes: Sizes, x: Expr | Ratio) -> Dim | None:
    """A cast to an integer type, which rounds towards zero."""
    return divide(sizes, x.numerator, x.denominator) if isinstance(x, Ratio) else x


def power(sizes: Sizes, base: Dim, exponent: Dim | float) -> Dim | None:
    """A small whole power, as a product."""
    return dim.product([base] * int(exponent)) if exponent in (0, 1, 2, 3, 4) else None
