"""The command that writes a model as ONNX."""

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ffcli.cli.options import command
from ffcli.cli.output import Output, check_extension, write
from ffcli.errors import Error, Notice, cause_of, within
from ffcli.formats.source import Source
from ffcli.text import listing, quote

if TYPE_CHECKING:
    from ffcli.formats.onnx.export import Exported


@command
def export_onnx(
    source: Source,
    output: Output,
    weights: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Take the weights' values, by name, from ONNX, .pt2 or safetensors."),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Draw the weights that have no values, as verify does.")
    ] = False,
    opset: Annotated[
        int | None, typer.Option(metavar="N", help="By default an ONNX model's own, and otherwise 20.")
    ] = None,
    external_data: Annotated[
        bool, typer.Option("--external-data", help="Put the weights in FILE.data beside -o FILE, as past 2 GB.")
    ] = False,
) -> None:
    """Write the model as ONNX, with its weights. An ONNX file stays the same model, with every shape filled in."""
    from ffcli.formats.onnx.export import export

    path = output.path
    check_extension(path, "onnx")
    graph = source.load()
    if path:
        _spare_weights(source, weights, path)
    anew = weights or random_weights or external_data or opset not in (None, graph.metadata.get("opset"))
    if source.syntax == "onnx" and not anew and not source.values:
        from ffcli.formats.onnx.writer import with_shapes

        _warn_of_distant_weights(source, path)
        write(with_shapes(source.data, graph), path)
        return
    with within(source.label):
        exported = export(graph, weights=weights, opset=opset, random_weights=random_weights)
        data = exported.to_bytes() if exported.fits_one_file and not external_data else None
    if data is not None:
        write(data, path)
    elif path is None or (path.exists() and not path.is_file()):
        raise Error("the weights go in a file beside the model, as they must past 2 GB", hint="name the model with -o")
    else:
        _spare_weights(source, weights, path, _data_path(path))
        _write_with_data(exported, path)


def _data_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.data")


def _write_with_data(exported: "Exported", path: Path) -> None:
    """Neither file is touched until all of the data has been written."""
    final = _data_path(path)
    draft = path.with_name(f".ffcli-{os.urandom(6).hex()}.tmp")
    try:
        if final.is_dir():
            raise Error(f"{final}: cannot write: it is a folder")
        with draft.open("xb") as data:
            model = exported.with_external_data(data, final.name)
            data.flush()
            os.fsync(data.fileno())
        write(model, path)
        draft.replace(final)
    except (OSError, UnicodeEncodeError) as error:
        raise Error(f"{final}: cannot write: {cause_of(error)}") from None
    finally:
        with suppress(OSError):
            draft.unlink()


def _spare_weights(source: Source, weights: str | None, output: Path, written: Path | None = None) -> None:
    """Refuse to write over the file that another model keeps its weights in.

    The names of such files are only compared, and never looked up: they may lead out of the model's folder.
    """
    from ffcli.formats.onnx.writer import external_files

    models = []
    if source.syntax == "onnx":
        models.append((output if source.model == "-" else Path(source.model), external_files(source.data)))
    if weights is not None and weights != "-":
        models.append((Path(weights), _external_files_of(Source(Path(weights)))))
    target = written or output
    targets = {os.path.realpath(target), str(Path(os.path.realpath(target.parent), target.name))}
    for model, files in models:
        if written and source.model != "-" and os.path.realpath(model) == os.path.realpath(output):
            continue  # the model is replaced along with its data
        folders = [model.parent] if written or weights else [model.parent, output.parent]
        kept = {os.path.normpath(Path(os.path.realpath(folder), name)) for folder in folders for name in files}
        if kept & targets:
            raise Error(f"{target}: this is where the model's weights are kept", hint="give -o another name")


def _external_files_of(weights: Source) -> list[str]:
    from ffcli.formats.onnx.writer import external_files

    with suppress(Error):  # reading the weights will say what is wrong with the file
        if weights.syntax == "onnx":
            return external_files(weights.data)
    return []


def _warn_of_distant_weights(source: Source, output: Path | None) -> None:
    from ffcli.formats.onnx.writer import external_files

    if output is None or source.model == "-":
        return
    files = external_files(source.data)
    if files and os.path.realpath(Path(source.model).parent) != os.path.realpath(output.parent):
        advice = f"copy or link {listing(map(quote, files))} beside {output}"
        warnings.warn(
            f"the model's weights are in external data, which is looked for in its folder: {advice}", Notice, 2
        )
