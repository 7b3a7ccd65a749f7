"""The structure of ffcli's graph file, and its JSON Schema."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

import ffcli.ops  # noqa: F401
from ffcli.ir.fields import ANY_CASE, ONE_OR_MORE, Count, DType, Natural, Offset, Record
from ffcli.ir.op import OPERATORS

VERSION = 1


def _name(value: object) -> object:
    return str(value) if type(value) is int else value


def _output(value: object) -> object:
    return {"name": value} if isinstance(value, str) else value


Name = Annotated[str, BeforeValidator(_name)]
Names = Annotated[tuple[Name, ...], ONE_OR_MORE]


class ParallelEntry(Record):
    """The numbers of slices along each dimension, of partial sums and of copies."""

    shard: tuple[Count, ...] | None = None
    sum: Count = 1
    copies: Count = Field(default=1, alias="copy")


class OutputEntry(Record):
    """A tensor. All but its name is inferred, and checked where it is given."""

    name: Name | None = None
    shape: tuple[Offset, ...] | None = None
    dtype: DType | None = None
    parallel: ParallelEntry | None = None
    layout: dict[str, Any] | None = None
    create_grad: bool = True
    declared: bool = False


class NodeEntry(Record):
    """An operator applied to tensors."""

    name: Name
    op: str
    inputs: Names = ()
    attrs: dict[str, Any] | None = None
    outputs: tuple[Annotated[OutputEntry, BeforeValidator(_output)], ...] | None = None
    scope: Names = ()
    mapping: list[dict[str, Any]] | None = None
    stage: Natural = 0
    error: str | None = None


class MeshEntry(Record):
    """One axis of the device mesh."""

    name: str
    size: Count


class GraphFile(Record):
    """A model as a dataflow graph."""

    schema_: str | None = Field(default=None, alias="$schema")
    format: Annotated[Literal["ffcli"], ANY_CASE] = "ffcli"
    version: Count = VERSION
    name: Name = "model"
    mesh: tuple[MeshEntry, ...] = ()
    constraints: tuple[str, ...] = ()
    fresh_symbols: dict[str, str] | None = None
    metadata: dict[str, Any] | None = None
    nodes: list[Any]
    outputs: Names | None = None
    plan: dict[str, Any] | None = None


def graph_schema() -> dict[str, Any]:
    """The JSON Schema, with each operator's attributes under its canonical name."""
    from pydantic.json_schema import models_json_schema

    models: list[type[Record]] = [GraphFile, NodeEntry, *OPERATORS.values()]
    references, schema = models_json_schema([(model, "validation") for model in models])
    definitions = schema["$defs"]
    top = definitions.pop("GraphFile")
    top["properties"]["nodes"]["items"] = references[NodeEntry, "validation"]
    node = definitions["NodeEntry"]
    node["properties"]["op"] = {"anyOf": [{"enum": sorted(OPERATORS)}, {"type": "string"}]}
    node["allOf"] = [
        {
            "if": {"properties": {"op": {"const": name}}},
            "then": {"properties": {"attrs": references[kind, "validation"]}},
        }
        for name, kind in sorted(OPERATORS.items())
    ]
    return {"$schema": "https://json-schema.org/draft/2020-12/schema", **top, "$defs": definitions}
