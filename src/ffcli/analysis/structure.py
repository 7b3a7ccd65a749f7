"""A model as a plain DAG with costs, and its series-parallel decomposition."""

from __future__ import annotations

import math
from contextlib import suppress

from ffcli import sp
from ffcli.errors import Error
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import integer_shape
from ffcli.ops.constant import Constant
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Input, Weight
from ffcli.sp.dag import MAX_COST


def decompose(graph: Graph | sp.Dag, method: sp.Method | None = None) -> sp.Decomposition:
    """A series-parallel tree of a model's node names or a DAG's ids, by default from the first method that applies."""
    if isinstance(graph, sp.Dag):
        return sp.decompose(graph, method)
    return sp.decompose(to_dag(graph), method, sources=sources(graph))


def to_dag(graph: Graph) -> sp.Dag:
    """The nodes by name, each costing its work, or each costing 1 if any size is not known."""
    edges = ((producer.name, consumer.name) for producer, consumer in graph.edges())
    return sp.Dag((node.name for node in graph.nodes), edges, _costs(graph) if has_work(graph) else None)


def sources(graph: Graph) -> list[str]:
    """The names of the inputs, constants and weights, and of their chains of parallel operators."""
    found: dict[str, None] = {}
    for node in graph.nodes:
        fits = isinstance(node.op, Input | Constant | Weight | ParallelOp)
        if fits and all(graph.producers[name].name in found for name in node.inputs if name):
            found[node.name] = None
    return list(found)


def has_work(graph: Graph) -> bool:
    """Whether every size is an integer, so that work can be counted."""
    shapes = {tensor.type.shape for tensor in graph.tensors.values()}
    return all(integer_shape(shape) is not None for shape in shapes)


def _costs(graph: Graph) -> dict[sp.Node, float]:
    free = dict.fromkeys(sources(graph), 0)
    return {node.name: 0 if node.name in free else min(_work(graph, node), MAX_COST) for node in graph.nodes}


def _work(graph: Graph, node: Node) -> int:
    """Multiply-accumulates, or else the elements that it reads or writes."""
    operands = [tensor.shape for tensor in graph.operand_types(node)]
    outputs = [tensor.type.shape for tensor in node.outputs]
    with suppress(Error):  # an imported operator may not know its products
        if outputs and isinstance(macs := node.op.macs(outputs[0], *operands), int) and macs:
            return macs
    # A reduction reads more than it writes, but a lookup or a slice touches only what it returns.
    touched = outputs + operands * (node.op.family == "reduction")
    return max((math.prod(integer_shape(shape) or ()) for shape in touched), default=0)
