"""Making an exporter's graph fit to draw: its primitives become layers, and the branches of each If are opened."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from ffcli.analysis.branches import branches_of, is_if
from ffcli.ir.graph import Graph, Node
from ffcli.ir.names import Names


def is_imported(graph: Graph) -> bool:
    """Only a graph that was read from ONNX or from PyTorch comes with values, or with a file's notes on itself."""
    return bool(graph.metadata or graph.values)


def rewritten(graph: Graph, *, recognize: bool) -> Graph:
    """The graph without its arithmetic on sizes, and with `recognize` in norms, attention and linear layers.

    A plan's nodes are what was priced, and an error is best seen among the file's own nodes, so those stay.
    """
    if graph.plan is not None or any(node.op.family == "parallel" or node.error for node in graph.nodes):
        return graph
    from ffcli.rewrite.simplify import tidy
    from ffcli.rewrite.substitute import substitute

    return substitute(graph, "recognize") if recognize else tidy(graph)


def with_branches(graph: Graph, prepare: Callable[[Graph], Graph]) -> Graph:
    """The graph with the nodes of each If's branches before it, in the scopes `then` and `else`.

    Each branch first goes through `prepare`. The If then reads its condition and what both branches give. The result
    is for drawing: it cannot be run.
    """
    if not any(is_if(node.op) for node in graph.nodes):
        return graph
    node_names, tensor_names = Names({node.name for node in graph.nodes}), Names(graph.tensors)
    nodes: list[Node] = []
    for node in graph.nodes:
        branches = {} if node.error else branches_of(graph, node)
        if not branches:
            nodes.append(node)
            continue
        results: list[str] = []
        for attribute, branch in branches.items():
            branch = with_branches(prepare(branch), prepare)
            scope = (*node.scope, attribute.removesuffix("_branch"))
            renamed = {name: name for name in node.inputs}
            for inner in branch.nodes:
                if inner.inputs or inner.outputs[0].name not in renamed:
                    renamed.update((tensor.name, tensor_names.claim(tensor.name)) for tensor in inner.outputs)
                    nodes.append(_moved(inner, node_names.claim(inner.name), renamed, scope))
            results += [renamed[name] for name in branch.outputs]
        nodes.append(replace(node, inputs=(node.inputs[0], *results, *_unread(node, branches))))
    return replace(graph, nodes=tuple(nodes))


def _moved(node: Node, name: str, tensors: dict[str, str], scope: tuple[str, ...]) -> Node:
    """A branch's node among the outer ones. Its own scope starts with the If's, which `scope` has too."""
    inputs = tuple(tensors[tensor] if tensor else "" for tensor in node.inputs)
    outputs = tuple(replace(tensor, name=tensors[tensor.name]) for tensor in node.outputs)
    return replace(node, name=name, inputs=inputs, outputs=outputs, scope=(*scope, *node.scope[len(scope) - 1 :]))


def _unread(node: Node, branches: dict[str, Graph]) -> list[str]:
    """What only a branch that cannot be taken reads. It stays with the If, so as not to be left loose."""
    return [name for name in node.inputs[1:] if not any(name in branch.tensors for branch in branches.values())]
