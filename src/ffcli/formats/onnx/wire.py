"""An ONNX file as bytes: parsing it, saying what is wrong with it, and editing it without copying its weights."""

from __future__ import annotations

import math
import mmap
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import NamedTuple, TypeAlias

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ffcli.errors import Error
from ffcli.ir.values import MAX_ELEMENTS

_AGAIN = "download or export it again"
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}

#: A file's bytes, read or mapped into memory.
Bytes: TypeAlias = bytes | mmap.mmap

#: A file or a message with fewer bytes is parsed whole, without looking for weights to skip.
_SMALL_FILE = 1 << 22
_SMALL_MESSAGE = 1 << 14
#: Protocol buffers allow no deeper nesting.
_MAX_DEPTH = 100
#: For each kind of message, the fields that tensors can lie under, and the kind of message in each.
_TOWARDS_TENSORS = {
    "model": {onnx.ModelProto.GRAPH_FIELD_NUMBER: "graph", onnx.ModelProto.FUNCTIONS_FIELD_NUMBER: "function"},
    "graph": {onnx.GraphProto.NODE_FIELD_NUMBER: "node", onnx.GraphProto.INITIALIZER_FIELD_NUMBER: "tensor"},
    "function": {onnx.FunctionProto.NODE_FIELD_NUMBER: "node"},
    "node": {onnx.NodeProto.ATTRIBUTE_FIELD_NUMBER: "attribute"},
    "attribute": {onnx.AttributeProto.T_FIELD_NUMBER: "tensor", onnx.AttributeProto.G_FIELD_NUMBER: "graph"},
}
#: How many fields of each kind of message are looked through. A list of numbers in an attribute, such as a tree
#: ensemble's, is a field for each number, and stepping through those in Python would take longer than parsing them.
_MOST_FIELDS = {"model": 1 << 16, "graph": 1 << 21, "function": 1 << 20, "node": 1 << 16, "attribute": 16}
#: The key of the external-data entry that says where in the file a skipped tensor is.
_SKIPPED = "ffcli.skipped"


class Field(NamedTuple):
    """One field of a protocol buffer: all of its bytes, and those after its tag and length."""

    #: 0 for a field that holds a number. Under the number of a message, that is an unknown field.
    number: int
    whole: memoryview
    payload: memoryview


def parse_model(data: Bytes) -> onnx.ModelProto:
    """The whole model, with the data of its tensors."""
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(memoryview(data))
    except DecodeError:
        for _ in fields(memoryview(data)):  # this names the cause if the file is cut short
            pass
        raise corrupt("its bytes are not a valid protocol buffer") from None
    if not model.HasField("graph"):
        raise Error("the file has no graph: it is truncated, or not an ONNX model", hint=_AGAIN)
    if not model.opset_import and model.ir_version >= 3:
        raise Error("the ONNX file names no opset: it is truncated or corrupt", hint=_AGAIN)
    return model


def parse_outline(data: Bytes) -> onnx.ModelProto:
    """The model without the data of its large tensors, which is never touched. `restored` gives one of them back."""
    if len(data) < _SMALL_FILE:
        return parse_model(data)
    try:
        return parse_model(_without_weights(data, "model", memoryview(data), 0, 0))
    except DecodeError:
        raise corrupt("its bytes are not a valid protocol buffer") from None


def restored(tensor: onnx.TensorProto, data: Bytes) -> onnx.TensorProto:
    """A tensor of `parse_outline(data)` as the file has it."""
    if not tensor.external_data or tensor.external_data[0].key != _SKIPPED:
        return tensor
    try:
        start, end = map(int, tensor.external_data[0].value.split())
        whole: onnx.TensorProto = onnx.TensorProto.FromString(data[start:end])
    except (DecodeError, ValueError):
        raise corrupt("the bytes of one of its tensors are not a valid protocol buffer") from None
    _release(data)
    return whole


def _without_weights(data: Bytes, kind: str, message: memoryview, start: int, depth: int) -> bytes:
    """A message that begins at byte `start` of the file, with a reference in place of each large tensor in it."""
    if kind == "tensor":
        return _reference(data, message, start)
    kept = bytearray()
    end = start
    for field in islice(fields(message), _MOST_FIELDS[kind]):
        end += len(field.whole)
        inner = _TOWARDS_TENSORS[kind].get(field.number)
        if inner and len(field.payload) > _SMALL_MESSAGE and depth < _MAX_DEPTH:
            payload = _without_weights(data, inner, field.payload, end - len(field.payload), depth + 1)
            kept += header(field.number, len(payload)) + payload
        else:
            kept += field.whole
    return bytes(kept + message[end - start :])


def _reference(data: Bytes, message: memoryview, start: int) -> bytes:
    described = (onnx.TensorProto.DIMS_FIELD_NUMBER, onnx.TensorProto.NAME_FIELD_NUMBER, 0)
    tensor = onnx.TensorProto.FromString(b"".join(f.whole for f in fields(message) if f.number in described))
    if math.prod(tensor.dims) <= MAX_ELEMENTS:
        return bytes(message)
    reference = onnx.TensorProto(name=texts([tensor.name])[0], dims=tensor.dims, data_type=tensor.data_type)
    reference.data_location = onnx.TensorProto.EXTERNAL
    reference.external_data.add(key=_SKIPPED, value=f"{start} {start + len(message)}")
    _release(data)
    encoded: bytes = reference.SerializeToString()
    return encoded


def _release(data: Bytes) -> None:
    """Unmap the pages that have been touched. The system maps many around each byte that is read."""
    if isinstance(data, mmap.mmap) and hasattr(mmap, "MADV_DONTNEED"):
        data.madvise(mmap.MADV_DONTNEED)


def corrupt(cause: str) -> Error:
    return Error(f"the ONNX file is corrupt: {cause}", hint=_AGAIN)


def texts(names: Iterable[str]) -> tuple[str, ...]:
    """The names, checked: protobuf gives bytes for a string that is not UTF-8."""
    try:
        "".join(found := tuple(names))
    except TypeError:
        raise corrupt("a name in it is not text") from None
    return found


def fields(message: memoryview) -> Iterator[Field]:
    end = 0
    while end < len(message):
        start = end
        tag, payload = _varint(message, start)
        if tag & 7 == _LENGTH_DELIMITED:
            length, payload = _varint(message, payload)
        elif tag & 7 == 0:
            length = _varint(message, payload)[1] - payload
        elif (length := _FIXED_WIDTHS.get(tag & 7, 0)) == 0:
            raise corrupt(f"byte {start:,} starts no field")
        if (end := payload + length) > len(message):
            raise _truncated(f"it has {len(message):,} bytes, but needs at least {end:,}")
        yield Field(tag >> 3 if tag & 7 == _LENGTH_DELIMITED else 0, message[start:end], message[payload:end])


def header(number: int, length: int) -> bytes:
    """What precedes the payload of a field that holds a message."""
    encoded = bytearray()
    for value in (number << 3 | _LENGTH_DELIMITED, length):
        while value > 0x7F:
            encoded.append(value & 0x7F | 0x80)
            value >>= 7
        encoded.append(value)
    return bytes(encoded)


def _varint(message: memoryview, start: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(message[start : start + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, start + count + 1
    if start + 10 > len(message):
        raise _truncated(f"it ends in the middle of a number, after {len(message):,} bytes")
    raise corrupt(f"the number at byte {start:,} has no end")


def _truncated(cause: str) -> Error:
    return Error(f"the ONNX file is truncated or corrupt: {cause}", hint=_AGAIN)
