"""The same ONNX file with its shapes filled in. Nodes, weights and references to external data keep their bytes."""

from __future__ import annotations

from collections.abc import Iterator
from mmap import mmap

from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

from ffcli.formats.onnx.wire import fields, header
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import TensorType
from ffcli.ops.onnx.standard import type_proto

_GRAPH = ModelProto.GRAPH_FIELD_NUMBER
_NODE, _INITIALIZER = GraphProto.NODE_FIELD_NUMBER, GraphProto.INITIALIZER_FIELD_NUMBER
_INPUT, _OUTPUT, _INFO = (
    GraphProto.INPUT_FIELD_NUMBER,
    GraphProto.OUTPUT_FIELD_NUMBER,
    GraphProto.VALUE_INFO_FIELD_NUMBER,
)


def with_shapes(data: bytes | mmap, graph: Graph) -> bytes:
    """`data`, with the type that `graph` has for each input, output and top-level node output."""
    model = list(fields(memoryview(data)))
    inside = [piece for field in model if field.number == _GRAPH for piece in _graph_pieces(field.payload, graph)]
    first = next(index for index, field in enumerate(model) if field.number == _GRAPH)
    after = [field.whole for field in model[first:] if field.number != _GRAPH]
    return b"".join([*(field.whole for field in model[:first]), header(_GRAPH, sum(map(len, inside))), *inside, *after])


def external_files(data: bytes | mmap) -> list[str]:
    """The names of the files that the model's initializers are in."""
    graphs = (field.payload for field in fields(memoryview(data)) if field.number == _GRAPH)
    tensors = (field.payload for graph in graphs for field in fields(graph) if field.number == _INITIALIZER)
    # A tensor that is elsewhere has no data here, so it is short.
    found = (
        entry for tensor in tensors if len(tensor) < 1 << 14 for entry in TensorProto.FromString(tensor).external_data
    )
    return list(dict.fromkeys(str(entry.value) for entry in found if entry.key == "location"))


def _graph_pieces(payload: memoryview, graph: Graph) -> Iterator[bytes | memoryview]:
    infos: dict[str, ValueInfoProto] = {}
    made: list[str] = []
    ends = set()
    for field in fields(payload):
        if field.number == _NODE:
            parts = fields(field.payload)
            made += (str(part.payload, "utf-8") for part in parts if part.number == NodeProto.OUTPUT_FIELD_NUMBER)
        if field.number not in (_INPUT, _OUTPUT, _INFO):
            yield field.whole
            continue
        info = ValueInfoProto.FromString(field.payload)
        if field.number == _INFO:
            infos[info.name] = info
        else:
            ends.add(info.name)
            yield _encoded(field.number, info, graph)
    for name in dict.fromkeys([*made, *infos]):
        if name in graph.tensors and name not in ends:
            yield _encoded(_INFO, infos.get(name) or ValueInfoProto(name=name), graph)


def _encoded(number: int, info: ValueInfoProto, graph: Graph) -> bytes:
    tensor = graph.tensors[info.name].type
    if not info.HasField("type") or (_is_whole(tensor) and info.type.HasField("tensor_type")):
        denotations = [size.denotation for size in info.type.tensor_type.shape.dim]
        ours = type_proto(tensor)
        if (kind := ours.WhichOneof("value")) is None:
            return b"" if number == _INFO else _field(number, info)
        getattr(info.type, kind).CopyFrom(getattr(ours, kind))
        for size, denotation in zip(info.type.tensor_type.shape.dim, denotations, strict=False):
            if denotation:
                size.denotation = denotation
    return _field(number, info)


def _is_whole(tensor: TensorType) -> bool:
    """Whether a type says at least as much as any declaration that it would replace."""
    return tensor.shape is not None and tensor.dtype is not None


def _field(number: int, info: ValueInfoProto) -> bytes:
    payload: bytes = info.SerializeToString()
    return header(number, len(payload)) + payload
