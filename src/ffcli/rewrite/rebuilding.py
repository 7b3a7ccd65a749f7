"""Inferring a graph again, where a rewrite has found out what a size that depended on data is.

A fresh symbol stands for a size that inference could not tell. It may turn out to be another one, a number or a
formula: when two equal nodes are merged, when an operand becomes a constant, or when an If gives way to the branch
that it takes. Every shape and attribute after that point changes, so the graph is built again.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ffcli.analysis.branches import add_branch, is_if, taken_branch
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import within
from ffcli.ir.dim import Dim, Expr, substitute, symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ops.constant import Constant
from ffcli.ops.foreign import Onnx
from ffcli.ops.source import Weight


def inline_decided(graph: Graph) -> Graph:
    """The graph with the branch that is taken in the place of each If whose condition is known."""
    decided = any(is_if(node.op) and taken_branch(graph.tensors[node.inputs[0]]) for node in graph.nodes)
    if not decided:
        return graph
    inlined = rebuilt(graph, {})
    # The weights of a branch that is not taken go with it.
    orphans = {name for name, readers in inlined.consumers.items() if not readers and graph.consumers.get(name)}
    orphans -= set(graph.outputs)
    nodes = [n for n in inlined.nodes if not (isinstance(n.op, Weight | Constant) and n.outputs[0].name in orphans)]
    return replace(inlined, nodes=tuple(nodes))


def rebuilt(graph: Graph, found: Mapping[str, Dim]) -> Graph:
    """The graph with the sizes `found` for some fresh symbols, and with whatever else its operands now settle."""
    assembler = Assembler(graph.mesh)
    assembler.sizes.reserve(graph.symbols)
    assembler.names.reserve([*graph.tensors, *(node.name for node in graph.nodes)])
    renamed = dict(found)
    seen: set[str] = set()
    for node in graph.nodes:
        _add(assembler, node, renamed)
        for tensor in node.outputs:
            for old, new in zip(tensor.type.shape or (), assembler.tensors[tensor.name].type.shape or (), strict=False):
                if isinstance(old, Expr) and old.text in old.symbols and old.text not in seen and new != old:
                    renamed.setdefault(old.text, new)
            seen |= symbols(tensor.type.shape or ())
    for constraint in graph.constraints:
        assembler.assume(constraint.substitute(renamed))
    built = assembler.finish(graph.name, graph.outputs)
    return replace(graph, nodes=built.nodes, constraints=built.constraints, plan=None)


def _add(assembler: Assembler, node: Node, renamed: Mapping[str, Dim]) -> None:
    op = node.op.substitute(renamed)
    inlines = is_if(op) and not assembler.mesh and not node.mapping
    if isinstance(op, Onnx) and inlines and (branch := taken_branch(assembler.tensors[node.inputs[0]])):
        with within(str(node)):
            add_branch(assembler, op, node.inputs, branch, node.scope, [tensor.name for tensor in node.outputs])
        return
    stated = []
    for tensor in node.outputs:
        shape = tensor.type.shape and tuple(substitute(size, renamed) for size in tensor.type.shape)
        stated.append(Stated.of(tensor)._replace(shape=shape, binding=False))
    assembler.add(
        node.name, assembler.resolved(op, node.inputs), node.inputs, stated, scope=node.scope, stage=node.stage
    )
