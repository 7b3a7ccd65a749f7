"""The parts of a graph that never see its data, and the layer that each stored piece belongs to."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ffcli.ir.graph import Graph, Node
from ffcli.ops.constant import Constant
from ffcli.ops.source import ShapeOf, Weight


def stored_nodes(graph: Graph) -> set[str]:
    """The names of weights, constants, and the nodes that read nothing else, such as a weight's transpose."""
    stored: set[str] = set()
    for node in graph.nodes:
        sources = [graph.producers[name].name for name in node.inputs if name]
        if isinstance(node.op, Weight | Constant) or (sources and stored.issuperset(sources)):
            stored.add(node.name)
    return stored


def size_arithmetic(graph: Graph) -> set[str]:
    """The names of the nodes that work out sizes, as exporters do with `shape`, `take` and `concat`."""
    stored = stored_nodes(graph)
    found: set[str] = set()
    for node in graph.nodes:
        sources = {graph.producers[name].name for name in node.inputs if name} - stored
        lists = all(tensor.type.shape is not None and len(tensor.type.shape) <= 1 for tensor in node.outputs)
        if isinstance(node.op, ShapeOf) or (sources and sources <= found and lists and node.op.family != "source"):
            found.add(node.name)
    return found


def owners(graph: Graph) -> Mapping[str, Node]:
    """For each stored node, the first node that uses it on data; or the end of its chain, where none does."""
    stored = stored_nodes(graph)
    place = {node.name: index for index, node in enumerate(graph.nodes)}
    found: dict[str, Node] = {}
    for node in reversed(graph.nodes):
        if node.name in stored:
            users = (found.get(user.name, user) for tensor in node.outputs for user in graph.consumers[tensor.name])
            found[node.name] = min(users, key=lambda user: (user.name in stored, place[user.name]), default=node)
    return found


def in_reading_order(graph: Graph) -> list[Node]:
    """The nodes, with each stored one moved to just before its owner, and into its owner's scope.

    Exporters put all weights first and give many no scope, which would hide that layers repeat.
    """
    owner = owners(graph)
    groups: dict[str, list[Node]] = {node.name: [] for node in graph.nodes}
    for node in graph.nodes:
        home = owner.get(node.name, node)
        groups[home.name].append(node if node.scope == home.scope else replace(node, scope=home.scope))
    return [node for group in groups.values() for node in group]
