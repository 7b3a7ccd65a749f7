"""From an ONNX file to a graph with the same nodes and edges, and our operators wherever they mean the same."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from google.protobuf.json_format import MessageToDict  # type: ignore[import-untyped]
from onnx import ModelProto

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, Notice, within
from ffcli.formats.onnx.declared import Declared
from ffcli.formats.onnx.nodes import FileNode, Nodes
from ffcli.formats.onnx.roles import Roles
from ffcli.formats.onnx.scopes import Scope, node_scopes, weight_scope
from ffcli.formats.onnx.wire import Bytes, corrupt, parse_outline
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.order import topological_order
from ffcli.ir.tensor import Shape
from ffcli.ops.onnx import rules
from ffcli.text import listing, quote


def read_onnx(data: Bytes, *, input_shapes: Mapping[str, Shape] | None = None, strict: bool = False) -> Graph:
    """The graph of an ONNX file. The bytes of its weights are skipped."""
    return _import(parse_outline(data), data, input_shapes or {}, strict)


def import_model(model: ModelProto, *, input_shapes: Mapping[str, Shape] | None = None, strict: bool = False) -> Graph:
    """The graph of a model that is already parsed."""
    return _import(model, b"", input_shapes or {}, strict)


def _import(model: ModelProto, data: Bytes, input_shapes: Mapping[str, Shape], strict: bool) -> Graph:
    nodes = Nodes(model)
    ordered = _sorted(nodes.top, [*(value.name for value in model.graph.input), *nodes.stored])
    roles = Roles(model, data, nodes, nodes.everything if ordered is nodes.top else ordered)
    declared = Declared(model.graph, nodes.stored, roles.defaults(), input_shapes)
    ruleless = dict.fromkeys(_without_rules(nodes.everything, strict))

    stored = {name: roles.source(name) for name in nodes.stored if name not in declared.inputs}
    graph = _Import(model, roles, declared, stored, ruleless).graph(ordered)
    if declared.adopt_formulas(graph):
        graph = _Import(model, roles, declared, stored, ruleless).graph(ordered)

    if ruleless:
        effect = "outputs have the shapes that the file declares, or else none"
        warnings.warn(f"no shape rule for {listing(ruleless)}: {effect}", Notice, 3)
    else:
        _warn_of_lost_rank(graph)
    declared.warn_of_contradictions(graph)
    return replace(graph, metadata=_metadata(model, graph))


class _Import:
    """One pass over a model's nodes, which adds each to a graph, with the stored tensors that it reads."""

    def __init__(
        self, model: ModelProto, roles: Roles, declared: Declared, stored: Mapping[str, Op], ruleless: Collection[str]
    ) -> None:
        self.model, self.roles, self.declared, self.ruleless = model, roles, declared, ruleless
        #: The initializers that are not in the graph yet. Each goes just ahead of the first node that reads it.
        self.waiting = dict(stored)
        weights = [name for name, op in stored.items() if op.name == "weight"] + roles.weights_in_nodes
        #: For each weight, the name that tells most of its module.
        self.weights = {name: roles.exporter.telling_name(name) for name in weights}
        self.node_names: set[str] = set()
        # Models repeat their layers, so most nodes are like an earlier one. These are by the identities of the
        # file's operator and of the operands' types, which all outlive the import.
        self.resolved: dict[tuple[int, ...], Op] = {}
        self.earlier: dict[tuple[int, ...], Node] = {}
        self.assembler = Assembler(checks_lookups=True)
        self.assembler.sizes.reserve(declared.names)
        self.assembler.sizes.divisions_floor = model.producer_name == "pytorch"

    def graph(self, nodes: Sequence[FileNode]) -> Graph:
        self.node_names = {node.name for node in nodes}
        self.assembler.names.reserve(self.node_names)
        for tensor, source in self.declared.inputs.items():
            self._add_source(tensor, source, ())
        for node, scope in zip(nodes, node_scopes(nodes, self.weights), strict=True):
            if not scope and node.outputs[0] in self.weights:
                scope = weight_scope(self.weights[node.outputs[0]])
            self._add(node, scope)
        for tensor, op in self.waiting.items():
            self._add_source(tensor, op, weight_scope(self.weights.get(tensor, "")))
        outputs = [value.name for value in self.model.graph.output]
        return self.assembler.finish(str(self.model.graph.name) or "model", outputs)

    def _add_source(self, tensor: str, op: Op, scope: Scope) -> None:
        taken = tensor in self.node_names or tensor in self.assembler.nodes
        name = self.assembler.names.unused(tensor) if taken else tensor
        self._add_stored(name, op, (), tensor, scope)

    def _add_stored(self, name: str, op: Op, inputs: tuple[str, ...], tensor: str, scope: Scope) -> None:
        """Add a node whose type follows from its operator alone."""
        if tensor and (earlier := self.earlier.get((id(op),))):
            self.assembler.add_like(earlier, name, inputs, tensor, scope)
        else:
            self.earlier[id(op),] = self.assembler.add(name, op, inputs, [Stated(tensor)], scope=scope)

    def _add(self, node: FileNode, scope: Scope) -> None:
        assembler, (name, written, inputs, outputs, _) = self.assembler, node
        signature = [id(written)]
        for tensor in inputs:
            if tensor in self.waiting:
                self._add_source(tensor, self.waiting.pop(tensor), scope or weight_scope(self.weights.get(tensor, "")))
            signature.append(id(assembler.tensors[tensor].type) if tensor else 0)
        if not name or name in assembler.nodes:
            name = assembler.names.unused(name or written.type)
        earlier = self.earlier.get(key := tuple(signature))
        if earlier and outputs[0] not in self.roles.may_be_weights:
            assembler.add_like(earlier, name, inputs, outputs[0], scope)
        else:
            self._infer(node, name, key, scope)

    def _infer(self, node: FileNode, name: str, key: tuple[int, ...], scope: Scope) -> None:
        """Add a node that is like no earlier one."""
        assembler, (_, written, inputs, outputs, _) = self.assembler, node
        if (op := self.resolved.get(key)) is None:
            op = self.resolved[key] = assembler.resolved(written, inputs)
        if outputs[0] in self.roles.may_be_weights and (weight := self.roles.weight_made_by(node, op)):
            self._add_stored(name, weight, inputs, outputs[0], scope)
            return
        if self.ruleless and written.kind in self.ruleless:
            stated = [self.declared.stated(tensor, assembler.sizes) for tensor in outputs]
            assembler.add(name, op, inputs, stated, scope=scope, imported_as=written.type)
            return
        fresh = len(assembler.sizes.fresh_symbols)
        added = assembler.add(name, op, inputs, list(map(Stated, outputs)), scope=scope, imported_as=written.type)
        # More than the operands' types goes into a fresh symbol, and into what a lookup demands of its table.
        looks_up = op.name == "take" and assembler.tensors[inputs[1]].type.value is None
        special = looks_up or len(assembler.sizes.fresh_symbols) > fresh
        if len(outputs) == 1 and not special and not assembler.has_faults:
            self.earlier[key] = added


