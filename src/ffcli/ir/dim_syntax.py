"""Reading sizes and constraints as people write them. The text is parsed, never evaluated."""

from __future__ import annotations

import ast
import operator
import re
import unicodedata
import warnings
from collections.abc import Callable
from functools import lru_cache
from keyword import iskeyword
from numbers import Integral

from ffcli.errors import Error
from ffcli.ir.constraints import Condition, Constraint, any_of
from ffcli.ir.dim import MAX_CHARACTERS, MAX_NESTING, MAX_TERMS, Dim, Expr, maximum, minimum, symbol
from ffcli.text import quote

#: The most bits in a number within a formula.
MAX_BITS = 4096

_OPERATORS: dict[type[ast.operator], Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
_GRAMMAR = "a size is made of integers, symbols, + - * // %, min and max"


def to_dim(value: object) -> Dim:
    """A size from an integer (also spelt `"256"` or `256.0`), an expression or its text."""
    if type(value) is int or isinstance(value, Expr):
        return value
    if isinstance(value, str):
        return _parse_dim(value)
    if isinstance(value, float) and value.is_integer():
        return int(value)
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    raise Error(f'expected an integer or a formula such as "batch", found {quote(value)}')


def to_symbol_name(text: str) -> str:
    """A name as the parser reads it within a formula, where the micro sign is the letter mu, say."""
    return unicodedata.normalize("NFKC", text)


def is_symbol_name(text: str) -> bool:
    """Whether a text can stand in a formula as it is."""
    reserved = iskeyword(text) or text in ("min", "max")
    return text.isidentifier() and not reserved and unicodedata.is_normalized("NFKC", text) and len(text) <= 200


def symbol_for(text: str) -> str:
    """A name as near to `text` as a formula allows: `batch_size` for `batch size`, and `past_1` for `past + 1`."""
    name = re.sub(r"\W+", "_", text[:100], flags=re.ASCII).strip("_") or "size"
    return name if is_symbol_name(name) else f"size_{name}"


def to_constraint(text: str) -> Condition:
    """A comparison of sizes, or several joined by `or`."""
    match _syntax(text):
        case ast.BoolOp(ast.Or(), options):
            if len(options) > MAX_NESTING:
                raise Error(f"a constraint of {len(options):,} alternatives is past the limit of {MAX_NESTING}")
            return any_of(_comparison(option, text) for option in options)
        case node:
            return _comparison(node, text)


def _comparison(node: ast.expr, text: str) -> Constraint:
    match node:
        case ast.Compare(ast.BinOp(left, ast.Mod(), right), [ast.Eq()], [ast.Constant(0)]):
            return Constraint(_dim(left, text), "%", _dim(right, text))
        case ast.Compare(left, [ast.Eq() | ast.GtE() as relation], [right]):
            return Constraint(_dim(left, text), "==" if isinstance(relation, ast.Eq) else ">=", _dim(right, text))
        case ast.Compare(left, [ast.LtE()], [right]):
            return Constraint(_dim(right, text), ">=", _dim(left, text))
    hint = 'write "a == b", "a >= b", "a <= b" or "a % b == 0", or join several such with "or"'
    raise Error(f"{quote(text)} is not a constraint", hint=hint)


@lru_cache(maxsize=1 << 12)
def _parse_dim(text: str) -> Dim:
    return _dim(_syntax(text), text)


def _syntax(text: str) -> ast.expr:
    # Spaces and brackets are not counted in the limit on a formula, so its text may be longer.
    if len(text) > 4 * MAX_CHARACTERS:
        raise Error(f"a formula of {len(text):,} characters is past the limit of {4 * MAX_CHARACTERS:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError):
        raise Error(f"{quote(text)} is not a formula", hint=_GRAMMAR) from None
    except (RecursionError, MemoryError):
        raise Error(f"{quote(text)} is past the limit of {MAX_TERMS} terms or {MAX_NESTING} levels") from None


def _dim(node: ast.expr, text: str, depth: int = 0, calls: int = 0) -> Dim:
    """Nested `calls` may flatten to few levels, but each costs proofs, so they have the limit as they are written."""
    if depth > 4 * MAX_NESTING or calls > MAX_NESTING:
        raise Error(f"{quote(text)} is past the limit of {MAX_NESTING} levels")
    steps = []  # a long sum leans left, and is walked with a loop
    while isinstance(node, ast.BinOp) and type(node.op) in _OPERATORS:
        steps.append((_OPERATORS[type(node.op)], node.right))
        node = node.left
    value = _operand(node, text, depth + 1, calls)
    for apply, right in reversed(steps):
        try:
            value = _bounded(apply(value, _dim(right, text, depth + 1, calls)), text)
        except ZeroDivisionError:
            raise Error(f"{quote(text)} divides by zero") from None
    return value


def _bounded(size: Dim, text: str) -> Dim:
    if isinstance(size, int) and size.bit_length() > MAX_BITS:
        raise Error(f"{quote(text, 40)} has a number past the limit of {MAX_BITS:,} bits")
    return size


def _operand(node: ast.expr, text: str, depth: int, calls: int) -> Dim:
    match node:
        case ast.Constant(int() | float() as number):
            return _bounded(to_dim(number), text)
        case ast.Name(name) if not iskeyword(name):  # Python reads full-width letters as plain ones
            return symbol(name)
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return _dim(operand, text, depth, calls) * (-1 if isinstance(sign, ast.USub) else 1)
        case ast.Call(ast.Name("min" | "max" as name), [_, *_] as args, []):
            if len(args) > MAX_NESTING:
                raise Error(f"{name} of {len(args):,} sizes is past the limit of {MAX_NESTING}")
            return (minimum if name == "min" else maximum)(*(_dim(arg, text, depth, calls + 1) for arg in args))
        case ast.BinOp(op=ast.Div()):
            raise Error(f"{quote(text)} uses /", hint="sizes are integers: divide with //")
    raise Error(f"{quote(text)} is not a formula", hint=_GRAMMAR)
