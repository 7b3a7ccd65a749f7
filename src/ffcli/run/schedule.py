"""The order in which a run visits nodes, and when it lets each tensor go."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple

from ffcli.ir.graph import Graph, Node


class Scheduled(NamedTuple):
    """A node's turn in a run."""

    node: Node
    #: The tensors that nothing needs once this node has run.
    freed: tuple[str, ...]


def needed(graph: Graph, wanted: Collection[str]) -> list[Node]:
    """The nodes that the `wanted` tensors are computed from, in order."""
    names, nodes = set(wanted), []
    for node in reversed(graph.nodes):
        if any(tensor.name in names for tensor in node.outputs):
            names.update(filter(None, node.operands))
            nodes.append(node)
    return nodes[::-1]


def schedule(graph: Graph, wanted: Collection[str]) -> list[Scheduled]:
    """The needed nodes, with each source put off until its first use so that few weights are alive at once."""
    order: dict[str, Node] = {}
    nodes = needed(graph, wanted)
    for node in (node for node in nodes if node.operands):
        for producer in (graph.producers[name] for name in node.operands if name):
            order.setdefault(producer.name, producer)
        order[node.name] = node
    for node in nodes:
        order.setdefault(node.name, node)

    turns, seen = [], {"", *wanted}
    for node in reversed(order.values()):
        touched = dict.fromkeys((*node.operands, *(tensor.name for tensor in node.outputs)))
        turns.append(Scheduled(node, tuple(name for name in touched if name not in seen)))
        seen.update(touched)
    return turns[::-1]