def _metadata(model: ModelProto, graph: Graph) -> FrozenMap:
    """What the file says of itself, which `export-onnx` writes again."""
    opsets = {entry.domain: entry.version for entry in model.opset_import}
    fields: dict[str, Any] = {
        "opset": opsets.get("") or opsets.get("ai.onnx"),
        "doc_string": _text(model.doc_string),
        "domain": _text(model.domain),
        "model_version": model.model_version,
        "properties": {_text(entry.key): _text(entry.value) for entry in model.metadata_props},
        "types": _types_beyond_ours(model, graph),
    }
    return FrozenMap({key: value for key, value in fields.items() if value})


def _types_beyond_ours(model: ModelProto, graph: Graph) -> dict[str, Any]:
    """The declared types of the inputs and outputs that the graph has no whole type for, such as a map or a tensor
    whose rank depends on data. A valid file must state them."""
    types = {}
    for value in (*model.graph.input, *model.graph.output):
        if value.name in graph.tensors and graph.tensors[value.name].type.shape is None and value.HasField("type"):
            types[value.name] = MessageToDict(value.type)
    return types


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field.decode(errors="replace") if isinstance(field, bytes) else field


def _warn_of_lost_rank(graph: Graph) -> None:
    """Name the first tensor with no shape, unless a fault accounts for it."""
    for node in graph.nodes:
        for tensor in node.outputs:
            if tensor.type.shape is not None or not tensor.type.lacks_shape:
                continue
            if node.op.name == "input":
                cause = f"input {quote(tensor.name)} has no declared shape; give it one with --input-shape"
            else:
                cause = (
                    f"the rank of {quote(tensor.name)}, from node {quote(node.name)}, depends on data or on a symbol"
                )
            if node.error is None:
                warnings.warn(f"some shapes are unknown: {cause}", Notice, 4)
            return


def _without_rules(nodes: Sequence[FileNode], strict: bool) -> Iterator[str]:
    first_of_op = {id(node.op): node for node in reversed(nodes)}
    first_of_kind = {node.op.kind: node for node in first_of_op.values()}
    for node in first_of_kind.values():
        if not rules.has_rule(node.op.domain, node.op.type, node.op.opset):
            if strict:
                with within(f"node {quote(node.name or node.outputs[0])}"):
                    hint = "without --strict, its outputs take the shapes that the file declares"
                    raise Error(f"there is no shape rule for {node.op.kind}", hint=hint)
            yield node.op.kind


def _sorted(nodes: list[FileNode], sources: Iterable[str]) -> list[FileNode]:
    """The nodes in topological order, which ONNX asks for but some tools do not keep."""
    given = {"", *sources}
    ready = set(given)
    for node in nodes:
        if not ready.issuperset(node.inputs):
            break
        ready.update(node.outputs)
    else:
        return nodes
    producers = {name: index for index, node in enumerate(nodes) for name in node.outputs}
    for node in nodes:
        for name in node.inputs:
            if name not in given and name not in producers:
                raise corrupt(f"node {quote(node.name or node.outputs[0])} reads {quote(name)}, which nothing makes")
    needs = [[producers[name] for name in node.inputs if name not in given] for node in nodes]
    return [nodes[index] for index in topological_order(needs, lambda i: nodes[i].name or nodes[i].outputs[0])]
