"""Reading a file's bytes, and refusing early one that is past a limit."""

from __future__ import annotations

import io
import json
import os
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO, TypeAlias

from ffcli.errors import Error, cause_of
from ffcli.formats.signatures import syntax_of
from ffcli.ir.graph import MAX_NODES

#: A path, or `-` for standard input.
Name: TypeAlias = str | os.PathLike[str]

#: Protocol buffers, and so ONNX files, cannot be larger.
MAX_ONNX_BYTES = 2**31
MAX_TEXT_BYTES = 2**29

_HEAD = 1 << 20
#: What every node has in a graph file, in V1, in node-link JSON and in GraphML. Other things may have it too.
_NODE_MARKS = (b'"op"', b'"op_attrs"', b'"id"', b"<node")
#: The keys that lead to the list of nodes in each JSON format.
_NODE_LISTS = (["nodes"], ["raw_graph", "graph", "nodes"], ["computation_graph", "raw_graph", "graph", "nodes"])
_NESTING = {"start_map": 1, "start_array": 1, "end_map": -1, "end_array": -1}


def label(name: Name) -> str:
    """What messages call a file."""
    return "standard input" if name == "-" else os.fspath(name)


def read_file(name: Name) -> bytes:
    """All the bytes of a file or of standard input, within the limits of their format."""
    try:
        if name == "-":
            if sys.stdin is None:
                raise Error("it is closed")
            return read_stream(sys.stdin.buffer)
        with Path(name).open("rb") as file:
            return read_stream(file)
    except (OSError, UnicodeEncodeError) as error:
        raise Error(f"cannot read it: {cause_of(error)}") from None


def read_stream(stream: BinaryIO) -> bytes:
    """The same for an open stream, which is read no further than the limit."""
    head = stream.read(_HEAD)
    if len(head) < _HEAD:
        return head
    limit = MAX_ONNX_BYTES if syntax_of(head) == "onnx" else MAX_TEXT_BYTES
    too_large = Error(f"the file is past the limit of {limit >> 20:,} MiB for its format")
    if _size(stream) > limit:
        raise too_large
    whole = io.BytesIO(head)
    whole.seek(len(head))
    while chunk := stream.read(_HEAD):
        if whole.write(chunk) and whole.tell() > limit:
            raise too_large
    data = whole.getvalue()
    if limit == MAX_TEXT_BYTES and _has_too_many_nodes(data):
        raise Error(f"the graph is past the limit of {MAX_NODES:,} nodes")
    return data


def _has_too_many_nodes(data: bytes) -> bool:
    """Whether a text surely lists more nodes than a graph may have. Building them all would take seconds, and GBs.

    A search for bytes clears most files at once. Only a streaming parser's count refuses one.
    """
    ascii_text = data.translate(None, b"\0")  # which is the same in UTF-8, UTF-16 and UTF-32
    if all(ascii_text.count(mark) <= MAX_NODES for mark in _NODE_MARKS):
        return False
    encoding = json.detect_encoding(data)
    text = data if encoding == "utf-8" else data.decode(encoding, "replace").encode()
    return (_count_graphml_nodes if syntax_of(data) == "xml" else _count_json_nodes)(text) > MAX_NODES


def _count_json_nodes(text: bytes) -> int:
    """The items in the list of nodes, as far as the limit or a syntax error, which the reader will explain."""
    import ijson

    count = 0
    keys: list[str | None] = []
    events = ijson.basic_parse(text, use_float=True, buf_size=8192)
    with suppress(ijson.JSONError, ValueError):
        for event, value in events:
            if event == "map_key":
                keys[-1] = value
            elif event == "start_array" and keys in _NODE_LISTS:
                break
            elif event in ("start_map", "start_array"):
                keys.append(None)
            elif event in ("end_map", "end_array"):
                keys.pop()
        depth = 0
        for event, _ in events:
            depth += _NESTING.get(event, 0)
            if depth <= 0:  # an item has ended, or the list has
                if depth < 0 or count > MAX_NODES:
                    break
                count += 1
    return count


def _count_graphml_nodes(text: bytes) -> int:
    """The `node` elements, as far as the limit or a syntax error."""
    from xml.parsers import expat

    count = 0

    def on_element(name: str, attributes: object) -> None:
        nonlocal count
        count += name == "node"

    parser = expat.ParserCreate("utf-8")
    parser.StartElementHandler = on_element
    with suppress(expat.ExpatError):
        for start in range(0, len(text), _HEAD):
            parser.Parse(text[start : start + _HEAD])
            if count > MAX_NODES:
                break
    return count


def _size(stream: BinaryIO) -> int:
    """A regular file's size, and 0 for a pipe or the like."""
    try:
        status = os.fstat(stream.fileno())
    except io.UnsupportedOperation:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
