"""The commands that print a model as a graph."""

from typing import Annotated

import typer

from ffcli.cli.options import command
from ffcli.cli.output import Output, Report
from ffcli.formats.graph_file import to_json
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph

Fold = Annotated[bool, typer.Option(help="Show a run of repeated blocks once.")]


def emit_graph(graph: Graph, report: Report, *, fold: bool = True) -> None:
    def table() -> object:
        from ffcli.render.graph_table import graph_table

        return graph_table(graph, fold=fold)

    report.emit(json=lambda: to_json(graph), table=table)


@command
def infer_shapes(source: Source, report: Report, fold: Fold = True) -> None:
    """Print the graph with every tensor's shape, parallel shape and mapping."""
    emit_graph(source.load(), report, fold=fold)


@command
def export_json(source: Source, output: Output) -> None:
    """Print the model as an ffcli graph file."""
    output.emit("json", lambda: to_json(source.load()))
