"""A model's nodes as `onnx` operators: functions inlined, subgraphs nested, and stored tensors set apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, OperatorSetIdProto, TensorProto

from ffcli.errors import Error
from ffcli.formats.onnx.attributes import attribute_value
from ffcli.formats.onnx.wire import texts
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import MAX_NODES
from ffcli.ir.names import Names
from ffcli.ir.values import MAX_ELEMENTS
from ffcli.ops.foreign import Onnx
from ffcli.text import quote

MAX_SUBGRAPH_DEPTH = 12
MAX_FUNCTION_DEPTH = 64

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)


class FileNode(NamedTuple):
    """`inputs` end with the outer tensors that its subgraphs read. `outputs` has only those that are used."""

    name: str
    op: Onnx
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    #: What the exporter recorded of the modules that the node is in.
    modules: str = ""


class _Frame(NamedTuple):
    """What names and attribute references mean inside one call of a function, or outside all of them."""

    opsets: Mapping[str, int]
    prefix: str = ""
    renamed: Mapping[str, str] = {}
    attributes: Mapping[str, AttributeProto] = {}
    calls: int = 0
    depth: int = 0

    def tensors(self, names: Iterable[str]) -> tuple[str, ...]:
        given = texts(names)
        if not self.prefix and not self.renamed:
            return given
        return tuple(self.renamed.get(name, name and self.prefix + name) for name in given)


class Nodes:
    """The top-level nodes of a model, and its initializers: those of subgraphs too, since they are weights."""

    def __init__(self, model: ModelProto) -> None:
        self.stored: dict[str, TensorProto] = {}
        #: Every node, with those of a subgraph ahead of the node that has it.
        self.everything: list[FileNode] = []
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._ops: dict[tuple[object, ...], Onnx] = {}
        self._graph = model.graph
        _check_expansion(model.graph.node, self._functions)
        self.stored.update(_initializers(model.graph))
        self.top = list(self._read(model.graph.node, _Frame(_opsets(model.opset_import) or {"": 1})))

    def _read(self, protos: Iterable[NodeProto], frame: _Frame) -> Iterator[FileNode]:
        for proto in protos:
            inputs, outputs = frame.tensors(proto.input[:]), frame.tensors(proto.output[:])
            name, _, _ = texts((proto.name, proto.op_type, proto.domain))
            name = name and frame.prefix + name
            if self._functions and (function := self._functions.get((proto.domain, proto.op_type, proto.overload))):
                yield from self._inline(function, proto, frame, inputs, outputs)
            elif any(outputs):
                try:
                    op = self._operator(proto, frame, outputs)
                except Error as error:
                    raise error.within(f"node {quote(name or outputs[0])} ({proto.op_type})") from None
                while inputs and not inputs[-1]:
                    inputs = inputs[:-1]
                notes = proto.metadata_props
                modules = next((str(note.value) for note in notes if note.key == _SCOPES_KEY), "") if notes else ""
                yield self._noted(FileNode(name, op, inputs + op.captures, tuple(filter(None, outputs)), modules))

    def _noted(self, node: FileNode) -> FileNode:
        self.everything.append(node)
        return node

    def _operator(self, proto: NodeProto, frame: _Frame, outputs: Sequence[str]) -> Onnx:
        attributes = _attributes(proto, frame)
        places = (0,) if len(outputs) == 1 else tuple(place for place, name in enumerate(outputs) if name)
        domain = "" if proto.domain == "ai.onnx" else proto.domain
        opset = frame.opsets.get(domain, 1)
        key = None
        if not attributes or all(_is_brief(attribute) for _, attribute in attributes):
            key = (domain, proto.op_type, opset, places, *[(name, a.SerializeToString()) for name, a in attributes])
            if op := self._ops.get(key):
                return op
        captures: dict[str, None] = {}
        values = FrozenMap({name: self._value(attribute, frame, captures) for name, attribute in attributes})
        fields = {"domain": domain, "type": proto.op_type, "opset": opset, "outputs": places}
        op = Onnx.parse(fields | {"attributes": values, "captures": tuple(captures)}, "field")
        return op if key is None else self._ops.setdefault(key, op)

    def _value(self, attribute: AttributeProto, frame: _Frame, captures: dict[str, None]) -> Any:
        texts([attribute.name])
        if attribute.type == AttributeProto.GRAPHS:
            return [self._subgraph(graph, frame, captures) for graph in attribute.graphs]
        is_graph = attribute.type == AttributeProto.GRAPH
        return self._subgraph(attribute.g, frame, captures) if is_graph else attribute_value(attribute)

    def _subgraph(self, graph: GraphProto, frame: _Frame, captures: dict[str, None]) -> dict[str, Any]:
        if frame.depth == MAX_SUBGRAPH_DEPTH:
            raise Error(f"its subgraphs are nested past the limit of {MAX_SUBGRAPH_DEPTH} levels")
        renamed = dict(frame.renamed)
        for name, tensor in _initializers(graph):
            renamed[name] = self._names.claim(frame.prefix + name)
            self.stored[renamed[name]] = tensor
        frame = frame._replace(renamed=renamed, depth=frame.depth + 1)
        inputs = tuple(name for name in frame.tensors(value.name for value in graph.input) if name not in self.stored)
        nodes, outputs = list(self._read(graph.node, frame)), frame.tensors(value.name for value in graph.output)
        local = {"", *inputs}
        for node in nodes:
            captures.update(dict.fromkeys(name for name in node.inputs if name not in local))
            local.update(node.outputs)
        captures.update(dict.fromkeys(name for name in outputs if name not in local))
        return {"graph": {"inputs": inputs, "nodes": list(map(_nested, nodes)), "outputs": outputs}}

    def _inline(
        self, function: FunctionProto, call: NodeProto, frame: _Frame, inputs: Sequence[str], outputs: Sequence[str]
    ) -> Iterator[FileNode]:
        renamed = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        results = [(formal, actual) for formal, actual in zip(function.output, outputs, strict=False) if actual]
        copies = [(formal, actual) for formal, actual in results if renamed.setdefault(formal, actual) != actual]
        attributes = {default.name: default for default in function.attribute_proto} | dict(_attributes(call, frame))
        opsets = {**frame.opsets, **_opsets(function.opset_import)}
        prefix = self._names.claim(f"{frame.prefix}{call.name or call.op_type}") + "/"
        yield from self._read(function.node, _Frame(opsets, prefix, renamed, attributes, frame.calls + 1, frame.depth))
        for formal, actual in copies:  # an output that is also an input, or another output
            yield self._noted(
                FileNode("", Onnx(type="Identity", opset=opsets.get("", 1)), (renamed[formal],), (actual,))
            )

    @cached_property
    def _names(self) -> Names:
        """For the tensors of subgraphs and functions, which few models have."""
        made = {name for node in self._graph.node for name in node.output}
        return Names(self.stored, made, {value.name for value in self._graph.input})


def _attributes(proto: NodeProto, frame: _Frame) -> list[tuple[str, AttributeProto]]:
    """A node's attributes by name. One that refers to an attribute that the call left out is left out."""
    if not frame.calls:
        return [(attribute.name, attribute) for attribute in proto.attribute[:]]
    found = ((a.name, frame.attributes.get(a.ref_attr_name) if a.ref_attr_name else a) for a in proto.attribute)
    return [(name, attribute) for name, attribute in found if attribute is not None]


