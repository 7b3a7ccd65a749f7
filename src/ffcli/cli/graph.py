"""The commands that print a model as a graph."""

import warnings
from typing import Annotated, Any

import typer

from ffcli.cli.options import command
from ffcli.cli.output import Form, Output, Report
from ffcli.errors import Notice, within
from ffcli.formats.graph_file import to_json
from ffcli.formats.source import Source
from ffcli.ir.graph import Graph

Fold = Annotated[bool, typer.Option(help="Show a run of repeated blocks once.")]


#: How far `--focus` on a node reaches, in edges.
_STEPS = 2


def emit_graph(graph: Graph, report: Report, **view: Any) -> None:
    """Print a graph as a file or as a table. `view` has the table's options."""

    def table() -> object:
        from ffcli.render.graph_table import GraphTable

        return GraphTable(graph, **view)

    report.emit(json=lambda: to_json(graph), table=table)


@command
def infer_shapes(
    source: Source,
    report: Report,
    fold: Fold = True,
    focus: Annotated[
        str | None, typer.Option(metavar="NAME", help="Show one scope, or the nodes around one node or tensor.")
    ] = None,
    depth: Annotated[
        int | None,
        typer.Option(metavar="N", min=0, help="Open N levels of scopes; around a node, follow N edges each way."),
    ] = None,
) -> None:
    """Print the graph with every tensor's shape, parallel shape and mapping."""
    graph, nodes, marked = source.load(), None, None
    if focus is not None:
        from ffcli.analysis import parts

        with within(source.label):
            nodes, marked = parts.focus(graph, focus, _STEPS if depth is None else depth)
    if marked is not None:
        depth = None
    if report.form is Form.JSON and depth is not None:
        warnings.warn("a graph file has every node, so --depth does nothing here; add --format table", Notice, 2)
    if report.form is Form.JSON and nodes is not None:
        from ffcli.rewrite.extract import extract_nodes

        with within(source.label):
            graph = extract_nodes(graph, {node.name for node in nodes})
    emit_graph(graph, report, fold=fold, nodes=nodes, marked=marked, depth=depth)


@command
def export_json(source: Source, output: Output) -> None:
    """Print the model as an ffcli graph file."""
    output.emit("json", lambda: to_json(source.load()))
