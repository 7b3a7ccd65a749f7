"""The command that checks a model's numbers."""

from contextlib import nullcontext
from dataclasses import replace
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ffcli.builder.binding import bind
from ffcli.builder.config import NoSuchSetting
from ffcli.cli.options import Report, command
from ffcli.errors import Error, listing, unknown, within
from ffcli.formats.source import Source
from ffcli.formats.verdicts import numpy_json, torch_json
from ffcli.ir.graph import Graph

if TYPE_CHECKING:
    from ffcli.run.verify import Verdict


class Backend(StrEnum):
    NUMPY = "numpy"
    TORCH = "torch"


@command
def verify(
    source: Source,
    report: Report,
    against: Annotated[
        str | None,
        typer.Option(metavar="MODEL", help="Compare with this model, by the names of inputs, weights and outputs."),
    ] = None,
    seed: Annotated[int, typer.Option(metavar="N", help="Draw other values.")] = 0,
    backend: Annotated[Backend, typer.Option(case_sensitive=False, help="What runs the pieces.")] = Backend.NUMPY,
    timeout: Annotated[int, typer.Option(metavar="SECONDS", min=1, help="When to end PyTorch's processes.")] = 600,
) -> None:
    """Run a model whole and piece by piece, and compare. Exits 1 if the numbers differ, and 3 if it cannot run."""
    from ffcli.run import verify as checking

    if against == source.model == "-":
        raise typer.BadParameter("only one of the two models can be standard input", param_hint="--against")
    graphs = [source.load()] if against is None else _load_both(source, against)
    if backend is Backend.NUMPY or against is not None:
        with within(source.label) if against is None else nullcontext():
            verdict = checking.verify(*graphs, seed=seed)
        if backend is Backend.NUMPY or not verdict.ok:
            report.emit(json=lambda: numpy_json(verdict), table=lambda: _table(verdict))
        with within(source.label):
            verdict.check()
    if backend is Backend.TORCH:
        _on_torch(graphs[0], source.label, report, seed, timeout)


def _on_torch(graph: Graph, label: str, report: Report, seed: int, timeout: int) -> None:
    from ffcli.render.torch_table import torch_table
    from ffcli.run.pytorch.verify import verify_on_torch

    with within(label):
        verdict = verify_on_torch(graph, seed=seed, timeout=timeout)
    if verdict is not None:
        report.emit(json=lambda: torch_json(verdict), table=lambda: torch_table(verdict))
        with within(label):
            verdict.check()


def _load_both(source: Source, against: str) -> list[Graph]:
    """Two models, each with those of the options that it has a use for."""
    sources = [Source(model, strict=source.strict) for model in (source.model, against)]
    loaded = [_configured(each, source) for each in sources]
    if source.input_shapes and not any(each.syntax == "onnx" for each in sources):
        raise Error("--input-shape is for ONNX files", hint="use --dim or --set for other models")
    for key in source.settings:
        if all(key in refused for _, refused in loaded):
            raise min((refused[key] for _, refused in loaded), key=lambda error: "unknown" not in error.cause)
    symbols = list(dict.fromkeys(name for graph, _ in loaded for name in graph.symbols))
    for name in source.dims:
        if name not in symbols:
            hint = f"the models have {listing(symbols)}" if symbols else "neither model has a symbolic size"
            raise unknown("symbol", name, symbols, hint=hint)
    graphs = []
    for each, (graph, _) in zip(sources, loaded, strict=True):
        with within(each.label):
            graphs.append(bind(graph, {name: size for name, size in source.dims.items() if name in graph.symbols}))
    return graphs


def _configured(source: Source, options: Source) -> tuple[Graph, dict[str, NoSuchSetting]]:
    """A model with the settings that it has keys for, and its complaint about each of the others."""
    with within(source.label):
        shapes = options.input_shapes if source.syntax == "onnx" else {}
    refused: dict[str, NoSuchSetting] = {}
    while True:
        settings = {key: value for key, value in options.settings.items() if key not in refused}
        attempt = replace(source, settings=settings, input_shapes=shapes)
        vars(attempt).update(vars(source) | vars(attempt))  # standard input can be read only once
        try:
            return attempt.load(), refused
        except NoSuchSetting as error:
            refused |= dict.fromkeys(error.keys, error)


def _table(verdict: "Verdict") -> Any:
    from rich.console import Group

    from ffcli.render.terminal import Columns, printable

    checks = [(f"output {c.tensor}", "the reference", c) for c in verdict.outputs]
    if verdict.pieces:
        worst = max(verdict.pieces, key=lambda c: (c.difference is not None, c.error or 0))
        count = f"{len(verdict.pieces):,} tensor{'s' * (len(verdict.pieces) > 1)} in pieces"
        checks.insert(0, (f"{worst.tensor} in pieces" if worst.difference else count, "the whole run", worst))
    rows = [
        (
            what,
            other,
            "" if c.error is None else f"{c.error:.2g}",
            f"{c.tolerance:.2g}",
            "differs" if c.difference else "ok",
        )
        for what, other, c in checks
    ]
    table = Columns(("checked", "against", "error", "tolerance", "result"), rows, right=("error", "tolerance"))
    nothing = "The model runs, and its shapes hold. It has no tensor in pieces; --against compares it with another."
    values = ", ".join(f"{name}={size}" for name, size in (*verdict.dims.items(), ("seed", verdict.seed)))
    return Group(table if rows else nothing, printable(f"with {values}"))
