"""From what a user calls a model to a graph: finding the bytes, and telling their format by content."""

from __future__ import annotations

import mmap
import os
import warnings
from collections.abc import Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, TypeAlias

from ffcli.builder.assembler import keeping_going
from ffcli.builder.binding import bind
from ffcli.builder.builtin import build_model, built_in_models
from ffcli.builder.config import NoSuchSetting
from ffcli.errors import Error, Notice, unknown, within
from ffcli.formats.files import MAX_ONNX_BYTES, Name, label, read_file
from ffcli.formats.graph_file import read_graph
from ffcli.formats.json_text import parse_json
from ffcli.formats.signatures import Syntax, syntax_of
from ffcli.ir.arrays import Readers, Values
from ffcli.ir.dim import Dim
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Shape
from ffcli.lazy import Array
from ffcli.text import listing, quote

Bytes: TypeAlias = bytes | mmap.mmap

_HUB = "hf:"
#: How much of a file its syntax is told from.
_HEAD = 1 << 20


class NoConfiguration(NoSuchSetting):
    """Settings for a model that has no keys at all."""


@dataclass(frozen=True)
class Source:
    """A built-in's name, a path, `hf:ORG/NAME`, or `-` for standard input, with the options that say how to read it."""

    model: Name
    settings: Mapping[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Dim] = field(default_factory=dict)
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    strict: bool = False
    #: The inputs that become constants.
    values: Mapping[str, Any] = field(default_factory=dict)
    keep_going: bool = False
    #: The model's bytes, where the caller has them. `model` is then only what messages call it.
    content: bytes | None = None
    #: The errors of the nodes that `load` went past.
    faults: list[str] = field(default_factory=list, compare=False)

    @property
    def label(self) -> str:
        """What messages call the model."""
        return label(self.model)

    @property
    def is_built_in(self) -> bool:
        """Whether the name is a built-in's, which wins over a file of that name."""
        return self.content is None and self.model in built_in_models()

    @cached_property
    def path(self) -> Path | None:
        """The file that the model is in, if it is in one."""
        if self.content is not None or self.is_built_in or self.model == "-" or self._is_on_hub:
            return None
        return _locate(Path(self.model))

    @property
    def _is_on_hub(self) -> bool:
        return isinstance(self.model, str) and self.model.startswith(_HUB)

    @cached_property
    def data(self) -> Bytes:
        """The model's bytes. A large binary file is mapped, since most of it is weights that few commands read."""
        if self.content is not None:
            return self.content
        if self._is_on_hub:
            from ffcli.formats.hugging_face.hub import fetch_config

            return fetch_config(str(self.model).removeprefix(_HUB))
        return read_file("-") if self.path is None else _mapped(self.path) or read_file(self.path)

    @cached_property
    def syntax(self) -> Syntax | None:
        """None for a built-in."""
        return None if self.is_built_in else syntax_of(self.data[:_HEAD])

    @property
    def is_exported(self) -> bool:
        """Whether a framework's exporter wrote it, so that it has the small steps which `simplify` folds away."""
        return self.syntax in ("onnx", "pt2")

    @cached_property
    def document(self) -> Any:
        """The parsed JSON, or None for another syntax."""
        if self.syntax != "json":
            return None
        return parse_json(self.data[:])

    def load(self) -> Graph:
        """The graph, with `dims` and `values` bound. Errors name the model."""
        with within(self.label), keeping_going() if self.keep_going else nullcontext():
            check_input_shapes(self.input_shapes, self)
            graph = bind(self.read(self.settings, self.input_shapes), self.dims, self.values)
            if self.values:
                from ffcli.rewrite.rebuilding import inline_decided

                graph = inline_decided(graph)
        self.faults[:] = [node.error for node in graph.nodes if node.error] if self.keep_going else []
        return graph

    def read(self, settings: Mapping[str, Any], input_shapes: Mapping[str, Shape]) -> Graph:
        """The model with its symbols unbound. Only an ONNX file has a use for `input_shapes`."""
        if self.is_built_in:
            if os.path.lexists(self.model):
                warnings.warn(f"using the built-in {self.model}; write ./{self.model} for the file", Notice, 2)
            return build_model(str(self.model), settings)
        keys = self.document.keys() if isinstance(self.document, dict) else set()
        if keys & {"model_type", "architectures"} and "nodes" not in keys:
            from ffcli.formats.hugging_face.reader import read_config

            return read_config(self.document, settings, self.dims)
        if settings:
            raise NoConfiguration(
                list(settings),
                f"it has no configuration, so {listing(map(quote, settings))} cannot be set",
                hint="--set is for built-ins and config.json files; --dim gives a symbolic size its value",
            )
        if self.syntax == "onnx":
            from ffcli.formats.onnx.reader import read_onnx
            from ffcli.formats.onnx.values import onnx_values

            graph = read_onnx(self.data, input_shapes=input_shapes, strict=self.strict)
            values = onnx_values(self.data, self.path)
            if self.path and isinstance(self.data, mmap.mmap):
                values = _while_unchanged(values, self.path)
            return replace(graph, values=values)
        if self.syntax == "pt2":
            from ffcli.formats.pytorch.reader import read_archive

            in_file = self.path is not None and isinstance(self.data, mmap.mmap)
            return read_archive(self.path if self.path and in_file else self.data[:], strict=self.strict)
        if keys & {"raw_graph", "computation_graph"}:
            from ffcli.formats.v1.reader import read_v1

            return read_v1(self.document)
        if self.syntax == "xml" or keys & {"edges", "links"}:
            raise Error("this is a plain DAG, with no tensors in it", hint="`ffcli sp-decompose` reads those")
        if "nodes" in keys or "format" in keys:
            return read_graph(self.document)
        if self._is_on_hub or (self.path and self.path.name == "config.json"):
            hint = "for a model of timm or diffusers, build the module, and call ffcli.load(module, inputs=...)"
            raise Error("this config.json has no model_type, so it is not one of transformers'", hint=hint)
        found = f"the keys {listing(map(quote, keys))}" if keys else quote(self.document, 40)
        raise Error(f'expected a model, such as an object with "nodes", but found {found}')


