"""From what a user calls a model to a graph: finding the bytes, and telling their format by content."""

from __future__ import annotations

import os
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from ffcli.builder.binding import bind
from ffcli.builder.config import NoSuchSetting
from ffcli.errors import Error, Notice, unknown, within
from ffcli.formats.builtin import build_model, built_in_models
from ffcli.formats.files import Name, label, read_file
from ffcli.formats.graph_file import read_graph
from ffcli.formats.json_text import parse_json
from ffcli.formats.signatures import Syntax, syntax_of
from ffcli.ir.dim import Dim
from ffcli.ir.graph import Graph
from ffcli.ir.tensor import Shape
from ffcli.text import listing, quote


class NoConfiguration(NoSuchSetting):
    """Settings for a model that has no keys at all."""


@dataclass(frozen=True)
class Source:
    """A built-in's name, a path, or `-` for standard input, with the options that say how to read it."""

    model: Name
    settings: Mapping[str, Any] = field(default_factory=dict)
    dims: Mapping[str, Dim] = field(default_factory=dict)
    input_shapes: Mapping[str, Shape] = field(default_factory=dict)
    strict: bool = False

    @property
    def label(self) -> str:
        return label(self.model)

    @property
    def is_built_in(self) -> bool:
        return self.model in built_in_models()

    @cached_property
    def data(self) -> bytes:
        return read_file("-" if self.model == "-" else _locate(Path(self.model)))

    @cached_property
    def syntax(self) -> Syntax | None:
        """None for a built-in."""
        return None if self.is_built_in else syntax_of(self.data)

    @cached_property
    def document(self) -> Any:
        """The parsed JSON, or None for another syntax."""
        if self.syntax != "json":
            return None
        return parse_json(self.data)

    def load(self) -> Graph:
        with within(self.label):
            check_input_shapes(self.input_shapes, self)
            return bind(self.read(self.settings, self.input_shapes), self.dims)

    def read(self, settings: Mapping[str, Any], input_shapes: Mapping[str, Shape]) -> Graph:
        """The model with its symbols unbound. Only an ONNX file has a use for `input_shapes`."""
        if self.is_built_in:
            if os.path.lexists(self.model):
                warnings.warn(f"using the built-in {self.model}; write ./{self.model} for the file", Notice, 2)
            return build_model(str(self.model), settings)
        keys = self.document.keys() if isinstance(self.document, dict) else set()
        if keys & {"model_type", "architectures"} and "nodes" not in keys:
            from ffcli.formats.hugging_face import read_config

            return read_config(self.document, settings)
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
            return replace(graph, values=onnx_values(self.data, None if self.model == "-" else Path(self.model)))
        if keys & {"raw_graph", "computation_graph"}:
            from ffcli.formats.v1.reader import read_v1

            return read_v1(self.document)
        if self.syntax == "xml" or keys & {"edges", "links"}:
            raise Error("this is a plain DAG, with no tensors in it", hint="`ffcli sp-decompose` reads those")
        if "nodes" in keys or "format" in keys:
            return read_graph(self.document)
        found = f"the keys {listing(map(quote, keys))}" if keys else quote(self.document, 40)
        raise Error(f'expected a model, such as an object with "nodes", but found {found}')


def check_input_shapes(input_shapes: Mapping[str, Shape], *sources: Source) -> None:
    if input_shapes and all(source.syntax != "onnx" for source in sources):
        raise Error("--input-shape is for ONNX files", hint="use --dim or --set for other models")


def _locate(path: Path) -> Path:
    if os.path.isdir(path):  # noqa: PTH112  (unlike Path.is_dir, it never raises)
        path = path / "config.json"
        if not os.path.lexists(path):
            raise Error("this is a folder with no config.json in it", hint="name the model's file")
    if not os.path.lexists(path) and not path.suffix and len(path.parts) == 1:
        names = built_in_models()
        raise unknown("model", str(path), names, hint=f"give a file, or one of {listing(names, 24)}")
    return path
