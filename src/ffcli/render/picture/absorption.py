"""Which nodes are drawn inside another: weights, constants and sizes, and all but the last of a redistribution."""

from __future__ import annotations

from collections.abc import Container
from typing import NamedTuple

from ffcli.ir.graph import Graph, Node

#: Operators of other families that only change how a weight is stored.
_CONVERSIONS = ("cast", "identity")


class Absorbed(NamedTuple):
    """Names of nodes. The sets are for look-up only."""

    #: Computed from weights, constants and sizes alone, and drawn inside the first node that reads it.
    fixed: frozenset[str] = frozenset()
    #: The weight that each fixed node holds in some form, if it does.
    weights: dict[str, Node] | None = None
    #: Parallel operators that only feed another.
    passing: frozenset[str] = frozenset()


def absorbed(graph: Graph, keep: Container[str] = ()) -> Absorbed:
    """The nodes in `keep` are drawn whatever they are."""
    fixed, weights = _fixed_nodes(graph)
    results = {graph.producers[name].name for name in graph.outputs}
    passing, drawn = set(), set()
    for node in graph.nodes:
        if node.name not in fixed and node.op.family != "parallel":
            continue
        readers = [reader for tensor in node.outputs for reader in graph.consumers[tensor.name]]
        if node.name in keep or node.name in results or not readers:
            drawn.add(node.name)
        elif node.name not in fixed:
            if len(readers) == 1 and readers[0].op.family == "parallel" and readers[0].stage == node.stage:
                passing.add(node.name)
        elif node.name not in weights and _is_table(node) and sum(r.name not in fixed for r in readers) > 1:
            drawn.add(node.name)
    return Absorbed(frozenset(fixed - drawn), weights, frozenset(passing))


def is_quantization(node: Node) -> bool:
    return any(word in node.op.title.lower() for word in ("quantize", "qlinear", "integer"))


def _fixed_nodes(graph: Graph) -> tuple[set[str], dict[str, Node]]:
    fixed: set[str] = set()
    weights: dict[str, Node] = {}
    for node in graph.nodes:
        if node.op.family == "source":
            if node.op.name == "weight":
                weights[node.name] = node
            if node.op.name != "input":
                fixed.add(node.name)
            continue
        makers = [graph.producers[name].name for name in node.operands if name]
        if not makers or not fixed.issuperset(makers):
            continue
        held = [weights[name] for name in makers if name in weights]
        if len(held) == 1 and _only_converts(node):
            weights[node.name] = held[0]
        if node.name in weights or not held:
            fixed.add(node.name)
    return fixed, weights


def _only_converts(node: Node) -> bool:
    return node.op.family in ("movement", "parallel") or node.op.name in _CONVERSIONS or is_quantization(node)


def _is_table(node: Node) -> bool:
    """A computed tensor that is more than a few sizes, such as a mask or the angles of a rotary embedding."""
    return node.op.family != "source" and node.outputs[0].type.value is None
