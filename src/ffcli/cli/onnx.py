"""The command that writes an ONNX model back with its shapes."""

import warnings
from pathlib import Path

from ffcli.cli.options import command
from ffcli.cli.output import Output
from ffcli.errors import Error, Notice, within
from ffcli.formats.source import Source
from ffcli.text import listing, quote


@command
def export_onnx(source: Source, output: Output) -> None:
    """Print the same ONNX model, with every shape filled in."""
    output.emit("onnx", lambda: _annotated(source, output.path))


def _annotated(source: Source, path: Path | None) -> bytes:
    from ffcli.formats.onnx.writer import external_files, with_shapes

    with within(source.label):
        if source.syntax != "onnx":
            raise Error("export-onnx fills in the shapes of an ONNX file, and this is not one", hint="try export-json")
    graph = source.load()
    moves = path and source.model != "-" and path.parent.resolve() != Path(source.model).parent.resolve()
    if moves and (files := external_files(source.data)):
        advice = f"copy or link {listing(map(quote, files))} beside {path}"
        warnings.warn(
            f"the model's weights are in external data, which is looked for in its folder: {advice}", Notice, 2
        )
    return with_shapes(source.data, graph)
