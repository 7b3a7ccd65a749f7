"""The arrays that an ONNX file stores, in itself or in files beside it, by the names that import gives them."""

from __future__ import annotations

import os
import warnings
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path, PureWindowsPath
from typing import Any

import numpy as np
from onnx import SparseTensorProto, TensorProto, numpy_helper

from ffcli.errors import Error, Notice, cause_of, within
from ffcli.formats.onnx.nodes import Nodes
from ffcli.formats.onnx.wire import Bytes, corrupt, parse_outline, restored
from ffcli.ir.arrays import Readers, Values
from ffcli.ir.dtype import is_float, numpy_dtype
from ffcli.lazy import Array
from ffcli.ops.foreign import Onnx
from ffcli.text import counted, listing, quote


def onnx_values(data: Bytes, path: Path | None) -> Values:
    """The values of the ONNX file with these bytes. `path` is where it lies, or None if it came through a pipe."""
    return Values(partial(_readers, data, path and path.absolute()))


def _readers(data: Bytes, path: Path | None) -> Readers:
    readers: dict[str, Callable[[], Array]] = {}
    absent: dict[str, list[str]] = {}
    with within(path.name if path else "standard input"):
        nodes = Nodes(parse_outline(data))
        for name, tensor in (nodes.stored | nodes.constants).items():
            fields = {entry.key: entry.value for entry in tensor.external_data}
            if name in nodes.sparse:
                readers[name] = partial(_densify, nodes.sparse[name], data)
            elif tensor.data_location != TensorProto.EXTERNAL or "location" not in fields:
                readers[name] = partial(_read_inside, name, tensor, data)
            else:
                location = _inside_folder(name, fields["location"])
                if path and os.path.isfile(path.parent / location):  # noqa: PTH113  (it never raises)
                    readers[name] = partial(_read_external, name, tensor, path.parent / location, fields)
                else:
                    absent.setdefault(location, []).append(name)
    for node in nodes.everything:
        if node.op.kind == "ConstantOfShape" and node.inputs and node.inputs[0] in readers:
            readers[node.outputs[0]] = partial(_fill, node.outputs[0], node.op, readers[node.inputs[0]])
    if absent:
        count = counted(sum(map(len, absent.values())), "tensor")
        where = f"not beside {path.name}" if path else "not found for a model on standard input"
        warnings.warn(f"the values of {count} are in {listing(map(quote, absent), 3)}, which is {where}", Notice, 2)
    return readers


def _inside_folder(name: str, location: str) -> str:
    """An external-data path, checked by its text alone, so that a link in the folder may lead anywhere."""
    normal = os.path.normpath(location) if isinstance(location, str) and "\0" not in location else "."
    spelt = PureWindowsPath(normal)  # it knows both kinds of slash, and drives
    if spelt.anchor or not spelt.parts or ".." in spelt.parts:
        raise Error(
            f"the data of tensor {quote(name)} is at {quote(location)}, which is not a file in the model's folder",
            hint="put the data beside the model, and save the model with that relative path",
        )
    return normal


def _decode(name: str, tensor: TensorProto) -> Array:
    try:
        return numpy_helper.to_array(tensor)
    except (KeyError, ValueError, TypeError):
        raise corrupt(f"the data of tensor {quote(name)} does not fill its shape") from None


def _read_inside(name: str, tensor: TensorProto, data: Bytes) -> Array:
    return _decode(name, restored(tensor, data))


def _read_external(name: str, tensor: TensorProto, file: Path, fields: Mapping[str, str]) -> Array:
    with within(file.name):
        try:
            offset, size = int(fields.get("offset", 0)), file.stat().st_size
            length = int(fields.get("length", size - offset))
            if min(offset, length) < 0 or offset + length > size:
                cause = f"tensor {quote(name)} takes {length:,} bytes from byte {offset:,}, but the file has {size:,}"
                raise Error(cause, hint="download or export the model and its data again")
            with file.open("rb") as stream:
                stream.seek(offset)
                raw = stream.read(length)
        except ValueError:
            raise corrupt(f"the offset or length of tensor {quote(name)} is not an integer") from None
        except OSError as error:
            raise Error(f"cannot read it: {cause_of(error)}") from None
        return _decode(name, TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=raw))


def _densify(sparse: SparseTensorProto, data: Bytes) -> Array:
    name = sparse.values.name
    elements, indices = _read_inside(name, sparse.values, data), _read_inside(name, sparse.indices, data)
    try:
        dense = np.zeros(tuple(sparse.dims), elements.dtype)
        if indices.ndim == 1:
            dense.flat[indices] = elements
        else:
            dense[tuple(indices.T)] = elements
    except (IndexError, TypeError, ValueError):
        raise corrupt(f"the indices of sparse tensor {quote(name)} do not suit its shape") from None
    return dense


def _fill(name: str, op: Onnx, read_shape: Callable[[], Array]) -> Array:
    """Some files make their weights with ConstantOfShape."""
    filler: Any = op.attributes.get("value") or {"tensor": {"value": (0,), "dtype": "float32"}}
    try:
        tensor = filler["tensor"]
        element = np.array(tensor["value"][0], float if is_float(tensor["dtype"]) else None)
        return np.broadcast_to(element.astype(numpy_dtype(tensor["dtype"])), tuple(read_shape()))
    except (LookupError, TypeError, ValueError):
        raise corrupt(f"ConstantOfShape {quote(name)} needs a list of sizes, and a tensor of one number") from None
