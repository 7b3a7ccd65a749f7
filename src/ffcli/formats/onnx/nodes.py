"""A model's nodes as `onnx` operators: functions inlined, subgraphs nested, and stored tensors set apart."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from itertools import chain
from operator import attrgetter
from typing import Any, NamedTuple, TypeAlias

from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    OperatorSetIdProto,
    SparseTensorProto,
    TensorProto,
)

from ffcli.errors import Error
from ffcli.formats.onnx.attributes import attribute_value, constant_tensor, unread
from ffcli.formats.onnx.wire import texts
from ffcli.ir.dtype import is_float
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import MAX_NODES
from ffcli.ir.names import Names
from ffcli.ir.values import MAX_ELEMENTS
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.call import dtype_of
from ffcli.text import quote

MAX_SUBGRAPH_DEPTH = 12
MAX_FUNCTION_DEPTH = 64

_SCOPES_KEY = "pkg.torch.onnx.name_scopes"
_GRAPHS = (AttributeProto.GRAPH, AttributeProto.GRAPHS)

_Stored: TypeAlias = TensorProto | SparseTensorProto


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
        """What tensors of a subgraph or a function are called in the graph."""
        return tuple(self.renamed.get(name, name and self.prefix + name) for name in texts(names))


class Nodes:
    """The top-level nodes of a model, and the tensors that it stores, by the names that they have in the graph."""

    def __init__(self, model: ModelProto) -> None:
        #: The initializers. Those of subgraphs are here too, and so are their Constant nodes that may be weights.
        self.stored: dict[str, TensorProto] = {}
        #: The values of the stored tensors and constants that are sparse.
        self.sparse: dict[str, SparseTensorProto] = {}
        self._constants: dict[str, AttributeProto] = {}
        self._hoisted: set[str] = set()
        #: Every node, with those of a subgraph ahead of the node that has it.
        self.everything: list[FileNode] = []
        self._functions = {(f.domain, f.name, f.overload): f for f in model.functions}
        self._ops: dict[tuple[object, ...], Onnx] = {}
        self._graph = model.graph
        # Nodes have had metadata since IR version 10. Tools that lower the version leave it on the first nodes too.
        self._has_notes = model.ir_version >= 10 or any(node.metadata_props for node in model.graph.node[:20])
        _check_expansion(model.graph.node, self._functions)
        for name, tensor in _initializers(model.graph):
            self._store(name, tensor)
        self.top = self._read(model.graph.node, _Frame(_opsets(model.opset_import) or {"": 1}))
        texts(map(attrgetter("name"), self.everything))
        texts(chain.from_iterable(map(attrgetter("outputs"), self.everything)))  # each input must be one of these
        for name, attribute in self._constants.items():
            if attribute.type == AttributeProto.SPARSE_TENSOR:
                self.sparse[name] = attribute.sparse_tensor

    @property
    def constants(self) -> dict[str, TensorProto]:
        """The tensors of the top-level Constant nodes, but for the sparse ones."""
        tensors = {name: constant_tensor(attribute) for name, attribute in self._constants.items()}
        return {name: tensor for name, tensor in tensors.items() if isinstance(tensor, TensorProto)}

    @property
    def constant_names(self) -> Iterable[str]:
        """The names of the top-level Constant nodes' tensors."""
        return self._constants.keys()

    def tensor(self, name: str) -> TensorProto | None:
        """What an initializer or a top-level Constant node holds. Of a sparse one, only the shape and the type."""
        if name in self.stored:
            return self.stored[name]
        tensor = constant_tensor(self._constants[name]) if name in self._constants else None
        return unread(tensor) if isinstance(tensor, SparseTensorProto) else tensor

    def _store(self, name: str, tensor: TensorProto | SparseTensorProto) -> None:
        if isinstance(tensor, SparseTensorProto):
            self.sparse[name] = tensor
            tensor = unread(tensor)
        self.stored[name] = tensor

    def _read(self, protos: Iterable[NodeProto], frame: _Frame) -> list[FileNode]:
        """The nodes of a graph or of a function's body. This loop is a fifth of the time that an import takes."""
        found: list[FileNode] = []
        renames = frame.prefix or frame.renamed
        for proto in protos:
            name, kind, outputs = proto.name, proto.op_type, tuple(proto.output[:])
            inputs = () if kind == "Constant" and not self._functions else tuple(proto.input[:])
            if renames:
                texts([name])
                name, inputs, outputs = name and frame.prefix + name, frame.tensors(inputs), frame.tensors(outputs)
            if self._functions and (function := self._functions.get((proto.domain, kind, proto.overload))):
                found += self._inline(function, proto, frame, inputs, outputs)
                continue
            if not any(outputs) or (frame.depth and kind == "Constant" and outputs[0] in self._hoisted):
                continue
            try:
                op = self._operator(proto, kind, frame, outputs)
            except Error as error:
                raise error.within(f"node {quote(name or outputs[0])} ({kind})") from None
            while inputs and not inputs[-1]:
                inputs = inputs[:-1]
            if "" in outputs:
                outputs = tuple(filter(None, outputs))
            modules = ""
            for note in proto.metadata_props[:] if self._has_notes else ():
                if note.key == _SCOPES_KEY:
                    modules = str(note.value)
            node = FileNode(name, op, inputs + op.captures, outputs, modules)
            self.everything.append(node)
            found.append(node)
        return found

    def _operator(self, proto: NodeProto, kind: str, frame: _Frame, outputs: Sequence[str]) -> Onnx:
        """A node's operator. Nodes that differ only in their names and operands share one."""
        attributes = _attributes(proto, frame) if frame.calls else proto.attribute[:]
        if kind == "Constant" and attributes and not frame.depth:
            self._constants[outputs[0]] = attributes[0]
        places = (0,) if len(outputs) == 1 else tuple(place for place, name in enumerate(outputs) if name)
        domain = "" if (domain := proto.domain) == "ai.onnx" else domain
        opset = frame.opsets.get(domain, 1)
        key = (domain, kind, opset, places, *map(AttributeProto.SerializeToString, attributes))
        if (op := self._ops.get(key)) is not None:
            return op

        texts((kind, domain))
        captures: dict[str, None] = {}
        values = FrozenMap({attribute.name: self._value(attribute, frame, captures) for attribute in attributes})
        fields = {"domain": domain, "type": kind, "opset": opset, "outputs": places}
        op = Onnx.parse(fields | {"attributes": values, "captures": tuple(captures)}, "field")
        if all(map(_is_brief, attributes)):
            self._ops[key] = op
        return op

    def _value(self, attribute: AttributeProto, frame: _Frame, captures: dict[str, None]) -> Any:
        texts([attribute.name])
        if attribute.type == AttributeProto.GRAPHS:
            return [self._subgraph(graph, frame, captures) for graph in attribute.graphs]
        is_graph = attribute.type == AttributeProto.GRAPH
        return self._subgraph(attribute.g, frame, captures) if is_graph else attribute_value(attribute)

    def _subgraph(self, graph: GraphProto, frame: _Frame, captures: dict[str, None]) -> dict[str, Any]:
        if frame.depth == MAX_SUBGRAPH_DEPTH:
            raise Error(f"its subgraphs are nested past the limit of {MAX_SUBGRAPH_DEPTH} levels")
        frame = self._hoist(_initializers(graph), graph.node, frame)._replace(depth=frame.depth + 1)
        inputs = tuple(name for name in frame.tensors(value.name for value in graph.input) if name not in self.stored)
        nodes, outputs = self._read(graph.node, frame), frame.tensors(value.name for value in graph.output)
        local = {"", *inputs}
        for node in nodes:
            captures.update(dict.fromkeys(name for name in node.inputs if name not in local))
            local.update(node.outputs)
        captures.update(dict.fromkeys(name for name in outputs if name not in local))
        return {"graph": {"inputs": inputs, "nodes": list(map(_nested, nodes)), "outputs": outputs}}

    def _hoist(self, tensors: Iterable[tuple[str, _Stored]], nodes: Iterable[NodeProto], frame: _Frame) -> _Frame:
        """Move what a subgraph stores to the top level, where weights are counted and have values by name."""
        renamed = dict(frame.renamed)
        for name, tensor in [*tensors, *_constant_weights(nodes, frame)]:
            renamed[name] = self._names.claim(frame.prefix + name)
            self._store(renamed[name], tensor)
            self._hoisted.add(renamed[name])
        return frame._replace(renamed=renamed)

    def _inline(
        self, function: FunctionProto, call: NodeProto, frame: _Frame, inputs: Sequence[str], outputs: Sequence[str]
    ) -> list[FileNode]:
        renamed = dict.fromkeys(function.input, "") | dict(zip(function.input, inputs, strict=False))
        results = [(formal, actual) for formal, actual in zip(function.output, outputs, strict=False) if actual]
        copies = [(formal, actual) for formal, actual in results if renamed.setdefault(formal, actual) != actual]
        attributes = {given.name: given for given in (*function.attribute_proto, *_attributes(call, frame))}
        opsets = {**frame.opsets, **_opsets(function.opset_import)}
        prefix = self._names.claim(f"{frame.prefix}{call.name or call.op_type}") + "/"
        inside = _Frame(opsets, prefix, renamed, attributes, frame.calls + 1, frame.depth)
        if frame.depth:
            inside = self._hoist([], (node for node in function.node if renamed.keys().isdisjoint(node.output)), inside)
        nodes = self._read(function.node, inside)
        for formal, actual in copies:  # an output that is also an input, or another output
            nodes.append(FileNode("", Onnx(type="Identity", opset=opsets.get("", 1)), (renamed[formal],), (actual,)))
            self.everything.append(nodes[-1])
        return nodes

    @cached_property
    def _names(self) -> Names:
        """For the tensors of subgraphs and functions, which few models have."""
        return Names(self.stored, _computed(self._graph, nested=False))


