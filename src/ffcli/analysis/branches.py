"""The branches of an ONNX If as ordinary nodes, which can be counted, drawn, or put in the If's place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.analysis.measures import node_macs
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error
from ffcli.ir.dim import Dim, maximum, minimum, symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import Tensor
from ffcli.ir.values import is_known
from ffcli.ops.constant import Constant
from ffcli.ops.foreign import Onnx
from ffcli.ops.source import Held, Input, Weight

BRANCHES = ("then_branch", "else_branch")


def is_if(op: Op) -> bool:
    """Whether an operator is ONNX's If."""
    return isinstance(op, Onnx) and op.kind == "If"


def taken_branch(condition: Tensor) -> str | None:
    """The attribute that holds the branch which a condition chooses, if its value is known."""
    value = condition.type.value
    return BRANCHES[not value[0]] if value and isinstance(value[0], int) else None


def branches_of(graph: Graph, node: Node) -> dict[str, Graph]:
    """Each branch of an If that can be taken, as a graph. It reads the outer tensors under their outer names.

    Outer weights and constants are weights and constants in it, and any other outer tensor is an input.
    """
    op = node.op
    if not isinstance(op, Onnx) or not is_if(op):
        return {}
    taken = taken_branch(graph.tensors[node.inputs[0]])
    graphs = {}
    for branch in [taken] if taken else BRANCHES:
        assembler = Assembler()
        assembler.sizes.reserve(graph.symbols)
        assembler.names.reserve(graph.tensors)
        for name in dict.fromkeys(node.inputs[1:]):
            assembler.add(name, _source(graph, name), scope=graph.producers[name].scope)
        try:
            outputs = add_branch(assembler, op, node.inputs, branch, node.scope)
        except Error:  # a branch that cannot work on these shapes is not the one taken
            continue
        built = assembler.finish(f"{node.name}.{branch}", outputs)
        read = {*outputs, *(name for inner in built.nodes for name in inner.inputs)}
        nodes = tuple(n for n in built.nodes if n.outputs[0].name in read or n.outputs[0].name not in node.inputs)
        graphs[branch] = replace(built, nodes=nodes, values=graph.values, metadata=graph.metadata)
    return graphs


def macs_range(graph: Graph) -> tuple[Dim, Dim] | None:
    """The fewest and the most multiply-accumulates, whichever branches are taken, if all of them can be counted."""
    least: Dim = 0
    most: Dim = 0
    for node in graph.nodes:
        try:
            low = high = node_macs(graph, node)
        except Error:
            ranges = [macs_range(branch) for branch in branches_of(graph, node).values()]
            known = [each for each in ranges if each is not None]
            if not known or len(known) < len(ranges):
                return None
            low, high = minimum(*(each[0] for each in known)), maximum(*(each[1] for each in known))
        least, most = least + low, most + high
    # A size that only a branch finds has no name outside it.
    return (least, most) if symbols((least, most)).issubset(graph.symbols) else None


def _source(graph: Graph, name: str) -> Op:
    op, tensor = graph.producers[name].op, graph.tensors[name].type
    if isinstance(op, Weight | Constant):
        return op
    if is_known(tensor):
        return make_op("constant", {"shape": tensor.shape, "dtype": tensor.dtype, "value": tensor.value})
    held = tensor.contents and Held(shape=tensor.contents.shape, dtype=tensor.contents.dtype)
    return Input(shape=tensor.shape, dtype=tensor.dtype or "float32", holds=held)


def add_branch(
    assembler: Assembler,
    op: Onnx,
    inputs: Sequence[str],
    branch: str,
    scope: tuple[str, ...],
    names: Sequence[str] = (),
) -> list[str]:
    """Add the nodes of one branch of an If on `inputs`, and give its results. Those are called `names`, if given.

    An If inside it whose condition is known gives way to its own branch in turn.
    """
    from ffcli.ops.onnx.subgraphs import inner_operator

    body: Mapping[str, Any] = op.attributes[branch]["graph"]
    results = [body["outputs"][place] for place in op.outputs]
    wanted = dict(zip(reversed(results), reversed(names), strict=False))
    visible = {"": ""} | dict(zip(op.captures, inputs[len(inputs) - len(op.captures) :], strict=True))
    for fields in body["nodes"]:
        inner, made = inner_operator(fields), list(filter(None, fields["outputs"]))
        operands = [visible[name] for name in (*fields["inputs"], *inner.captures)]
        outputs = [wanted.get(name) or assembler.names.claim(name) for name in made]
        inner_scope = (*scope, *filter(None, fields["name"].split("/")[:-1]))
        if is_if(inner) and (taken := taken_branch(assembler.tensors[operands[0]])):
            add_branch(assembler, inner, operands, taken, scope, outputs)
        else:
            name = fields["name"] if fields["name"] not in ("", *made) else outputs[0]
            name = name if name == outputs[0] and name not in assembler.nodes else assembler.names.claim(name)
            resolved = assembler.resolved(inner, operands)
            assembler.add(name, resolved, operands, list(map(Stated, outputs)), scope=inner_scope)
        visible.update(zip(made, outputs, strict=True))
    for result, name in zip(results, names, strict=False):
        if visible[result] != name:  # it is an outer tensor, or another of the results
            copy = assembler.resolved(Onnx(type="Identity", opset=op.opset), [visible[result]])
            assembler.add(
                assembler.names.claim(f"{name}.identity"), copy, [visible[result]], [Stated(name)], scope=scope
            )
    return list(names) or [visible[result] for result in results]