def check_input_shapes(input_shapes: Mapping[str, Shape], *sources: Source) -> None:
    """Refuse `--input-shape` where none of the models is an ONNX file."""
    if input_shapes and all(source.syntax != "onnx" for source in sources):
        raise Error("--input-shape is for ONNX files", hint="use --dim or --set for other models")


def _mapped(path: Path) -> mmap.mmap | None:
    """A large ONNX file or archive, mapped into memory. Anything else is left to `read_file`, with its messages."""
    with suppress(OSError, ValueError):
        size = path.stat().st_size if path.is_file() else 0
        if size > _HEAD:
            with path.open("rb") as file:
                syntax = syntax_of(file.read(_HEAD))
                if syntax == "pt2" or (syntax == "onnx" and size <= MAX_ONNX_BYTES):
                    return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    return None


def _while_unchanged(values: Values, path: Path) -> Values:
    """The values of a mapped file. Once that has been written again, reading them would give others, or crash."""
    path, before = path.absolute(), path.stat()

    def check() -> None:
        with suppress(OSError):  # a file that was removed or replaced lives on in its map
            now = path.stat()
            if now.st_ino == before.st_ino and (now.st_size, now.st_mtime_ns) != (before.st_size, before.st_mtime_ns):
                raise Error(f"{path.name} has changed since it was read, so its weights are gone", hint="load it again")

    def read(name: str) -> Array:
        check()
        return values[name]

    def find() -> Readers:
        check()
        return {name: partial(read, name) for name in values}

    return Values(find)


def _locate(path: Path) -> Path:
    if os.path.isdir(path):  # noqa: PTH112  (unlike Path.is_dir, it never raises)
        path = path / "config.json"
        if not os.path.lexists(path):
            raise Error("this is a folder with no config.json in it", hint="name the model's file")
    if not os.path.lexists(path) and not path.suffix and len(path.parts) == 1:
        names = built_in_models()
        raise unknown("model", str(path), names, hint=f"give a file, or one of {listing(names, 24)}")
    if not os.path.lexists(path):
        from ffcli.formats.hugging_face.hub import hub_hint

        if hint := hub_hint(str(path)):
            raise Error("cannot read it: no such file or directory", hint=hint)
    return path
