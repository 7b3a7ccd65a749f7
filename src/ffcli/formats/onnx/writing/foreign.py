"""Writing the `onnx` nodes back: with their subgraphs, and converted where the opset has changed what they mean."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import GraphProto, NodeProto, ValueInfoProto, helper, numpy_helper, version_converter

from ffcli.errors import Error
from ffcli.formats.onnx.writing.emitter import Emitter, NeedsOpset
from ffcli.formats.onnx.writing.nodes import NodeWriter
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Node
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import TensorType
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.call import Call
from ffcli.ops.onnx.standard import is_graph, node_of, schema_of, type_proto


def write_foreign(w: NodeWriter, node: Node, op: Onnx) -> None:
    """Write an `onnx` node."""
    inputs = w.operands(node)
    own = len(inputs) - len(op.captures)
    outputs = [""] * (max(op.outputs) + 1)
    for place, tensor in zip(op.outputs, node.outputs, strict=True):
        outputs[place] = tensor.name
    fields = {"name": node.name, "domain": op.domain, "type": op.type, "opset": op.opset, "attributes": op.attributes}
    stale = any(_has_changed(each, w.emitter.opset) for each in _with_nested(fields))
    proto = _proto(w.emitter, fields, inputs[:own], outputs, dict(zip(op.captures, inputs[own:], strict=True)), stale)
    if op.kind == "SequenceMap":
        _declare_items(proto.attribute[0].g, w.graph.operand_types(node), [tensor.type for tensor in node.outputs])
    w.emitter.nodes += _converted(w, node, op, proto) if stale else [proto]


def _declare_items(body: GraphProto, operands: Sequence[TensorType], results: Sequence[TensorType]) -> None:
    """Runtimes expand a SequenceMap into a Loop before any inference, and so need the types of its body's ends."""
    for info, tensor in (*zip(body.input, operands, strict=False), *zip(body.output, results, strict=False)):
        info.type.CopyFrom(type_proto(TensorType(None, (tensor.contents or tensor).dtype)))


