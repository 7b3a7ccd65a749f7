"""The commands that list the built-in models and the operators, and print the graph file's schema."""

import json
from typing import Annotated, Any

import typer

from ffcli.builder.builtin import built_in_models
from ffcli.cli.options import command
from ffcli.cli.output import Output, Report
from ffcli.errors import unknown
from ffcli.formats.catalogue import describe_model, describe_operator
from ffcli.formats.graph_schema import graph_schema
from ffcli.formats.json_layout import layout_json
from ffcli.ir.op import OPERATORS, find_operator

_Names = Annotated[list[str] | None, typer.Argument(metavar="[NAME]...", help="Only these.", show_default=False)]


@command
def list_models(report: Report, names: _Names = None) -> None:
    """List the built-in models, with the keys that --set changes."""
    for name in names or ():
        if name not in built_in_models():
            raise unknown("model", name, built_in_models())
    _emit(report, "models", [describe_model(name) for name in names or built_in_models()])


@command
def list_ops(report: Report, names: _Names = None) -> None:
    """List the operators, with their operands, weights and attributes."""
    kinds = [find_operator(name) for name in names or sorted(OPERATORS)]
    _emit(report, "operators", [describe_operator(kind) for kind in kinds])


@command
def schema(output: Output) -> None:
    """Print the JSON Schema of the graph file."""
    output.emit("json", lambda: json.dumps(graph_schema(), indent=2) + "\n")


def _emit(report: Report, key: str, entries: list[dict[str, Any]]) -> None:
    def table() -> object:
        from ffcli.render.catalogue_table import catalogue_table

        return catalogue_table(entries)

    report.emit(json=lambda: layout_json({key: entries}), table=table)
