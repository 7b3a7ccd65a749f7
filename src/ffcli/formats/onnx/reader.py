"""From an ONNX file to a graph with the same nodes and edges, and our operators wherever they mean the same."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Iterable, Mapping, Sequence

from onnx import ModelProto

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, LeaveOut, Notice, within
from ffcli.formats.onnx.declared import Declared
from ffcli.formats.onnx.nodes import FileNode, Nodes
from ffcli.formats.onnx.roles import Roles
from ffcli.formats.onnx.scopes import Scope, node_scopes, weight_scope
from ffcli.formats.onnx.wire import corrupt, parse_model
from ffcli.ir.graph import Graph
from ffcli.ir.op import Op
from ffcli.ir.order import topological_order
from ffcli.ir.tensor import OMITTED, Shape
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx import rules
from ffcli.ops.onnx.call import Call
from ffcli.ops.source import Weight
from ffcli.text import listing, quote


def read_onnx(data: bytes, *, input_shapes: Mapping[str, Shape] | None = None, strict: bool = False) -> Graph:
    return import_model(parse_model(data), input_shapes=input_shapes, strict=strict)


def import_model(model: ModelProto, *, input_shapes: Mapping[str, Shape] | None = None, strict: bool = False) -> Graph:
    nodes = Nodes(model)
    declared = Declared(model.graph, nodes.stored, input_shapes or {})
    importer = _Import(nodes, declared, strict)
    importer.assembler.sizes.divisions_floor = model.producer_name == "pytorch"
    graph = importer.graph(str(model.graph.name), [value.name for value in model.graph.output])
    declared.warn_of_contradictions(graph)
    _warn_of_lost_rank(graph, importer.ruleless)
    return graph


def _warn_of_lost_rank(graph: Graph, ruleless: Collection[str]) -> None:
    """Name the first tensor with no shape, unless an operator with no rule accounts for it."""
    lost = (t for t in graph.tensors.values() if t.type.lacks_shape)
    if (tensor := next(lost, None)) is None or ruleless:
        return
    node = graph.producers[tensor.name]
    if node.op.name == "input":
        cause = f"input {quote(tensor.name)} has no declared shape; give it one with --input-shape"
    else:
        cause = f"the rank of {quote(tensor.name)}, from node {quote(node.name)}, depends on data or on a symbol"
    warnings.warn(f"some shapes are unknown: {cause}", Notice, 3)


class _Import:
    def __init__(self, nodes: Nodes, declared: Declared, strict: bool) -> None:
        self.declared, self.strict = declared, strict
        self.nodes = _sorted(nodes.top, [*declared.inputs, *nodes.stored])
        self.roles = Roles(nodes.everything if self.nodes is nodes.top else self.nodes, nodes.stored)
        #: The initializers that are not in the graph yet. Each goes just ahead of the first node that reads it.
        self.waiting = {name: self.roles.source(name) for name in nodes.stored}
        self.ruleless = dict.fromkeys(_without_rules(nodes.everything, strict))
        self.assembler = Assembler()
        self.assembler.sizes.reserve(declared.names)
        self.named = {node.name for node in self.nodes}
        self.assembler.names.reserve(self.named)
        # Models repeat their layers, so most nodes have been translated before.
        self.translated: dict[tuple[object, ...], Op] = {}

    def graph(self, name: str, outputs: Sequence[str]) -> Graph:
        weights = {name for name, op in self.waiting.items() if isinstance(op, Weight) and weight_scope(name)}
        for tensor, source in self.declared.inputs.items():
            self._add_source(tensor, source, ())
        for node, scope in zip(self.nodes, node_scopes(self.nodes, weights), strict=True):
            for tensor in node.inputs:
                if tensor in self.waiting:
                    own = weight_scope(tensor) if tensor in weights and not scope else scope
                    self._add_source(tensor, self.waiting.pop(tensor), own)
            self._add(node, scope)
        for tensor, op in self.waiting.items():
            self._add_source(tensor, op, weight_scope(tensor) if tensor in weights else ())
        if self.ruleless:
            effect = "outputs have the shapes that the file declares, or else none"
            warnings.warn(f"no shape rule for {listing(self.ruleless)}: {effect}", Notice, 3)
        return self.assembler.finish(name or "model", outputs)

    def _add_source(self, tensor: str, op: Op, scope: Scope) -> None:
        taken = tensor in self.named or tensor in self.assembler.nodes
        self.assembler.add(
            self.assembler.names.unused(tensor) if taken else tensor, op, (), [Stated(tensor)], scope=scope
        )

    def _add(self, node: FileNode, scope: Scope) -> None:
        assembler, name = self.assembler, node.name
        if not name or name in assembler.nodes:
            name = assembler.names.unused(name or node.op.type)
        try:
            op = self._translated(node)
        except Error as error:
            error.details = error.details or assembler.describe(node.op, node.inputs)
            raise error.within(f"node {quote(name)} ({node.op.type})") from None
        if node.op.type in ("Constant", "ConstantOfShape"):
            op = self.roles.as_weight(op, node)
        if self.ruleless and node.op.kind in self.ruleless:
            outputs = [self.declared.stated(tensor, assembler.sizes) for tensor in node.outputs]
        else:
            outputs = list(map(Stated, node.outputs))
        try:
            assembler.add(name, op, node.inputs, outputs, scope=scope)
        except Error as error:
            error.places[0] = f"node {quote(name)} ({node.op.type})"
            error.hint = None if isinstance(error.hint, LeaveOut) else error.hint
            raise

    def _translated(self, node: FileNode) -> Op:
        tensors = self.assembler.tensors
        operands = [tensors[name].type if name else OMITTED for name in node.inputs]
        key = (id(node.op), "" in node.inputs, *operands)
        if (op := self.translated.get(key)) is None:
            call = node.op.call(operands, self.assembler.sizes)
            op = self.translated[key] = rules.equivalent_of(call) or _with_inner_macs(node.op, call)
        return op


def _with_inner_macs(op: Onnx, call: Call) -> Onnx:
    if not op.runs_subgraphs:
        return op
    call.sizes = call.sizes.scratch()
    rules.infer(call)
    return op.model_copy(update={"inner_macs": call.inner_macs})


def _without_rules(nodes: Iterable[FileNode], strict: bool) -> Iterable[str]:
    for node in {(node.op.domain, node.op.type): node for node in reversed(list(nodes))}.values():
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
