"""Folding constants inside the subgraphs of an If, a Loop or a Scan, which are kept in ONNX's own form."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.errors import Error
from ffcli.ir.fields import plain
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import Graph
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, UNKNOWN, TensorType
from ffcli.ir.values import is_known, is_symbolic
from ffcli.ops.foreign import Onnx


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
