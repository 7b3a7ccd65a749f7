"""Patterns, and how they are read from a rule's lines."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ffcli.errors import Error, unknown, within
from ffcli.ir.op import OPERATORS, Op, find_operator
from ffcli.rewrite.expression import Line, compile_expression, parse_line
from ffcli.rewrite.formula import WITH_SCALAR
from ffcli.text import counted, quote

MAX_PATTERN_OPERATORS = 64

_SIGNS = {ast.Add: "add", ast.Sub: "sub", ast.Mult: "mul", ast.Div: "div", ast.Pow: "pow", ast.MatMult: "matmul"}


class Variable(NamedTuple):
    """Anything, but the same thing wherever the name comes again."""

    name: str


class Number(NamedTuple):
    """A scalar constant: this one, or any."""

    value: float | Variable


class Either(NamedTuple):
    options: tuple[Term, ...]


class Named(NamedTuple):
    name: str
    term: Term


@dataclass(frozen=True)
class Call:
    """An output of a node with one of the operators `kinds`. `rest` and `others` name what is not spelt out."""

    kinds: tuple[str, ...]
    operands: tuple[Term, ...]
    attrs: tuple[tuple[str, Any], ...] = ()
    rest: str | None = None
    others: str | None = None
    #: The names of all outputs, where the line lists several, and which of them is meant.
    outputs: tuple[str, ...] = ()
    index: int = 0

    @cached_property
    def has_numbers(self) -> bool:
        return any(isinstance(operand, Number) for operand in self.operands)

    @cached_property
    def below(self) -> Sequence[frozenset[str]]:
        """For each operand that must come from an operator, those that it may come from."""
        return [frozenset(kinds_of(operand)) for operand in self.operands if kinds_of(operand)]


Term: TypeAlias = Variable | Number | Either | Named | Call


class Pattern(NamedTuple):
    #: The terms that no other uses. The first is the last line's, and is where a match is looked for.
    roots: tuple[Term, ...]
    names: frozenset[str]
    #: The names of tensors that the pattern computes, which a replacement may define anew.
    results: frozenset[str]


def parse_pattern(lines: Sequence[str]) -> Pattern:
    reader = _Reader()
    for text in lines:
        with within(quote(text)):
            reader.read(parse_line(text))
    roots = list(reader.unused.values())[::-1]
    reached = tensor_names(roots[0])
    for root in roots[1:]:
        if reached.isdisjoint(tensor_names(root)):
            raise Error("its lines share no tensor", hint="a pattern is one connected piece of a graph")
        reached |= tensor_names(root)
    return Pattern(tuple(roots), frozenset(reader.names), frozenset(reader.defined))


def kinds_of(term: Term) -> tuple[str, ...]:
    """The operators that a match for `term` may end in. There are none if it need not end in one."""
    match term:
        case Call():
            return (*term.kinds, *(WITH_SCALAR[kind] for kind in term.kinds if kind in WITH_SCALAR))
        case Named():
            return kinds_of(term.term)
        case Either() if all(options := [kinds_of(option) for option in term.options]):
            return tuple(kind for option in options for kind in option)
    return ()


def tensor_names(term: Term) -> set[str]:
    return {name for name, _ in distances(term)}


def distances(term: Term, steps: int = 0) -> list[tuple[str, int]]:
    """The tensors that a term names, each with the number of nodes from it to the term's result."""
    match term:
        case Variable(name) if name != "_":
            return [(name, steps)]
        case Named(name, inner):
            return [(name, steps), *distances(inner, steps)]
        case Either(options):
            return [pair for option in options for pair in distances(option, steps)]
        case Call():
            inner_pairs = (pair for operand in term.operands for pair in distances(operand, steps + 1))
            return [*((name, steps) for name in term.outputs), *inner_pairs]
    return []


