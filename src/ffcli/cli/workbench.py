"""The commands that cut a part out of a model, and compare two models' structure."""

from typing import Annotated

import typer

from ffcli.cli.graph import Fold, emit_graph
from ffcli.cli.options import check_standard_input, command
from ffcli.cli.output import Report
from ffcli.errors import within
from ffcli.formats.json_layout import layout_json
from ffcli.formats.pair import load_pair
from ffcli.formats.source import Source


@command
def extract(
    source: Source,
    report: Report,
    inputs: Annotated[
        list[str] | None, typer.Option("--from", metavar="TENSOR", help="Make this tensor an input. Repeats.")
    ] = None,
    outputs: Annotated[
        list[str] | None, typer.Option("--to", metavar="TENSOR", help="Make this tensor an output. Repeats.")
    ] = None,
    scope: Annotated[
        list[str] | None, typer.Option("--scope", metavar="SCOPE", help="Keep the nodes of this scope. Repeats.")
    ] = None,
) -> None:
    """Print a part of the model as a graph of its own."""
    from ffcli.rewrite import extract as cutting

    if not (inputs or outputs or scope):
        raise typer.BadParameter("name a part with --from, --to or --scope")
    graph = source.load()
    with within(source.label):
        part = cutting.extract(graph, inputs=inputs or (), outputs=outputs or (), scope=scope or ())
    emit_graph(part, report)


@command
def diff(
    source: Source,
    report: Report,
    old: Annotated[str, typer.Argument(metavar="OLD", help="The earlier model, of any kind.", show_default=False)],
    fold: Fold = True,
) -> None:
    """List the nodes that MODEL adds to OLD, removes or changes. Exits 1 if there are any."""
    from ffcli.analysis.difference import difference
    from ffcli.formats.diff_file import diff_document

    def table() -> object:
        from ffcli.render.diff_table import diff_table

        return diff_table(found, fold=fold)

    check_standard_input(source, "OLD", old)
    found = difference(*reversed(load_pair(source, old)))
    report.emit(json=lambda: layout_json(diff_document(found)), table=table)
    if found:
        raise typer.Exit(1)
