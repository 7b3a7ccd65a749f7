"""Reading a file's bytes, and refusing early one that is past a limit."""

from __future__ import annotations

import io
import os
import stat
import sys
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
#: What stands once for each node in a graph file, in V1, in node-link JSON and in GraphML.
_NODE_MARKS = (b'"op":', b'"op_attrs":', b'"id":', b"<node ")


def label(name: Name) -> str:
    """What messages call a file."""
    return "standard input" if name == "-" else os.fspath(name)


def read_file(name: Name) -> bytes:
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
    # Parsing so many nodes would take seconds, and counting them does not.
    if limit == MAX_TEXT_BYTES and _count_nodes(data) > MAX_NODES:
        raise Error(f"the graph is past the limit of {MAX_NODES:,} nodes")
    return data


def _count_nodes(text: bytes) -> int:
    """Without its zero bytes, ASCII is the same in UTF-8, UTF-16 and UTF-32."""
    return max(map(text.translate(None, b"\0").count, _NODE_MARKS))


def _size(stream: BinaryIO) -> int:
    """A regular file's size, and 0 for a pipe or the like."""
    try:
        status = os.fstat(stream.fileno())
    except io.UnsupportedOperation:
        return 0
    return status.st_size if stat.S_ISREG(status.st_mode) else 0