class _Reader:
    def __init__(self) -> None:
        self.names: set[str] = set()
        self.defined: dict[str, Term] = {}
        self.unused: dict[tuple[str, ...], Term] = {}
        self._sizes: dict[str, int] = {}
        self._size = 0

    def read(self, line: Line) -> None:
        self._size = 0
        term = self._term(line.body)
        if not kinds_of(term):
            raise Error("expected an operator, as in relu(x)")
        if len(line.targets) > 1 and not isinstance(term, Call):
            raise Error("only one operator can give several outputs")
        for index, name in enumerate(line.targets):
            if name in self.names:
                raise Error(f"{quote(name)} is already in use", hint="define a name once, before the lines that use it")
            several = isinstance(term, Call) and len(line.targets) > 1
            self.defined[name] = replace(term, outputs=line.targets, index=index) if several else Named(name, term)  # type: ignore[type-var]
            self._sizes[name] = self._size
            self.names.add(name)
        self.unused[line.targets or (str(len(self.unused)),)] = self.defined[line.targets[0]] if line.targets else term

    def _term(self, node: ast.expr) -> Term:
        match node:
            case ast.Name(name) if name in self.defined:
                self.unused = {names: term for names, term in self.unused.items() if name not in names}
                self._grow(self._sizes[name])
                return self.defined[name]
            case ast.Name(name) if name != "inf":
                return self._variable(name)
            case ast.Call(ast.Name("number"), [ast.Name(name)], []):
                return Number(self._variable(name))
            case ast.Name() | ast.Constant(int() | float()) | ast.UnaryOp(ast.USub(), ast.Constant() | ast.Name("inf")):
                return Number(_literal(node))
            case ast.BinOp(left, ast.BitOr(), right):
                return Either((self._term(left), self._term(right)))
            case ast.BinOp(left, sign, right) if type(sign) in _SIGNS:
                return self._call((_SIGNS[type(sign)],), [left, right], [])
            case ast.UnaryOp(ast.USub(), operand):
                return self._call(("neg",), [operand], [])
            case ast.Call(function, operands, keywords):
                return self._call(_kinds(function), operands, keywords)
        raise Error(f"{quote(ast.unparse(node))} is not a pattern", hint="expected a name, a number or an operator")

    def _call(self, kinds: tuple[str, ...], operands: list[ast.expr], keywords: list[ast.keyword]) -> Call:
        self._grow(1)
        rest = None
        if operands and isinstance(last := operands[-1], ast.Starred):
            rest, operands = self._collector(last.value), operands[:-1]
        _check_count(kinds, len(operands), open_ended=rest is not None)
        others = next((self._collector(keyword.value) for keyword in keywords if keyword.arg is None), None)
        attrs = tuple((k.arg, self._attribute(kinds, k.arg, k.value)) for k in keywords if k.arg is not None)
        return Call(kinds, tuple(map(self._term, operands)), attrs, rest, others)

    def _attribute(self, kinds: tuple[str, ...], key: str, node: ast.expr) -> Any:
        for kind in kinds:
            if key not in OPERATORS[kind].model_fields:
                raise unknown("attribute", key, OPERATORS[kind].model_fields).within(kind)
        if isinstance(node, ast.Name) and node.id not in ("true", "false", "null", "inf"):
            return self._variable(node.id)
        return _literal(node)

    def _collector(self, node: ast.expr) -> str:
        if not isinstance(node, ast.Name):
            raise Error("expected a name after * or **")
        return self._variable(node.id).name

    def _variable(self, name: str) -> Variable:
        if name != "_":
            self.names.add(name)
        return Variable(name)

    def _grow(self, operators: int) -> None:
        self._size += operators
        if self._size > MAX_PATTERN_OPERATORS:
            raise Error(f"written out, the pattern is past the limit of {MAX_PATTERN_OPERATORS} operators")


def _check_count(kinds: tuple[str, ...], count: int, *, open_ended: bool) -> None:
    """Refuse a number of operands that the operator never has. How many weights it has depends on its attributes."""
    kind = OPERATORS[kinds[0]]
    weighted, least = kind.weight_names is not Op.weight_names, len(kind.operands)
    too_many = count > least + len(kind.optional) and not (weighted or kind.variadic)
    if len(kinds) == 1 and (too_many or (count < least and not open_ended)):
        raise Error(f"{kind.name} takes {counted(least, 'input')}, but the pattern gives it {count}")


def _kinds(node: ast.expr) -> tuple[str, ...]:
    match node:
        case ast.Name("_"):
            return tuple(OPERATORS)
        case ast.Name(name):
            return (find_operator(name).name,)
        case ast.BinOp(left, ast.BitOr(), right):
            return (*_kinds(left), *_kinds(right))
    raise Error(f"{quote(ast.unparse(node))} is not an operator")


def _literal(node: ast.expr) -> Any:
    if any(isinstance(part, ast.Call) for part in ast.walk(node)):
        raise Error(f"expected a name or a fixed value, found {quote(ast.unparse(node))}")
    return compile_expression(node, ())(None, {})  # type: ignore[arg-type]  # only a call needs a builder