def _with_nested(fields: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield fields
    for value in fields.get("attributes", {}).values():
        if is_graph(value):
            for inner in value["graph"]["nodes"]:
                yield from _with_nested(inner)


def _has_changed(fields: Mapping[str, Any], opset: int) -> bool:
    """Whether an operator of ONNX's own has another definition at `opset` than where the node came from."""
    if fields.get("domain") or fields["opset"] == opset:
        return False
    old, new = (schema_of("", fields["type"], version) for version in (fields["opset"], opset))
    return old is not None and (new is None or new.since_version != old.since_version)


def _proto(
    emitter: Emitter,
    fields: Mapping[str, Any],
    inputs: Sequence[str],
    outputs: Sequence[str],
    visible: Mapping[str, str],
    stale: bool,
) -> NodeProto:
    """A node, from its fields as a subgraph holds them. `visible` has the file's name for each outer tensor."""
    domain, attributes = fields.get("domain", ""), fields.get("attributes", {})
    if domain:
        emitter.opsets[domain] = max(emitter.opsets.get(domain, 1), fields["opset"])
    plain = FrozenMap({name: value for name, value in attributes.items() if not is_graph(value)})
    try:
        proto: NodeProto = node_of(Call(domain, fields["type"], fields["opset"], plain, (0,), (), (), Sizes()))
    except (TypeError, ValueError, LookupError, AttributeError, OverflowError, AssertionError) as error:
        raise Error(f"the attributes of {fields['type']} cannot be written: {error}") from None
    proto.name = fields["name"]
    proto.input[:], proto.output[:] = inputs, outputs
    for name, value in attributes.items():
        if is_graph(value):
            proto.attribute.append(
                helper.make_attribute(name, _subgraph(emitter, name, value["graph"], visible, stale))
            )
    if proto.op_type == "Loop":  # inference has no operand to take these types from
        declared = ("int64",) if any(inputs[1:2]) else ("int64", "bool")
        for info, dtype in zip(proto.attribute[-1].g.input, declared, strict=False):
            info.type.CopyFrom(type_proto(TensorType((), dtype)))
    return proto


def _subgraph(
    emitter: Emitter, name: str, body: Mapping[str, Any], outer: Mapping[str, str], stale: bool
) -> GraphProto:
    """Names are unique across a whole file, so a subgraph's give way to any that a rewrite has taken."""
    graph, visible = GraphProto(name=name), {"": "", **outer}
    for tensor in body["inputs"]:
        visible[tensor] = emitter.names.claim(tensor)
        graph.input.add(name=visible[tensor])
    for fields in body["nodes"]:
        inputs = [visible[tensor] for tensor in fields["inputs"]]
        outputs = [tensor and emitter.names.claim(tensor) for tensor in fields["outputs"]]
        proto = _proto(emitter, fields, inputs, outputs, visible, stale)
        if proto.op_type == "Constant" and proto.attribute[0].name == "value" and not stale:
            graph.initializer.append(proto.attribute[0].t)
            graph.initializer[-1].name = outputs[0]
        else:
            graph.node.append(proto)
        visible.update(zip(fields["outputs"], outputs, strict=True))
    made = {tensor for node in graph.node for tensor in node.output}
    for tensor in body["outputs"]:
        result = visible[tensor]
        if result not in made:  # each result must come from a node of its own
            result = emitter.names.claim(f"{result}.identity")
            graph.node.append(helper.make_node("Identity", [visible[tensor]], [result], result))
        made.discard(result)
        graph.output.add(name=result)
    return graph


def _converted(w: NodeWriter, node: Node, op: Onnx, proto: NodeProto) -> list[NodeProto]:
    """The nodes that mean at the file's opset what this one did at its own, by ONNX's converter."""
    emitter, graph = w.emitter, GraphProto(name="node", node=[proto])
    for name, spelt in dict(zip(node.operands, w.operands(node), strict=True)).items():
        if spelt in emitter.constants:
            graph.initializer.append(numpy_helper.from_array(emitter.constants[spelt], spelt))
        elif spelt:
            graph.input.append(ValueInfoProto(name=spelt, type=type_proto(w.graph.tensors[name].type)))
    graph.output.extend(ValueInfoProto(name=tensor.name, type=type_proto(tensor.type)) for tensor in node.outputs)
    before = max(fields["opset"] for fields in _with_nested(vars(op)) if not fields.get("domain"))
    opsets = [helper.make_opsetid(domain, version) for domain, version in (emitter.opsets | {"": before}).items()]
    try:
        result = version_converter.convert_version(helper.make_model(graph, opset_imports=opsets), emitter.opset).graph
    except (RuntimeError, ValueError, IndexError, version_converter.ConvertError):
        if before > emitter.opset:
            raise NeedsOpset(f"this {op.type}", before) from None
        cause = f"{op.type} is of opset {before}, and ONNX's converter cannot bring it to {emitter.opset}"
        raise Error(cause, hint="leave --opset out") from None
    kept = {"", *w.operands(node), *proto.output}
    renamed = {
        tensor.name: emitter.constant(numpy_helper.to_array(tensor))
        for tensor in result.initializer
        if tensor.name not in kept
    }
    nodes = []
    for made in result.node:
        if made.op_type == "Constant" and made.attribute[0].name == "value":
            renamed[made.output[0]] = emitter.constant(numpy_helper.to_array(made.attribute[0].t))
            continue
        renamed.update(
            (name, emitter.names.claim(f"{node.name}.converted")) for name in made.output if name not in kept
        )
        made.input[:], made.output[:] = (
            [renamed.get(name, name) for name in side] for side in (made.input, made.output)
        )
        made.name = made.name or emitter.names.claim(f"{node.name}.{made.op_type.lower()}")
        nodes.append(made)
    return nodes
