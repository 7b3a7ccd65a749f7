"""The lines that rules are written in. They have Python's syntax, and are interpreted here, never run."""

from __future__ import annotations

import ast
import math
import operator
import warnings
from collections.abc import Callable, Collection, Mapping
from functools import reduce
from typing import Any, NamedTuple, TypeAlias

from ffcli.errors import Error, unknown
from ffcli.ir import dim
from ffcli.ir.dim import Expr
from ffcli.ir.dtype import is_float
from ffcli.ir.op import find_operator
from ffcli.rewrite.formula import Builder, Value
from ffcli.text import quote

MAX_LINE_CHARACTERS = 1000
MAX_LINE_DEPTH = 40
#: The most items in a list, characters in a text, or bits in an integer that a line may compute.
MAX_LENGTH = 4096

Names: TypeAlias = Mapping[str, Any]
Expression: TypeAlias = Callable[[Builder, Names], Any]


class Line(NamedTuple):
    """`a, b = body`, or a bare body."""

    targets: tuple[str, ...]
    body: ast.expr


def parse_line(text: str) -> Line:
    if len(text) > MAX_LINE_CHARACTERS:
        raise Error(f"a line of {len(text):,} characters is past the limit of {MAX_LINE_CHARACTERS:,}")
    try:
        with warnings.catch_warnings(action="ignore"):
            statements = ast.parse(text.strip()).body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise Error(f"cannot read it: {getattr(error, 'msg', 'it is not a formula')}") from None
    level: list[ast.AST] = list(statements)
    for _ in range(MAX_LINE_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
    if level:
        raise Error(f"it is nested past the limit of {MAX_LINE_DEPTH} levels", hint="name a part on a line of its own")
    match statements:
        case [ast.Expr(body)]:
            return Line((), body)
        case [ast.Assign([target], body)]:
            items = target.elts if isinstance(target, ast.Tuple) else [target]
            if items and len(names := [item.id for item in items if isinstance(item, ast.Name)]) == len(items):
                return Line(tuple(names), body)
    raise Error("expected one formula, or `name = formula`", hint="compare with ==" if "=" in text else None)


def _numeric(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """Python would repeat a list or format a text, to any length."""

    def apply(a: Any, b: Any) -> Any:
        if isinstance(a, tuple | str) or isinstance(b, tuple | str):
            raise TypeError("expected numbers, found a list or a text")
        return _bounded(function(a, b))

    return apply


def _at_most(a: Any, b: Any, gap: int = 0) -> bool:
    """`a + gap <= b`, which for symbolic sizes must hold whatever the symbols are."""
    if isinstance(a, Expr) or isinstance(b, Expr):
        if isinstance(a, float) or isinstance(b, float):
            return False
        return dim.at_most(a + gap, b) is True
    return bool(a < b if gap else a <= b)


_BINARY: dict[type[ast.AST], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: _numeric(operator.mul),
    ast.Div: operator.truediv,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: _numeric(operator.mod),
    ast.Pow: lambda a, b: a**b if isinstance(a, Value) else math.pow(a, b),
    ast.MatMult: operator.matmul,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Is: operator.eq,
    ast.IsNot: operator.ne,
    ast.LtE: _at_most,
    ast.Lt: lambda a, b: _at_most(a, b, 1),
    ast.GtE: lambda a, b: _at_most(b, a),
    ast.Gt: lambda a, b: _at_most(b, a, 1),
    ast.In: lambda a, b: a in b,
    ast.NotIn: lambda a, b: a not in b,
}


def _product(items: Any) -> Any:
    if any(isinstance(item, Value) for item in items):  # one line could add thousands of nodes
        raise TypeError("product takes numbers and sizes, not tensors")
    return reduce(_BINARY[ast.Mult], items, 1)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "len": len,
    "product": _product,
    "is_float": lambda x: is_float(x.dtype if isinstance(x, Value) else x),
    "from_front": lambda axes, rank: tuple(sorted(axis % rank for axis in axes)),
    "order": lambda rank: tuple(range(min(rank, MAX_LENGTH + 1))),
}
_PROPERTIES = ("shape", "rank", "dtype", "op", "uses")
_WORDS = {"true": True, "false": False, "null": None, "inf": math.inf}


def compile_expression(node: ast.expr, known: Collection[str]) -> Expression:
    """A function that gives the expression's value. `known` are the names that it may use."""
    function = _compile(node, known)

    def evaluate(builder: Builder, names: Names) -> Any:
        try:
            return function(builder, names)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise Error(f"{quote(ast.unparse(node))} has no value here: {error}") from None

    return evaluate


def _compile(node: ast.expr | None, known: Collection[str]) -> Expression:
    def lifted(function: Callable[..., Any], *parts: ast.expr | None) -> Expression:
        compiled = [_compile(part, known) for part in parts]
        return lambda b, names: _bounded(function(*(part(b, names) for part in compiled)))

    match node:
        case None:
            return lambda b, names: None
        case ast.Constant(int() | float() | str() | None as value):
            return lambda b, names: value
        case ast.Name(name) if name in known:
            return lambda b, names: names.get(name)
        case ast.Name(name) if name in _WORDS:
            return lambda b, names: _WORDS[name]
        case ast.Name(name):
            raise unknown("name", name, sorted(known))
        case ast.List(items) | ast.Tuple(items):
            return _compile_items(items, known)
        case ast.Attribute(owner, name):
            if name not in _PROPERTIES:
                raise unknown("property", name, _PROPERTIES)
            return lifted(lambda tensor: _property(tensor, name), owner)
        case ast.Subscript(items, index):
            return lifted(operator.getitem, items, index)
        case ast.Slice(start, end, step):
            return lifted(slice, start, end, step)
        case ast.UnaryOp(ast.USub() | ast.Not() as sign, operand):
            return lifted(operator.neg if isinstance(sign, ast.USub) else operator.not_, operand)
        case ast.BinOp(left, sign, right) if type(sign) in _BINARY:
            return lifted(_BINARY[type(sign)], left, right)
        case ast.Compare(first, signs, others):
            tests = [_BINARY[type(sign)] for sign in signs]
            return lifted(lambda *xs: all(test(xs[i], xs[i + 1]) for i, test in enumerate(tests)), first, *others)
        case ast.BoolOp(sign, parts):
            combine, clauses = all if isinstance(sign, ast.And) else any, [_compile(part, known) for part in parts]
            return lambda b, names: combine(clause(b, names) for clause in clauses)
        case ast.IfExp(test, body, otherwise):
            condition, first_choice, second_choice = (_compile(part, known) for part in (test, body, otherwise))
            return lambda b, names: (first_choice if condition(b, names) else second_choice)(b, names)
        case ast.Call(ast.Name(name), arguments, []) if name in _FUNCTIONS:
            return lifted(_FUNCTIONS[name], *arguments)
        case ast.Call(ast.Name(name), arguments, keywords):
            return _compile_call(name, arguments, keywords, known)
    raise Error(f"{quote(ast.unparse(node))} is not something that a rule can say")


def _compile_items(items: list[ast.expr], known: Collection[str]) -> Expression:
    parts = [
        _compile(item.value, known) if isinstance(item, ast.Starred) else _alone(_compile(item, known))
        for item in items
    ]
    return lambda b, names: _bounded(tuple(item for part in parts for item in part(b, names)))


def _alone(item: Expression) -> Expression:
    return lambda b, names: (item(b, names),)


def _compile_call(
    name: str, operands: list[ast.expr], keywords: list[ast.keyword], known: Collection[str]
) -> Expression:
    kind = find_operator(name)
    for keyword in keywords:
        if keyword.arg is not None and keyword.arg not in kind.model_fields:
            raise unknown("attribute", keyword.arg, kind.model_fields).within(kind.name)
    inputs = _compile_items(operands, known)
    # An attribute that is spelt out wins over the same one in `**attrs`.
    attrs = [(k.arg, _compile(k.value, known)) for k in sorted(keywords, key=lambda k: k.arg is not None)]

    def call(builder: Builder, names: Names) -> Any:
        values: dict[str, Any] = {}
        for key, value in attrs:
            values.update({key: value(builder, names)} if key else value(builder, names))
        return builder.call(kind.name, *inputs(builder, names), **values)

    return call


def _property(tensor: object, name: str) -> Any:
    if not isinstance(tensor, Value):
        raise TypeError(f"only a tensor has a {name}, and {quote(tensor)} is not one")
    return getattr(tensor, name)


def _bounded(value: Any) -> Any:
    length = len(value) if isinstance(value, tuple | str) else value.bit_length() if isinstance(value, int) else 0
    if length > MAX_LENGTH:
        raise ValueError(f"it is past the limit of {MAX_LENGTH:,} items or bits")
    if isinstance(value, tuple) and any(isinstance(x, tuple) and any(isinstance(y, tuple) for y in x) for x in value):
        raise ValueError("lists nest no more than two deep")
    return value
