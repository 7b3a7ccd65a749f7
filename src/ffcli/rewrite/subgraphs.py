"""Simplifying ONNX's control flow: an If whose condition is known, and the constants inside the subgraphs that stay."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.analysis.branches import add_branch, is_if, taken_branch
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, within
from ffcli.ir.dim import Dim, Expr, substitute, symbols
from ffcli.ir.fields import plain
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import Graph, Node
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, TensorType
from ffcli.ir.values import is_known, is_symbolic
from ffcli.ops.foreign import Onnx


def inline_decided(graph: Graph) -> Graph:
    """The graph with the branch that is taken in the place of each If whose condition is known.

    It is built again, since a size that was a fresh symbol of the If is now one that a node of the branch gives.
    """
    if graph.mesh or not any(is_if(node.op) and taken_branch(graph.tensors[node.inputs[0]]) for node in graph.nodes):
        return graph
    assembler = Assembler()
    assembler.sizes.reserve(graph.symbols)
    assembler.names.reserve([*graph.tensors, *(node.name for node in graph.nodes)])
    renamed: dict[str, Dim] = {}
    seen: set[str] = set()
    for node in graph.nodes:
        _add(assembler, node, renamed)
        for tensor in node.outputs:
            for old, new in zip(tensor.type.shape or (), assembler.tensors[tensor.name].type.shape or (), strict=False):
                if isinstance(old, Expr) and old.text in old.symbols and old.text not in seen and new != old:
                    renamed[old.text] = new
            seen |= symbols(tensor.type.shape or ())
    for constraint in graph.constraints:
        assembler.assume(constraint.substitute(renamed))
    built = assembler.finish(graph.name, graph.outputs)
    return replace(graph, nodes=built.nodes, constraints=built.constraints, plan=None)


def _add(assembler: Assembler, node: Node, renamed: Mapping[str, Dim]) -> None:
    op = node.op.substitute(renamed)
    if isinstance(op, Onnx) and is_if(op) and (branch := taken_branch(assembler.tensors[node.inputs[0]])):
        with within(str(node)):
            add_branch(assembler, op, node.inputs, branch, node.scope, [tensor.name for tensor in node.outputs])
        return
    stated = []
    for tensor in node.outputs:
        shape = tensor.type.shape and tuple(substitute(size, renamed) for size in tensor.type.shape)
        stated.append(Stated.of(tensor)._replace(shape=shape, binding=False))
    assembler.add(node.name, assembler.resolved(op, node.inputs), node.inputs, stated, scope=node.scope)


def fold_in_subgraphs(graph: Graph) -> Graph:
    """The graph with constants folded, and no-ops and dead nodes dropped, inside each If, Loop and Scan."""
    nodes = list(graph.nodes)
    for index, node in enumerate(nodes):
        if isinstance(op := node.op, Onnx) and op.runs_subgraphs:
            outer = dict(zip(reversed(op.captures), reversed(graph.operand_types(node)), strict=False))
            attributes = FrozenMap(_folded_attributes(thaw(op.attributes), outer))
            nodes[index] = replace(node, op=op.model_copy(update={"attributes": attributes}))
    return replace(graph, nodes=tuple(nodes))


def _folded_attributes(attributes: dict[str, Any], outer: Mapping[str, TensorType]) -> dict[str, Any]:
    for value in attributes.values():
        if isinstance(value, dict) and "graph" in value:
            _fold(value["graph"], outer)
    return attributes


def _fold(body: dict[str, Any], outer: Mapping[str, TensorType]) -> None:
    """Edit a subgraph in place. Nothing is taken to be known of its own inputs, which change from pass to pass."""
    from ffcli.ops.onnx.subgraphs import inner_operator

    types = {**outer, "": OMITTED} | dict.fromkeys(body["inputs"], UNKNOWN)
    sizes, same, nodes = Sizes().scratch(), dict[str, str](), []
    captured = {name for fields in body["nodes"] for name in fields.get("captures", ())}
    for fields in body["nodes"]:
        fields["inputs"] = [same.get(name, name) for name in fields["inputs"]]
        op, made = inner_operator(fields), list(filter(None, fields["outputs"]))
        operands = [types.get(name, UNKNOWN) for name in (*fields["inputs"], *op.captures)]
        try:
            results = op.infer(sizes, operands)
        except Error:  # in a branch that these shapes never take
            results = [UNKNOWN] * len(made)
        types.update(zip(made, results, strict=True))
        if op.kind != "Constant" and all(is_known(t) and not is_symbolic(t.value or ()) for t in results):
            nodes += [_constant(fields, name, types[name]) for name in made]
        elif _changes_nothing(op, operands, results) and made[0] not in (*body["outputs"], *captured):
            same[made[0]] = fields["inputs"][0]
        else:
            _folded_attributes(fields.get("attributes", {}), types)
            nodes.append(fields)
    needed, body["nodes"] = set(body["outputs"]), []
    for fields in reversed(nodes):
        if not needed.isdisjoint(fields["outputs"]):
            needed.update(filter(None, (*fields["inputs"], *fields.get("captures", ()))))
            body["nodes"].append(fields)
    body["nodes"].reverse()


def _changes_nothing(op: Onnx, operands: Sequence[TensorType], results: Sequence[TensorType]) -> bool:
    if op.kind == "Cast":
        return operands[0].dtype is not None and operands[0].dtype == results[0].dtype
    if op.kind in ("Reshape", "Expand"):
        return operands[0].shape is not None and operands[0].shape == results[0].shape
    return op.kind == "Identity"


def _constant(fields: Mapping[str, Any], name: str, tensor: TensorType) -> dict[str, Any]:
    value = {"tensor": {"shape": plain(tensor.shape), "dtype": tensor.dtype, "value": plain(tensor.value)}}
    opset = fields["opset"] if not fields.get("domain") else 13
    return {
        "name": name,
        "type": "Constant",
        "opset": opset,
        "inputs": [],
        "outputs": [name],
        "attributes": {"value": value},
    }
