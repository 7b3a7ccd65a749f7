"""The command that stands in for FlexFlow's tool of the same name."""

from typing import Annotated

import typer

from ffcli.cli.options import command
from ffcli.cli.output import Output
from ffcli.errors import within
from ffcli.formats.source import Source
from ffcli.formats.structure import load_simplified


@command
def export_model_arch(
    source: Source,
    output: Output,
    sp_decomposition: Annotated[
        bool, typer.Option("--sp-decomposition", help="Add the series-parallel tree to the JSON.")
    ] = False,
    dot: Annotated[bool, typer.Option("--dot", help="Print the graph in DOT, in place of JSON.")] = False,
    preprocessed_dot: Annotated[
        bool,
        typer.Option("--preprocessed-dot", help="Print DOT with the sources put first, and no implied edges."),
    ] = False,
) -> None:
    """Print the model as FlexFlow's export-model-arch does: V1 JSON, or DOT."""

    def drawing() -> str:
        from ffcli.render import flat_dot

        return (flat_dot.flat_dot if dot else flat_dot.preprocessed_dot)(load_simplified(source))

    def v1() -> str:
        from ffcli.formats.v1.writer import to_v1

        graph = load_simplified(source)
        with within(source.label):
            return to_v1(graph, sp_decomposition=sp_decomposition)

    if dot or preprocessed_dot:
        output.emit("dot", drawing)
    else:
        output.emit("json", v1)
