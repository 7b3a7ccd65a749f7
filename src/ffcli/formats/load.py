"""`ffcli.load`: a graph from a name, a file, bytes, or an object of PyTorch's or ONNX's."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.builder.binding import bind
from ffcli.errors import Error, within
from ffcli.formats.source import Source
from ffcli.ir.dim_syntax import to_dim, to_symbol_name
from ffcli.ir.graph import Graph
from ffcli.text import printable

_KINDS = "a built-in's name, a path, bytes, a torch.nn.Module, a torch.export.ExportedProgram or an onnx.ModelProto"


def load(
    model: object,
    *,
    inputs: Any = None,
    dynamic_shapes: Any = None,
    settings: Mapping[str, Any] | None = None,
    dims: Mapping[str, int] | None = None,
    input_shapes: Mapping[str, Sequence[int | str]] | None = None,
    values: Mapping[str, Any] | None = None,
    strict: bool = False,
) -> Graph:
    """Read a model: a built-in's name, `"hf:ORG/NAME"`, a file or its bytes, or an object of PyTorch's or ONNX's.

    A `torch.nn.Module` needs example `inputs`, as a tuple or by name; meta tensors will do. Its sizes are those of the
    examples, but for the ones in `dynamic_shapes`. That is as `torch.export` takes it, and a size may also be a
    name: `{"x": {0: "batch"}}`. The other options are `--set`, `--dim`, `--input-shape`, `--value` and `--strict`.
    """
    shapes = {name: tuple(map(to_dim, shape)) for name, shape in (input_shapes or {}).items()}
    sizes = {to_symbol_name(name): to_dim(size) for name, size in (dims or {}).items()}
    options = Source("the model", settings or {}, sizes, shapes, strict, values or {})

    is_module = _is_instance(model, "torch.nn", "Module")
    if not is_module and (inputs is not None or dynamic_shapes is not None):
        raise Error(f"inputs and dynamic_shapes are for a torch.nn.Module, but the model is {_kind(model)}")
    if isinstance(model, str | os.PathLike):
        return replace(options, model=model).load()
    if isinstance(model, bytes | bytearray | memoryview):
        return replace(options, content=bytes(model)).load()
    if _is_instance(model, "onnx", "ModelProto"):
        return replace(options, content=_serialized(model)).load()
    if not is_module and not _is_instance(model, "torch.export", "ExportedProgram"):
        hint = "make an instance of it" if isinstance(model, type) else None
        raise Error(f"expected {_KINDS}, but found {_kind(model)}", hint=hint)

    from ffcli.formats.pytorch.modules import read_exported, read_module

    with within(printable(type(model).__name__)):
        if settings or input_shapes:
            raise Error("settings are for built-ins and configurations, and input_shapes for ONNX models")
        graph = read_module(model, inputs, dynamic_shapes, strict) if is_module else read_exported(model, strict)
        return bind(graph, sizes, options.values)


def _is_instance(model: object, module: str, name: str) -> bool:
    """If a library has not been imported, nothing is an instance of its classes."""
    return isinstance(model, getattr(sys.modules.get(module), name, ()))


def _kind(model: object) -> str:
    return printable(
        f"the class {model.__name__}" if isinstance(model, type) else f"an object of type {type(model).__name__}"
    )


def _serialized(model: Any) -> bytes:
    try:
        return bytes(model.SerializeToString())
    except Exception:  # each implementation of protobuf has its own
        hint = "save it with onnx.save(model, file, save_as_external_data=True), and load the file"
        raise Error("the model is past the 2 GiB that a protocol buffer holds", hint=hint) from None