def _is_brief(attribute: AttributeProto) -> bool:
    """Whether an attribute's bytes are few, and say all that it means."""
    kind = attribute.type
    return math.prod(attribute.t.dims) <= MAX_ELEMENTS if kind == AttributeProto.TENSOR else kind not in _GRAPHS


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _initializers(graph: GraphProto) -> list[tuple[str, TensorProto]]:
    found = [(tensor.name, tensor) for tensor in graph.initializer]
    for sparse in graph.sparse_initializer:
        unread = TensorProto(dims=sparse.dims, data_type=sparse.values.data_type, data_location=TensorProto.EXTERNAL)
        found.append((sparse.values.name, unread))
    texts(name for name, _ in found)
    return found


def _nested(node: FileNode) -> dict[str, Any]:
    op, used = node.op, dict(zip(node.op.outputs, node.outputs, strict=True))
    fields = {
        "name": node.name,
        "domain": op.domain,
        "type": op.type,
        "opset": op.opset,
        "inputs": node.inputs[: len(node.inputs) - len(op.captures)],
        "outputs": [used.get(place, "") for place in range(op.outputs[-1] + 1)],
        "attributes": op.attributes,
        "captures": op.captures,
    }
    return {key: value for key, value in fields.items() if value or key in ("name", "inputs")}


def _check_expansion(nodes: Sequence[NodeProto], functions: Mapping[tuple[str, str, str], FunctionProto]) -> None:
    """Refuse too many nodes, and functions that call themselves, before any is read."""
    sizes: dict[tuple[str, str, str], int] = {}

    def size(protos: Iterable[NodeProto], depth: int) -> int:
        if depth > MAX_FUNCTION_DEPTH:
            raise Error(f"a local function calls itself, or calls nest past the limit of {MAX_FUNCTION_DEPTH} levels")
        total = 0
        for proto in protos:
            key = (proto.domain, proto.op_type, proto.overload)
            if key in functions and key not in sizes:
                sizes[key] = size(functions[key].node, depth + 1)
            total += sizes.get(key, 1) + sum(size(a.g.node, depth + 1) for a in proto.attribute if a.HasField("g"))
        return total

    if len(nodes) > MAX_NODES:
        raise Error(f"{len(nodes):,} nodes are past the limit of {MAX_NODES:,}")
    if functions and size(nodes, 0) > MAX_NODES:
        raise Error(f"with its functions inlined, the graph is past the limit of {MAX_NODES:,} nodes")
