"""The commands that draw a model."""

from collections.abc import Callable
from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ffcli.analysis.structure import decompose
from ffcli.cli.options import command
from ffcli.cli.output import Output
from ffcli.cli.structure import Method
from ffcli.errors import within
from ffcli.formats.source import Source
from ffcli.formats.structure import load_dag, load_structure
from ffcli.ir.graph import Graph
from ffcli.render.picture import export
from ffcli.render.picture.graphviz.layout import DEFAULT_SECONDS, MAX_SECONDS
from ffcli.render.picture.measures import Metric
from ffcli.sp import Dag

_VIEW, _FIGURE, _SP = "View", "Figure", "Series-parallel structure"
#: Names of files and folders that say nothing of the model, as in `Kokoro/onnx/model_quantized.onnx`.
_GENERIC_NAMES = ("model", "onnx", "export", "exported")


class Shading(StrEnum):
    """The values of --color-by."""

    MACS = "macs"
    PARAMETERS = "parameters"
    MEMORY = "memory"
    TIME = "time"


class Flow(StrEnum):
    """The values of --direction."""

    DOWN = "down"
    RIGHT = "right"


def _flag(name: str, text: str, panel: str = _VIEW, **more: Any) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel, **more)


Expand = Annotated[bool, _flag("--expand", "Show every node, and fold nothing.")]
Depth = Annotated[int | None, _flag("--depth", "Open N levels of boxes.", metavar="N", min=0)]
Focus = Annotated[str | None, _flag("--focus", "Show one scope, or the box around one node.", metavar="NAME")]
ColorBy = Annotated[
    Shading | None,
    _flag("--color-by", "Shade by macs, parameters, memory or a plan's time.", metavar="COST", case_sensitive=False),
]
Recognize = Annotated[
    bool | None,
    _flag(
        "--recognize/--no-recognize",
        "Draw layers in place of an exporter's primitives. By default, for ONNX and PyTorch models.",
        show_default=False,
    ),
]
Title = Annotated[str | None, _flag("--title", 'The heading; "" for none.', _FIGURE, metavar="TEXT")]
NoLegend = Annotated[bool, _flag("--no-legend", "Leave the legend out.", _FIGURE)]
Direction = Annotated[Flow, _flag("--direction", "The way that data flows.", _FIGURE, case_sensitive=False)]
Nested = Annotated[bool, _flag("--sp-decomposition", "Draw it as nested boxes, in place of the scopes.", _SP)]
AsTree = Annotated[bool, _flag("--tree", "Draw it as a tree.", _SP)]
SpMethod = Annotated[
    Method | None, _flag("--method", "One of sp-decompose's methods.", _SP, metavar="METHOD", case_sensitive=False)
]
TimeLimit = Annotated[
    float, typer.Option(metavar="SECONDS", min=0.001, max=MAX_SECONDS, help="Stop a layout that takes longer.")
]


def _metric(shading: Shading | None) -> Metric | None:
    return shading.value if shading else None


def _load(source: Source) -> Graph | Dag:
    dag = load_dag(source)
    return source.load() if dag is None else dag


def _file_title(source: Source, graph: Graph | Dag) -> str | None:
    """The name of a file whose model has none of its own, or only an exporter's, such as `torch_jit`."""
    with within(source.label):
        has_a_name = source.syntax is None or (source.syntax == "json" and isinstance(graph, Graph))
    if has_a_name or source.model == "-":
        return None
    path = Path(source.model)
    if path.stem.partition("_")[0].lower() not in _GENERIC_NAMES:
        return path.stem
    folders = [folder for folder in path.parent.parts if folder.lower() not in (*_GENERIC_NAMES, "..", path.anchor)]
    return f"{folders[-1]}/{path.stem}" if folders else path.stem


def _drawing(kind: str, draw: Callable[..., str | bytes], summary: str) -> Callable[..., None]:
    """The command for one of Graphviz's formats."""

    def run(
        source: Source,
        output: Output,
        expand: Expand = False,
        depth: Depth = None,
        focus: Focus = None,
        color_by: ColorBy = None,
        recognize: Recognize = None,
        title: Title = None,
        no_legend: NoLegend = False,
        direction: Direction = Flow.DOWN,
        nested: Nested = False,
        tree: AsTree = False,
        method: SpMethod = None,
        time_limit: TimeLimit = DEFAULT_SECONDS,
    ) -> None:
        if expand and depth is not None:
            raise typer.BadParameter("--expand opens every level, so give only one of the two", param_hint="--depth")
        structure = nested or tree or method is not None

        def make() -> str | bytes:
            # The tree that is drawn is the one that sp-decompose prints, which is of the simplified model.
            graph = load_structure(source) if structure else _load(source)
            options: export.DrawingOptions = {
                "expand": expand,
                "depth": depth,
                "focus": focus,
                "color_by": _metric(color_by),
                "recognize": recognize,
                "title": _file_title(source, graph) if title is None else title,
                "legend": not no_legend,
                "direction": direction.value,
                "tree": tree,
            }
            with within(source.label):
                if structure:
                    options["decomposition"] = decompose(graph, method.value if method else None)
                return draw(graph, **options) if kind == "dot" else draw(graph, time_limit=time_limit, **options)

        output.emit(kind, make)

    run.__doc__ = summary
    if kind == "dot":  # which is not laid out
        run.__annotations__["time_limit"] = Annotated[float, typer.Option(hidden=True)]
    return command(run)


export_dot = _drawing("dot", export.to_dot, "Print the folded picture in Graphviz's language.")
export_svg = _drawing("svg", export.to_svg, "Draw the model as SVG, with its scopes as boxes and its repeats folded.")
export_png = _drawing("png", export.to_png, "Draw the model as PNG, with its scopes as boxes and its repeats folded.")
export_pdf = _drawing("pdf", export.to_pdf, "Draw the model as a PDF of one page, for a paper or a slide.")


@command
def export_html(
    source: Source,
    output: Output,
    expand: Annotated[bool, _flag("--expand", "Give every node a tile, weights and constants too.")] = False,
    depth: Depth = None,
    focus: Annotated[str | None, _flag("--focus", "Start at this scope or node.", metavar="NAME")] = None,
    color_by: ColorBy = None,
    recognize: Recognize = None,
    title: Annotated[str | None, _flag("--title", "The heading.", metavar="TEXT")] = None,
) -> None:
    """Make one web page, which works offline, to explore the model in."""

    def make() -> str:
        graph = _load(source)
        name = title or _file_title(source, graph)
        with within(source.label):
            return export.to_html(
                graph,
                expand=expand,
                depth=depth,
                focus=focus,
                color_by=_metric(color_by),
                recognize=recognize,
                title=name,
            )

    output.emit("html", make)
