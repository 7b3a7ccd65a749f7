"""An ONNX file as bytes: parsing it, saying what is wrong with it, and editing it without copying its weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from ffcli.errors import Error

_AGAIN = "download or export it again"
_LENGTH_DELIMITED = 2
_FIXED_WIDTHS = {1: 8, 5: 4}


class Field(NamedTuple):
    """One field of a protocol buffer: all of its bytes, and those after its tag and length."""

    #: 0 for a field that holds a number. Under the number of a message, that is an unknown field.
    number: int
    whole: memoryview
    payload: memoryview


def parse_model(data: bytes) -> onnx.ModelProto:
    try:
        model: onnx.ModelProto = onnx.ModelProto.FromString(data)
    except DecodeError:
        for _ in fields(memoryview(data)):  # this names the cause if the file is cut short
            pass
        raise corrupt("its bytes are not a valid protocol buffer") from None
    if not model.HasField("graph"):
        raise Error("the file has no graph: it is truncated, or not an ONNX model", hint=_AGAIN)
    if not model.opset_import and model.ir_version >= 3:
        raise Error("the ONNX file names no opset: it is truncated or corrupt", hint=_AGAIN)
    return model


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
