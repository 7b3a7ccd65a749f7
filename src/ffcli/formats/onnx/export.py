"""Any graph as an ONNX model, with real weights.

1. `lowering` rewrites the nodes that no single ONNX node stands for, at the opset being written.
2. `stored` finds the tensors that follow from weights and constants alone. They become initializers.
3. Every other node is written by `operators`, or by `foreign` if it is ONNX's own. The formulas in its attributes
   become numbers where ONNX has a placeholder for them, and otherwise the nodes that `sizes` makes.
4. What no output needs is dropped, and the initializers that are left are computed one at a time as they are written.
"""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from importlib.metadata import version
from typing import BinaryIO

from google.protobuf.json_format import ParseDict, ParseError  # type: ignore[import-untyped]
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper, numpy_helper

from ffcli.errors import Error, within
from ffcli.formats.files import Name
from ffcli.formats.onnx.wire import header
from ffcli.formats.onnx.writing.emitter import NEWEST_OPSET, OLDEST_OPSET, NeedsOpset
from ffcli.formats.onnx.writing.foreign import write_foreign
from ffcli.formats.onnx.writing.lowering import lower
from ffcli.formats.onnx.writing.nodes import NodeWriter
from ffcli.formats.onnx.writing.operators import write_operator
from ffcli.formats.weights import with_weights
from ffcli.ir.dtype import BITS
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import integer_shape
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.standard import type_proto
from ffcli.ops.source import Input
from ffcli.run.inputs.drawing import drawn_values

#: For a model that does not come from ONNX. It has Gelu and LayerNormalization, and runtimes have long had it.
DEFAULT_OPSET = 20
#: A protocol buffer cannot be longer.
MAX_FILE_BYTES = 2**31 - 1
#: Shorter tensors stay in the model, where shape inference can read them.
_LEAST_EXTERNAL_BYTES = 1024
#: A runtime can map a tensor into memory only if it starts on a page.
_PAGE_BYTES = 4096
_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def to_onnx(
    graph: Graph, *, weights: Name | None = None, opset: int | None = None, random_weights: bool = False
) -> ModelProto:
    """The graph as an ONNX model, with its weights inside. The options are those of `export-onnx`.

    Save it with `onnx.save`, and past 2 GB with `save_as_external_data=True`.
    """
    if not isinstance(graph, Graph):
        raise Error(f"expected a graph, found {type(graph).__name__}", hint="read a model with ffcli.load")
    exported = export(graph, weights=weights, opset=opset, random_weights=random_weights)
    for tensor in exported.initializers():
        exported.model.graph.initializer.add().CopyFrom(tensor)
    return exported.model


def export(
    graph: Graph, *, weights: Name | None = None, opset: int | None = None, random_weights: bool = False
) -> Exported:
    """Write a graph's nodes. By default the opset is the model's own, or the first after it that will do."""
    if graph.mesh or any(node.op.family == "parallel" for node in graph.nodes):
        raise Error(
            "this is a parallel graph, and ONNX has no operators that move pieces between devices",
            hint="export the model that it was made from; `ffcli export-placements` gives a plan's sharding",
        )
    if opset is not None and not OLDEST_OPSET <= opset <= NEWEST_OPSET:
        raise Error(f"expected an opset from {OLDEST_OPSET} to {NEWEST_OPSET}, found {opset}")
    if weights is not None:
        graph = with_weights(graph, weights)
    if random_weights:
        graph = replace(graph, values=drawn_values(graph) | graph.values)
    tried = opset or _own_opset(graph)
    while True:
        try:
            return Exported(lower(graph, tried), tried)
        except NeedsOpset as needed:
            if opset is not None:
                raise
            tried = needed.opset


def _own_opset(graph: Graph) -> int:
    own = [node.op.opset for node in graph.nodes if isinstance(node.op, Onnx) and not node.op.domain]
    if isinstance(recorded := graph.metadata.get("opset"), int):
        own.append(recorded)
    return max(OLDEST_OPSET, *own) if own else DEFAULT_OPSET


