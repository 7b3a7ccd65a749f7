"""A model or a plain DAG as DOT, SVG, PNG, PDF or a web page."""

from __future__ import annotations

import warnings
from typing import Literal, TypedDict, Unpack, get_args

from ffcli.errors import Error, Notice, unknown
from ffcli.ir.graph import Graph
from ffcli.render.picture.choice import choose
from ffcli.render.picture.dot import Direction, Figure, figure_dot, struck_frames
from ffcli.render.picture.labels import Labels
from ffcli.render.picture.layout import DEFAULT_SECONDS, Graphviz
from ffcli.render.picture.measures import Measure, Metric
from ffcli.render.picture.outline import Outline, outline_of
from ffcli.render.picture.view import View
from ffcli.sp import Dag, Decomposition

_MAX_LAID_OUT_TWICE = 150


class DrawingOptions(TypedDict, total=False):
    """What a picture shows, as the flags of the same names choose it."""

    expand: bool
    depth: int | None
    focus: str | None
    color_by: Metric | None
    #: Whether to find layers in an exporter's primitives. By default, only in a model that was imported.
    recognize: bool | None
    #: In place of the model's name. An empty one leaves the picture with none.
    title: str | None
    legend: bool
    direction: Direction
    #: Its compositions take the place of the scopes, as nested boxes or as a `tree`.
    decomposition: Decomposition | None
    tree: bool


def to_dot(graph: Graph | Dag, **options: Unpack[DrawingOptions]) -> str:
    """The folded picture in Graphviz's language."""
    return figure_dot(_figure(graph, **options))


def to_svg(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> str:
    """The folded picture as SVG. A layout that takes more than `time_limit` seconds is an `Error`."""
    return _laid_out(_figure(graph, **options), "svg", time_limit).decode()


def to_png(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> bytes:
    """The folded picture as PNG."""
    return _laid_out(_figure(graph, **options), "png", time_limit)


def to_pdf(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> bytes:
    """The folded picture as a PDF of one page, which is just its size."""
    return _laid_out(_figure(graph, **options), "pdf", time_limit)


def to_html(
    graph: Graph | Dag,
    *,
    expand: bool = False,
    depth: int | None = None,
    focus: str | None = None,
    color_by: Metric | None = None,
    recognize: bool | None = None,
    title: str | None = None,
) -> str:
    """One page that works offline. With `expand` every node has a tile; the other options choose how it starts."""
    from ffcli.render.picture.page import page

    graph, imported = _prepared(graph, recognize, rewrite=not expand)
    outline = outline_of(graph, imported=imported, expand=expand)
    _shading(outline, color_by)
    return page(outline, choose(outline, depth=depth, focus=focus), color_by, title or outline.name)


def _laid_out(figure: Figure, kind: Literal["svg", "png", "pdf"], time_limit: float) -> bytes:
    """A small picture is laid out twice: once to see which side of each frame has room for its name."""
    dot = figure_dot(figure)
    graphviz = Graphviz(time_limit)
    parts = sum(1 for _ in figure.labels.view.parts())
    if figure.direction == "down" and parts <= _MAX_LAID_OUT_TWICE and "subgraph cluster" in dot:
        dot = figure_dot(figure, struck_frames(graphviz.lay_out(dot, "json0")))
    return graphviz.lay_out(dot, kind)


def _figure(
    graph: Graph | Dag,
    *,
    expand: bool = False,
    depth: int | None = None,
    focus: str | None = None,
    color_by: Metric | None = None,
    recognize: bool | None = None,
    title: str | None = None,
    legend: bool = True,
    direction: Direction = "down",
    decomposition: Decomposition | None = None,
    tree: bool = False,
) -> Figure:
    if direction not in get_args(Direction):
        raise unknown("direction", direction, get_args(Direction))
    # A decomposition is of the nodes that the graph has now, so those must stay.
    graph, imported = _prepared(graph, recognize, rewrite=not expand and decomposition is None)
    outline = outline_of(graph, imported=imported, expand=expand, fold=not expand, decomposition=decomposition)
    shading = _shading(outline, color_by)
    view = View(outline, choose(outline, depth=depth, focus=focus, expand=expand), whole_names=expand)
    # Where nodes are repeated, no edge can say which copy it joins.
    as_tree = tree or (decomposition is not None and decomposition.method == "duplicate")
    return Figure(Labels(view, shading), outline.name if title is None else title, legend, direction, as_tree)


def _prepared(graph: Graph | Dag, recognize: bool | None, *, rewrite: bool) -> tuple[Graph | Dag, bool]:
    """The graph to draw, and whether its nodes are to be joined into layers as an exporter's are."""
    if isinstance(graph, Dag):
        return graph, False
    # Only a graph that was read from ONNX or from PyTorch comes with values, or with a file's notes on itself.
    is_imported = bool(graph.metadata or graph.values)
    recognize = is_imported if recognize is None else recognize
    # A plan's nodes are what was priced, and an error is best seen among the nodes that the file has.
    must_stay = graph.plan is not None or any(node.op.family == "parallel" or node.error for node in graph.nodes)
    if rewrite and not must_stay and (recognize or is_imported):
        from ffcli.rewrite.simplify import tidy
        from ffcli.rewrite.substitute import substitute

        graph = substitute(graph, "recognize") if recognize else tidy(graph)
    return graph, recognize


def _shading(outline: Outline, metric: Metric | None) -> Measure | None:
    if metric is None:
        return None
    if outline.measures is None:
        raise Error(f"a plain DAG has no {metric} to be shaded by", hint="leave out --color-by")
    shading = outline.measures.of(metric)
    if shading.assumed:
        warnings.warn(f"shading {shading.proviso}; --dim gives a symbol its value", Notice, 2)
    return shading
