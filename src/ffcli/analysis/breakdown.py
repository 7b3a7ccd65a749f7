"""A summary's rows: by scope, by node or by operator."""

from __future__ import annotations

from collections.abc import Iterator
from enum import StrEnum
from typing import NamedTuple

from ffcli.analysis.scopes import Scope, outline, scope_tree
from ffcli.analysis.summary import Amount, Counts, Summary
from ffcli.ir.graph import Node
from ffcli.ir.op import Op


class By(StrEnum):
    SCOPE = "scope"
    NODE = "node"
    OP = "op"


class Row(NamedTuple):
    name: str
    counts: Counts
    #: The operator, where the row is one node.
    op: str | None = None
    nodes: int = 1
    #: How many rows this one is inside, and its name less what those have said.
    level: int = 0
    label: str = ""
    #: The scopes that have the same counts and no row, by their last part.
    repeats: tuple[str, ...] = ()


def breakdown(summary: Summary, by: By, *, fold: bool = True) -> list[Row]:
    """Rows for the nodes that have something to count."""
    nothing = Counts()
    nodes = [node for node in summary.graph.nodes if summary.counts[node.name] != nothing]
    if by is By.NODE:
        return [Row(node.name, summary.counts[node.name], operator_name(node.op)) for node in nodes]
    if by is By.SCOPE:
        return list(_by_scope(summary, nodes, fold))
    groups: dict[str, list[Node]] = {}
    for node in nodes:
        groups.setdefault(operator_name(node.op), []).append(node)
    return [Row(name, summary.of(group), nodes=len(group)) for name, group in groups.items()]


def operator_name(op: Op) -> str:
    """An operator's name, which for one kept from ONNX says which it is."""
    return f"{op.name}:{op.title}" if op.family == "foreign" else op.name


def _by_scope(summary: Summary, nodes: list[Node], fold: bool) -> Iterator[Row]:
    """Scopes, and in them the nodes with parameters or multiply-accumulates. A scope's row covers the rest."""

    def matters(node: Node) -> bool:
        counts = summary.counts[node.name]
        return (counts.parameters, counts.macs) != (Amount(), Amount())

    def likeness(node: Node) -> tuple[str, Counts]:
        return node.op.name, summary.counts[node.name]

    closed: set[Scope[Node]] = set()
    for line in outline(scope_tree(nodes), likeness if fold else None):
        if isinstance(member := line.member, Node):
            if matters(member) and line.parent not in closed:
                yield Row(member.name, summary.counts[member.name], operator_name(member.op), 1, line.level, line.label)
            continue
        inside = list(member.nodes())
        layers = list(filter(matters, inside))
        if line.parent in closed or _is_one_layer(summary, member, layers):
            closed.add(member)
        if layers and line.parent not in closed:
            repeats = tuple(scope.label for scope in line.repeats)
            yield Row(".".join(member.path), summary.of(inside), None, len(inside), line.level, line.label, repeats)


def _is_one_layer(summary: Summary, scope: Scope[Node], layers: list[Node]) -> bool:
    """Whether rows inside would say nothing new: it has one such node, or just a product and its bias or norm."""
    if len(layers) != 2:
        return len(layers) < 2
    is_flat = all(len(node.scope) == scope.depth for node in layers)
    return is_flat and any(summary.counts[node.name].macs == Amount() for node in layers)
