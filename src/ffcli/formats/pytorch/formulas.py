"""Reading the sizes of an exported program, which are sympy's printed forms. They are parsed, never evaluated.

An example is `FloorDiv(Add(Symbol('s0', positive=True, integer=True), Integer(-1)), Integer(2))`.
"""

from __future__ import annotations

import ast
import operator
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache, reduce
from typing import Any

from ffcli.errors import Error
from ffcli.ir import dim, ratio
from ffcli.ir.dim import MAX_CHARACTERS, Dim, Expr
from ffcli.ir.ratio import Ratio, Real

_MAX_POWER = 16
_MAX_BITS = 256


@lru_cache(maxsize=1 << 12)
def parse_formula(text: str) -> Dim | None:
    """A size with PyTorch's names for its symbols, or None for one that no formula of ours gives."""
    if len(text) > 10 * MAX_CHARACTERS:
        return None
    with suppress(ArithmeticError, Error, MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text, mode="eval").body
        return _whole(_value(tree))
    return None


def _value(node: ast.expr) -> Real:
    match node:
        case ast.Constant(int(number)):
            return number
        case ast.UnaryOp(ast.USub(), operand):
            return ratio.negate(_value(operand))
        case ast.Call(ast.Name("Symbol"), [ast.Constant(str(name))]) if name.isascii() and name.isidentifier():
            return dim.symbol(name)
        case ast.Call(ast.Name("Float"), [ast.Constant(str(digits))]):
            return float(digits)
        case ast.Call(ast.Name(function), arguments) if function in _FUNCTIONS:
            value = _FUNCTIONS[function](*map(_value, arguments))
            if value is not None and not (isinstance(value, int) and value.bit_length() > _MAX_BITS):
                return value
    raise ValueError


def _whole(value: Real) -> Dim:
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if not isinstance(value, int | Expr):
        raise ValueError
    return value


def _on_whole(function: Callable[..., Dim]) -> Callable[..., Dim]:
    return lambda *values: function(*map(_whole, values))


def _chained(exact: Callable[[Any, Any], Any], rounded: Callable[[Any, Any], Real | None]) -> Callable[..., Real]:
    def apply(a: Real, b: Real) -> Real:
        result = exact(a, b) if isinstance(a, int | Expr) and isinstance(b, int | Expr) else rounded(a, b)
        if result is None:
            raise ValueError
        return result

    return lambda *values: reduce(apply, values)


def _rounded(way: Callable[[Ratio], Dim]) -> Callable[[Real], Dim | None]:
    return lambda value: None if (quotient := ratio.to_ratio(value)) is None else way(quotient)


def _power(base: Dim, exponent: Dim) -> Dim:
    if not isinstance(exponent, int) or not 0 <= exponent <= _MAX_POWER:
        raise ValueError
    return dim.product([base] * exponent)


_FUNCTIONS: dict[str, Callable[..., Real | None]] = {
    **dict.fromkeys(("Integer", "ToFloat", "Identity"), lambda value: value),
    **dict.fromkeys(("Rational", "IntTrueDiv", "FloatTrueDiv"), ratio.divide),
    **dict.fromkeys(("FloorDiv", "CleanDiv"), _on_whole(operator.floordiv)),
    **dict.fromkeys(("Mod", "PythonMod"), _on_whole(operator.mod)),
    **dict.fromkeys(("Pow", "PowByNatural"), _on_whole(_power)),
    # Sizes are not negative, so rounding towards zero rounds down.
    **dict.fromkeys(("FloorToInt", "TruncToInt", "TruncToFloat", "floor"), _rounded(Ratio.floor)),
    **dict.fromkeys(("CeilToInt", "ceiling"), _rounded(Ratio.ceil)),
    "Add": _chained(operator.add, ratio.add),
    "Mul": _chained(operator.mul, ratio.multiply),
    "CeilDiv": _on_whole(dim.ceil_divide),
    "Min": _on_whole(dim.minimum),
    "Max": _on_whole(dim.maximum),
    "Abs": _on_whole(lambda size: dim.maximum(size, -size)),
}
