"""Finding the ways in which a pattern fits a graph at one node, by backtracking."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

from ffcli.ir.dtype import BITS
from ffcli.ir.graph import Node
from ffcli.ir.tensor import Tensor
from ffcli.rewrite.draft import Draft, given_operands
from ffcli.rewrite.formula import WITH_SCALAR
from ffcli.rewrite.pattern import Call, Either, Named, Number, Pattern, Term, Variable, distances

_COMMUTATIVE = frozenset({"add", "mul", "max", "min", "equal", "logical_and", "logical_or"})
_WITHOUT_SCALAR = {twin: name for name, twin in WITH_SCALAR.items()}

#: What a node computes with: a tensor, or the number that a scalar operator holds.
_Operand: TypeAlias = Tensor | float


class Match(NamedTuple):
    names: dict[str, Any]
    nodes: tuple[Node, ...]

    def bind(self, name: str | None, value: Any) -> Match | None:
        """This match with one more name, or None if the name already stands for something else."""
        if name is None or name == "_":
            return self
        if name in self.names:
            return self if self.names[name] == value else None
        return Match({**self.names, name: value}, self.nodes)


def find(pattern: Pattern, draft: Draft, node: Node) -> Iterator[Match]:
    """The matches that end in `node`."""
    for match in _term(pattern.roots[0], node.outputs[0], Match({}, ()), draft):
        yield from _other_roots(pattern.roots[1:], [node.name], match, draft)


def _other_roots(roots: Sequence[Term], taken: list[str], match: Match, draft: Draft) -> Iterator[Match]:
    """Further roots are looked for downstream of a tensor that they share with the match so far."""
    if not roots:
        yield match
        return
    shared = [(steps, name) for name, steps in distances(roots[0]) if isinstance(match.names.get(name), Tensor)]
    candidates: dict[str, Node] = {}
    for steps, name in sorted(dict.fromkeys(shared)):
        level = [draft.producer(match.names[name].name)]
        for _ in range(steps):
            level = list({r.name: r for n in level for t in n.outputs for r in draft.readers(t.name)}.values())
        candidates.update((node.name, node) for node in level if node.name not in taken)
    for node in candidates.values():
        for wider in _term(roots[0], node.outputs[0], match, draft):
            yield from _other_roots(roots[1:], [*taken, node.name], wider, draft)


def _term(term: Term, operand: _Operand, match: Match, draft: Draft) -> Iterator[Match]:
    if isinstance(term, Either):
        for option in term.options:
            yield from _term(option, operand, match, draft)
    elif isinstance(term, Number):
        if found := _number(term, operand, match):
            yield found
    elif not isinstance(operand, Tensor):
        return
    elif isinstance(term, Call):
        yield from _call(term, operand, match, draft)
    elif term.name in match.names:
        if match.names[term.name] == operand:
            yield match
    elif found := match.bind(term.name, operand):
        yield from _term(term.term, operand, found, draft) if isinstance(term, Named) else [found]


def _call(call: Call, tensor: Tensor, match: Match, draft: Draft) -> Iterator[Match]:
    node = draft.producer(tensor.name)
    kind = node.op.name
    if kind not in call.kinds and _WITHOUT_SCALAR.get(kind) not in call.kinds:
        return
    if call.below:  # most attempts fail here, before anything is bound
        below = [draft.producer(name).op.name for name in node.inputs if name]
        if any(kinds.isdisjoint(below) for kinds in call.below):
            return
    operands: list[Any] = [draft.tensors.get(name) for name in given_operands(node)]
    if kind not in call.kinds:
        kind, operands = _WITHOUT_SCALAR[kind], [*operands, vars(node.op)["value"]]
    count = len(call.operands)
    if len(operands) < count or (len(operands) > count and call.rest is None):
        return
    found = _attributes(call, node, tensor, match)
    if found := found and found.bind(call.rest, tuple(operands[count:])):
        found = Match(found.names, (*found.nodes, node))
        commutes = kind in _COMMUTATIVE and count == 2 and operands[0] is not operands[1]
        for order in (operands, operands[::-1])[: 1 + commutes]:
            if not (call.has_numbers and _numbers_add_axes(call.operands, order)):
                yield from _operands(call.operands, order, found, draft)


def _numbers_add_axes(terms: Sequence[Term], operands: Sequence[_Operand]) -> bool:
    """A constant that broadcasts the other operands to a higher rank is more than a number."""
    ranks = [0, 0]
    for term, operand in zip(terms, operands, strict=False):
        if isinstance(operand, Tensor):
            side = isinstance(term, Number)
            ranks[side] = max(ranks[side], len(operand.type.shape or ()))
    return ranks[True] > ranks[False]


def _operands(terms: Sequence[Term], operands: Sequence[_Operand], match: Match, draft: Draft) -> Iterator[Match]:
    if not terms:
        yield match
        return
    for wider in _term(terms[0], operands[0], match, draft):
        yield from _operands(terms[1:], operands[1:], wider, draft)


def _attributes(call: Call, node: Node, tensor: Tensor, match: Match) -> Match | None:
    """The match with the node's attributes and outputs bound."""
    attrs = vars(node.op)
    pairs: list[tuple[str | None, Any]] = []
    for key, wanted in call.attrs:
        if isinstance(wanted, Variable):
            pairs.append((wanted.name, attrs[key]))
        elif attrs[key] != wanted and attrs[key] != (wanted,):
            return None
    if call.others:
        pairs.append((call.others, {key: value for key, value in attrs.items() if key not in dict(call.attrs)}))
    if call.outputs:
        if len(call.outputs) != len(node.outputs) or node.outputs[call.index].name != tensor.name:
            return None
        pairs += zip(call.outputs, node.outputs, strict=True)
    for name, value in pairs:
        if (wider := match.bind(name, value)) is None:
            return None
        match = wider
    return match


def _number(term: Number, operand: _Operand, match: Match) -> Match | None:
    number: Any = operand
    if isinstance(operand, Tensor):
        number = operand.type.value[0] if operand.type.value and len(operand.type.value) == 1 else None
    if not isinstance(number, int | float):
        return None
    if isinstance(term.value, Variable):
        return match.bind(term.value.name, number)
    if isinstance(term.value, int):
        return match if number == term.value else None
    # A fraction is found as the model's own type has rounded it.
    tensors = [tensor for tensor in match.nodes[-1].outputs if tensor.type.dtype] if match.nodes else []
    narrow = any((BITS[tensor.dtype] or 0) == 16 for tensor in tensors)
    return match if math.isclose(number, term.value, rel_tol=4e-3 if narrow else 1e-6) else None
