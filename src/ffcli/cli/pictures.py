"""The commands that draw a model."""

from collections.abc import Callable
from enum import StrEnum
from typing import Annotated, Any

import typer

from ffcli.analysis.structure import decompose
from ffcli.cli.options import command
from ffcli.cli.output import Output
from ffcli.cli.structure import Method
from ffcli.errors import within
from ffcli.formats.source import Source
from ffcli.formats.structure import load_structure
from ffcli.ir.graph import Graph
from ffcli.render.picture import export
from ffcli.render.picture.layout import DEFAULT_SECONDS, MAX_SECONDS
from ffcli.render.picture.measures import Metric
from ffcli.sp import Dag

_VIEW, _SP = "View", "Series-parallel structure"


class Shading(StrEnum):
    MACS = "macs"
    PARAMETERS = "parameters"
    MEMORY = "memory"
    TIME = "time"


def _flag(name: str, text: str, panel: str = _VIEW, **more: Any) -> Any:
    return typer.Option(name, help=text, rich_help_panel=panel, **more)


Expand = Annotated[bool, _flag("--expand", "Show every node, and fold nothing.")]
Depth = Annotated[int | None, _flag("--depth", "Open N levels of boxes.", metavar="N", min=0)]
Focus = Annotated[str | None, _flag("--focus", "Show one scope, or the box around one node.", metavar="NAME")]
ColorBy = Annotated[
    Shading | None,
    _flag("--color-by", "Shade by macs, parameters, memory or a plan's time.", metavar="COST", case_sensitive=False),
]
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


def _load(source: Source, *, expand: bool) -> Graph | Dag:
    """An ONNX model is simplified, unless every node is to show."""
    with within(source.label):
        as_it_is = expand and source.syntax == "onnx"
    return source.load() if as_it_is else load_structure(source)


def _drawing(kind: str, draw: Callable[..., str | bytes], summary: str) -> Callable[..., None]:
    """The command for one of Graphviz's formats."""

    def run(
        source: Source,
        output: Output,
        expand: Expand = False,
        depth: Depth = None,
        focus: Focus = None,
        color_by: ColorBy = None,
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
            graph = _load(source, expand=expand and not structure)
            with within(source.label):
                result = decompose(graph, method.value if method else None) if structure else None
                view = {"expand": expand, "depth": depth, "focus": focus, "color_by": _metric(color_by)}
                limit = {} if kind == "dot" else {"time_limit": time_limit}
                return draw(graph, decomposition=result, tree=tree, **view, **limit)

        output.emit(kind, make)

    run.__doc__ = summary
    if kind == "dot":  # which is not laid out
        run.__annotations__["time_limit"] = Annotated[float, typer.Option(hidden=True)]
    return command(run)


export_dot = _drawing("dot", export.to_dot, "Print the folded picture in Graphviz's language.")
export_svg = _drawing("svg", export.to_svg, "Draw the model as SVG, with its scopes as boxes and its repeats folded.")
export_png = _drawing("png", export.to_png, "Draw the model as PNG, with its scopes as boxes and its repeats folded.")


@command
def export_html(
    source: Source,
    output: Output,
    expand: Annotated[bool, _flag("--expand", "Give every node a tile, weights and constants too.")] = False,
    depth: Depth = None,
    focus: Annotated[str | None, _flag("--focus", "Start at this scope or node.", metavar="NAME")] = None,
    color_by: ColorBy = None,
) -> None:
    """Make one web page, which works offline, to explore the model in."""

    def make() -> str:
        graph = _load(source, expand=expand)
        with within(source.label):
            return export.to_html(graph, expand=expand, depth=depth, focus=focus, color_by=_metric(color_by))

    output.emit("html", make)
