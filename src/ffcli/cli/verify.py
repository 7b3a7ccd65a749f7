"""The command that checks a model's numbers."""

from contextlib import nullcontext
from enum import StrEnum
from typing import Annotated

import typer

from ffcli.cli.options import check_standard_input, command
from ffcli.cli.output import Report
from ffcli.errors import within
from ffcli.formats.pair import load_pair
from ffcli.formats.source import Source
from ffcli.formats.verdicts import numpy_json, torch_json
from ffcli.ir.graph import Graph


class Backend(StrEnum):
    """The values of `--backend`."""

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
    weights: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Take weights by name from this ONNX, .pt2 or safetensors file."),
    ] = None,
    random_weights: Annotated[
        bool, typer.Option("--random-weights", help="Draw every weight from the seed, and ignore stored ones.")
    ] = False,
    dropout: Annotated[bool, typer.Option(help="Draw dropout masks, the same for both models.")] = True,
    seed: Annotated[int, typer.Option(metavar="N", help="Draw other values.")] = 0,
    backend: Annotated[Backend, typer.Option(case_sensitive=False, help="What runs the pieces.")] = Backend.NUMPY,
    timeout: Annotated[int, typer.Option(metavar="SECONDS", min=1, help="When to end PyTorch's processes.")] = 600,
) -> None:
    """Run a model whole and piece by piece, and compare. Exits 1 if the numbers differ, and 3 if it cannot run."""
    from ffcli.render.verdict_table import numpy_table
    from ffcli.run import verify as checking
    from ffcli.run.inputs.supply import without_weights

    check_standard_input(source, "--against", against)
    if weights is not None and random_weights:
        raise typer.BadParameter("it cannot be used with --weights", param_hint="--random-weights")
    graphs = [source.load()] if against is None else load_pair(source, against)
    if weights is not None:
        graphs = _with_weights(graphs, weights)
    if random_weights:
        graphs = list(map(without_weights, graphs))
    if backend is Backend.NUMPY or against is not None:
        with within(source.label) if against is None else nullcontext():
            verdict = checking.verify(*graphs, seed=seed, dropout=dropout)
        if backend is Backend.NUMPY or not verdict.ok:
            report.emit(json=lambda: numpy_json(verdict), table=lambda: numpy_table(verdict))
        with within(source.label):
            verdict.check()
    if backend is Backend.TORCH:
        _on_torch(graphs[0], source.label, report, seed, timeout)


def _with_weights(graphs: list[Graph], file: str) -> list[Graph]:
    """The file's values go to each model that lacks some. If neither does, they replace the first model's."""
    from ffcli.formats.weights import with_weights
    from ffcli.run.inputs.supply import has_value, sources

    def lacks_values(graph: Graph) -> bool:
        return any(graph.producers[name].op.name != "input" and not has_value(graph, name) for name in sources(graph))

    lacking = list(map(lacks_values, graphs))
    if not any(lacking):
        lacking[0] = True
    return [with_weights(graph, file) if lacks else graph for graph, lacks in zip(graphs, lacking, strict=True)]


def _on_torch(graph: Graph, label: str, report: Report, seed: int, timeout: int) -> None:
    from ffcli.render.verdict_table import torch_table
    from ffcli.run.pytorch.verification.verify import verify_on_torch

    with within(label):
        verdict = verify_on_torch(graph, seed=seed, timeout=timeout)
    if verdict is not None:
        report.emit(json=lambda: torch_json(verdict), table=lambda: torch_table(verdict))
        with within(label):
            verdict.check()