def _computed(graph: GraphProto, *, nested: bool) -> set[str]:
    """The names of the tensors that stay where they are, in a graph and in all of its subgraphs."""
    names = {value.name for value in graph.input} - {tensor.name for tensor in graph.initializer}
    for node in graph.node:
        names.update(node.output)
        for attribute in node.attribute:
            if attribute.type == AttributeProto.GRAPH:
                names |= _computed(attribute.g, nested=True)
    if nested:
        names -= {name for name, _ in _constant_weights(graph.node, _Frame({}))}
    return names


def _constant_weights(nodes: Iterable[NodeProto], frame: _Frame) -> Iterator[tuple[str, _Stored]]:
    """The Constant nodes that may be weights, or are too large to keep their values. Indices and scalars are not."""
    for node in nodes:
        if node.op_type != "Constant" or node.domain not in ("", "ai.onnx") or len(node.output) != 1:
            continue
        for attribute in _attributes(node, frame)[:1]:
            tensor = constant_tensor(attribute)
            if isinstance(tensor, SparseTensorProto) or (tensor is not None and _may_be_weight(tensor)):
                yield texts(node.output)[0], tensor


def _may_be_weight(tensor: TensorProto) -> bool:
    if math.prod(tensor.dims) > MAX_ELEMENTS:
        return True
    dtype = dtype_of(tensor.data_type)
    return bool(tensor.dims) and (is_float(dtype) or dtype in ("int8", "uint8", "int4", "uint4"))


def _attributes(proto: NodeProto, frame: _Frame) -> list[AttributeProto]:
    """A node's attributes, with the call's value for each that refers to one. If the call has none, it is left out."""
    found = []
    for attribute in proto.attribute:
        if not frame.calls or not attribute.ref_attr_name:
            found.append(attribute)
        elif (given := frame.attributes.get(attribute.ref_attr_name)) is not None:
            found.append(AttributeProto())
            found[-1].CopyFrom(given)
            (found[-1].name,) = texts([attribute.name])
    return found


def _is_brief(attribute: AttributeProto) -> bool:
    """Whether an attribute's bytes are few, and say all that it means."""
    kind = attribute.type
    return math.prod(attribute.t.dims) <= MAX_ELEMENTS if kind == AttributeProto.TENSOR else kind not in _GRAPHS


def _opsets(imports: Iterable[OperatorSetIdProto]) -> dict[str, int]:
    return {"" if entry.domain == "ai.onnx" else entry.domain: entry.version for entry in imports}


def _initializers(graph: GraphProto) -> list[tuple[str, _Stored]]:
    found: list[tuple[str, _Stored]] = [(tensor.name, tensor) for tensor in graph.initializer]
    found += [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]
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
