"""The command that prints a series-parallel decomposition."""

from enum import StrEnum
from typing import Annotated, cast

import typer

from ffcli import sp
from ffcli.analysis.structure import decompose
from ffcli.cli.options import command
from ffcli.cli.output import Report
from ffcli.errors import within
from ffcli.formats.source import Source
from ffcli.formats.sp_result import write_sp_result
from ffcli.formats.structure import load_structure


class Method(StrEnum):
    """The values of `--method`."""

    EXACT = "exact"
    SOURCES_FIRST = "sources-first"
    SYNCHRONIZE = "synchronize"
    DUPLICATE = "duplicate"


class Side(StrEnum):
    """Which way a binary tree leans."""

    LEFT = "left"
    RIGHT = "right"


@command
def sp_decompose(
    source: Source,
    report: Report,
    method: Annotated[
        Method | None,
        typer.Option(case_sensitive=False, help="By default, the first of the first three that applies."),
    ] = None,
    binary: Annotated[
        Side | None, typer.Option(case_sensitive=False, help="Print a binary tree, nested to this side.")
    ] = None,
) -> None:
    """Print the series-parallel tree of a model, or of a plain DAG (node-link JSON or GraphML)."""
    graph = load_structure(source)
    with within(source.label):
        result = decompose(graph, method.value if method else None)
    side = cast("sp.Associativity | None", binary and binary.value)

    def table() -> object:
        from ffcli.render.sp_tree import SpTree

        return SpTree(graph, result, side)

    report.emit(json=lambda: write_sp_result(result, side), table=table)
