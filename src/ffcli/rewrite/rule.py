"""A rule: a pattern, conditions, and a replacement."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, TypeAlias

from ffcli.errors import Error, within
from ffcli.rewrite.expression import Expression, Names, compile_expression, parse_line
from ffcli.rewrite.formula import Builder, Value
from ffcli.rewrite.pattern import Pattern, parse_pattern
from ffcli.text import counted, quote

Lines: TypeAlias = str | Sequence[str]

#: What stands for the outputs of the node that the match ends in, or for any tensors; None where the rule declines.
Replacement: TypeAlias = Value | Sequence[Value] | Mapping[Value, Value] | None


class Declined(Error):
    """Why a rule does not apply at a match. It is no fault of the rule's."""


class Compiled(NamedTuple):
    pattern: Pattern
    conditions: Sequence[tuple[str, Expression]]
    build: Callable[[Builder, Names], Replacement]


@dataclass(frozen=True, eq=False)
class Rule:
    """`match`, `where` and `replace` are lines as in a rules file. Several rules may share a name, as its cases.

    Where lines cannot say it, `replace` is a function of a builder and of any of the pattern's names.
    """

    name: str
    about: str
    match: Lines
    replace: Lines | Callable[..., Replacement]
    where: Lines = ()
    #: Whether the replacement may add to the graph's constraints.
    assumes: bool = False
    #: Whether the replacement may have another formula for the same size. The tensor keeps the one that it had.
    respells: bool = False
    #: Whether it leaves alone the nodes that come from any such rule.
    once: bool = False
    #: The file that a user's rule comes from. A replacement that does not fit is then an error.
    origin: str | None = None

    @cached_property
    def compiled(self) -> Compiled:
        with within("match"):
            pattern = parse_pattern(lines_of(self.match))
        with within("where"):
            conditions = [(text, _condition(text, pattern)) for text in lines_of(self.where)]
        with within("replace"):
            build = _by_name(self.replace) if callable(self.replace) else _by_lines(lines_of(self.replace), pattern)
        return Compiled(pattern, conditions, build)


def cases(name: str, about: str, *each: Mapping[str, Any]) -> list[Rule]:
    """The cases of one rule."""
    return [Rule(name, about, **fields) for fields in each]


def lines_of(lines: Lines) -> Sequence[str]:
    return [lines] if isinstance(lines, str) else lines


def _condition(text: str, pattern: Pattern) -> Expression:
    with within(quote(text)):
        targets, body = parse_line(text)
        if targets:
            raise Error("expected a condition", hint="compare with ==")
        return compile_expression(body, pattern.names)


def _by_name(function: Callable[..., Replacement]) -> Callable[[Builder, Names], Replacement]:
    parameters = list(inspect.signature(function).parameters)[1:]
    return lambda builder, names: function(builder, *map(names.get, parameters))


def _by_lines(lines: Sequence[str], pattern: Pattern) -> Callable[[Builder, Names], Replacement]:
    known, steps = set(pattern.names), []
    for number, text in enumerate(lines, 1):
        with within(quote(text)):
            targets, body = parse_line(text)
            if not targets and number < len(lines):
                raise Error("only the last line may go without `name =`")
            steps.append((targets, compile_expression(body, frozenset(known))))
            known.update(targets)
    if all(targets and pattern.results.isdisjoint(targets) for targets, _ in steps):
        raise Error("it replaces nothing", hint="define a name that the pattern defines, or end with a bare formula")

    def build(builder: Builder, found: Names) -> Replacement:
        names, replaced = dict(found), {}
        for targets, expression in steps:
            value = expression(builder, names)
            if not targets:
                replaced.update(pair_up(builder, value))
                continue
            names.update(zip(targets, _spread(value, len(targets)) if len(targets) > 1 else [value], strict=True))
            replaced.update((found[t], names[t]) for t in targets if t in pattern.results and t in found)
        return replaced

    return build


def pair_up(builder: Builder, result: Value | Sequence[Value]) -> dict[Value, Value]:
    """Each output of the node that the match ends in, with what stands for it."""
    outputs = [builder.value(tensor.name) for tensor in builder.node.outputs]
    return dict(zip(outputs, _spread(result, len(outputs)), strict=True))


def _spread(value: Any, count: int) -> Sequence[Any]:
    values = value if isinstance(value, tuple | list) else [value]
    if len(values) != count:
        raise Error(f"expected {counted(count, 'result')}, but the formula gives {len(values)}")
    return values