class Exported:
    """An ONNX model whose large initializers are still to be computed, so that only one need be in memory at a time."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self._writer = writer = NodeWriter(graph, opset)
        emitter = writer.emitter
        for node in graph.nodes:
            if not writer.is_implied(node):
                _write(writer, node)
        for name in dict.fromkeys(graph.outputs):
            emitter.stem = name
            if (spelt := writer.tensor(name)) != name:
                emitter.nodes.append(helper.make_node("Identity", [spelt], [name], emitter.names.claim(f"{name}.copy")))
        nodes, read = _needed(emitter.nodes, graph.outputs)
        inputs = [node for node in graph.nodes if isinstance(node.op, Input)]
        self._stored = [name for name in read if writer.is_stored(name)]
        self._stored += [node.outputs[0].name for node in inputs if vars(node.op)["default"]]
        writer.stored.check(self._stored)

        self.model = _described(graph, emitter.opsets)
        proto = self.model.graph
        proto.node.extend(nodes)
        proto.input.extend(_input_info(graph, node) for node in inputs)
        spellings = _spellings(inputs)
        proto.output.extend(_info(graph, name, spellings) for name in graph.outputs)
        inner = (name for node in nodes for name in node.output if name in graph.tensors and name not in graph.outputs)
        proto.value_info.extend(
            info for name in inner if (info := _info(graph, name, spellings)).type.WhichOneof("value")
        )
        proto.initializer.extend(
            numpy_helper.from_array(x, name) for name, x in emitter.constants.items() if name in read
        )

    def initializers(self) -> Iterator[TensorProto]:
        """The initializers that `model` lacks."""
        for name, array in self._writer.stored.arrays(self._stored):
            yield numpy_helper.from_array(array, name)

    @property
    def fits_one_file(self) -> bool:
        """Whether the model is short enough for a protocol buffer with its weights inside."""
        total: int = self.model.ByteSize()
        for name in self._stored:
            tensor = self._writer.graph.tensors[name]
            elements = math.prod(integer_shape(tensor.type.shape) or ())
            total += elements * (BITS[tensor.dtype] or 0) // 8 + len(name) + _LEAST_EXTERNAL_BYTES
        return total < MAX_FILE_BYTES

    def to_bytes(self) -> bytes:
        """The file, with the weights inside."""
        return self._joined(tensor.SerializeToString() for tensor in self.initializers())

    def with_external_data(self, data: BinaryIO, location: str) -> bytes:
        """The file, with the weights written to `data`, which it knows as `location` in its own folder."""
        return self._joined(_moved(tensor, data, location).SerializeToString() for tensor in self.initializers())

    def _joined(self, initializers: Iterable[bytes]) -> bytes:
        """Putting the bytes together here spares two copies of every weight."""
        inside = [self.model.graph.SerializeToString()]
        for tensor in initializers:
            inside += [header(GraphProto.INITIALIZER_FIELD_NUMBER, len(tensor)), tensor]
        rest = ModelProto()
        rest.CopyFrom(self.model)
        rest.ClearField("graph")
        return b"".join(
            [rest.SerializeToString(), header(ModelProto.GRAPH_FIELD_NUMBER, sum(map(len, inside))), *inside]
        )


def _write(writer: NodeWriter, node: Node) -> None:
    emitter = writer.emitter
    emitter.stem, first = node.name, len(emitter.nodes)
    with within(str(node)):
        if isinstance(node.op, Onnx):
            write_foreign(writer, node, node.op)
        else:
            write_operator(writer, node)
    writer.note(node)
    if node.scope and "/" not in node.name:  # PyTorch's own form, which viewers group nodes by
        modules = [".".join(node.scope[:depth]) for depth in range(len(node.scope) + 1)]
        for proto in emitter.nodes[first:]:
            proto.metadata_props.add(key=_SCOPES_KEY, value=repr([*modules, proto.name]))


def _needed(nodes: Sequence[NodeProto], outputs: Iterable[str]) -> tuple[list[NodeProto], dict[str, None]]:
    """Dead code elimination: the nodes that the outputs need, and all the tensors that those read."""
    kept, read = [], dict.fromkeys(outputs)
    for node in reversed(nodes):
        if any(name in read for name in node.output if name):
            kept.append(node)
            read.update(dict.fromkeys(_read_by(node)))
    return kept[::-1], read


def _read_by(node: NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for inner in attribute.g.node:
            yield from _read_by(inner)


def _described(graph: Graph, opsets: dict[str, int]) -> ModelProto:
    """A model with no nodes yet, which says of itself what the graph's own file did."""
    imports = [helper.make_opsetid(*pair) for pair in opsets.items()]
    # From 4 on, an initializer need not be an input.
    ir_version = max(4, helper.find_min_ir_version_for(imports, ignore_unknown=True))
    model = ModelProto(ir_version=ir_version, opset_import=imports, producer_name="ffcli")
    model.producer_version, model.graph.name = version("ffcli"), graph.name
    try:
        for field in ("doc_string", "domain", "model_version"):
            if field in graph.metadata:
                setattr(model, field, graph.metadata[field])
        for key, value in graph.metadata.get("properties", {}).items():
            model.metadata_props.add(key=key, value=value)
    except (TypeError, ValueError, AttributeError):
        raise _unusable_metadata() from None
    return model


