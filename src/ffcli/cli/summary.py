"""The command that counts a model's parameters, work and bytes."""

from typing import Annotated

import typer

from ffcli.analysis.breakdown import By, breakdown
from ffcli.analysis.summary import summarize
from ffcli.cli.graph import Fold
from ffcli.cli.options import command
from ffcli.cli.output import Report
from ffcli.errors import within
from ffcli.formats.source import Source
from ffcli.formats.summary_file import summary_json


@command
def summary(
    source: Source,
    report: Report,
    by: Annotated[By, typer.Option(case_sensitive=False, help="What a row is.")] = By.SCOPE,
    depth: Annotated[int | None, typer.Option(min=0, metavar="N", help="Show only N levels of rows.")] = None,
    fold: Fold = True,
) -> None:
    """Count parameters, multiply-accumulates, and the bytes of weights and activations."""
    graph = source.load()
    with within(source.label):
        counted = summarize(graph)
        rows = [row for row in breakdown(counted, by, fold=fold) if depth is None or row.level < depth]

    def table() -> object:
        from ffcli.render.summary_table import summary_table

        return summary_table(counted, by, rows)

    report.emit(json=lambda: summary_json(counted, by, rows), table=table)
