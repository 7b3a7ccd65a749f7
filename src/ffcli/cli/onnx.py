"""The command that writes an ONNX model back with its shapes."""

import os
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
    if path and (files := external_files(source.data)):
        _mind_weights(files, path if source.model == "-" else Path(source.model), path)
    return with_shapes(source.data, graph)


def _mind_weights(files: list[str], model: Path, output: Path) -> None:
    """The names in `files` are only compared, and never looked up: they may lead out of the model's folder."""
    before, after = (os.path.realpath(path.parent) for path in (model, output))
    weights = {os.path.normpath(Path(folder, name)) for folder in (before, after) for name in files}
    if weights & {os.path.realpath(output), str(Path(after, output.name))}:
        raise Error(f"{output}: this is where the model's weights are kept", hint="give -o another name")
    if before != after:
        advice = f"copy or link {listing(map(quote, files))} beside {output}"
        warnings.warn(
            f"the model's weights are in external data, which is looked for in its folder: {advice}", Notice, 2
        )