def _spellings(inputs: Sequence[Node]) -> dict[str, str]:
    """What the model's own file calls each size that we spell otherwise, but for a name that it gave to several."""
    pairs = {}
    for node in inputs:
        for size, name in zip(node.outputs[0].type.shape or (), vars(node.op)["size_names"] or (), strict=False):
            if name:
                pairs[str(size)] = name
    uses = Counter(pairs.values())
    # A formula such as "past + 1" may be no more than a name, and a runtime takes equal names for equal sizes.
    return {ours: name for ours, name in pairs.items() if uses[name] == 1 and re.fullmatch(r"\w[\w .:]*", name)}


def _info(graph: Graph, name: str, spellings: Mapping[str, str]) -> ValueInfoProto:
    info = ValueInfoProto(name=name, type=_type_of(graph, name))
    for size in info.type.tensor_type.shape.dim if spellings else ():
        if size.dim_param in spellings:
            size.dim_param = spellings[size.dim_param]
    return info


def _type_of(graph: Graph, name: str) -> TypeProto:
    """A tensor's inferred type, or where that has no shape, the type that the model's own file declared."""
    inferred = graph.tensors[name].type
    proto: TypeProto = type_proto(inferred)
    declared = graph.metadata.get("types")
    if inferred.shape is None and isinstance(declared, FrozenMap) and name in declared:
        proto.Clear()
        try:
            ParseDict(thaw(declared[name]), proto)
        except (ParseError, TypeError):
            raise _unusable_metadata() from None
    return proto


def _unusable_metadata() -> Error:
    return Error('its "metadata" is not what an ONNX file can hold', hint="leave that key out")


def _input_info(graph: Graph, node: Node) -> ValueInfoProto:
    """With each size under the name that the model's own file had for it."""
    info = _info(graph, node.outputs[0].name, {})
    for size, name in zip(info.type.tensor_type.shape.dim, vars(node.op)["size_names"] or (), strict=False):
        if name and size.dim_param:
            size.dim_param = name
    return info


def _moved(tensor: TensorProto, data: BinaryIO, location: str) -> TensorProto:
    raw = tensor.raw_data
    if len(raw) < _LEAST_EXTERNAL_BYTES:
        return tensor
    data.write(bytes(-data.tell() % _PAGE_BYTES))
    reference = TensorProto(name=tensor.name, dims=tensor.dims, data_type=tensor.data_type)
    reference.data_location = TensorProto.EXTERNAL
    for key, value in (("location", location), ("offset", data.tell()), ("length", len(raw))):
        reference.external_data.add(key=key, value=str(value))
    data.write(raw)
    return reference
