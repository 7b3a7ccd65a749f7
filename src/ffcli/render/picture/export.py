"""A model or a plain DAG as DOT, SVG, PNG, PDF or a web page."""

from __future__ import annotations

import math
import warnings
from collections.abc import Iterator
from typing import Literal, TypedDict, Unpack, get_args

from ffcli.errors import Error, Notice, unknown
from ffcli.ir.graph import Graph
from ffcli.render.picture.graphviz.dot import Direction, Figure, figure_dot, frames_named_on_the_right, width_of
from ffcli.render.picture.graphviz.labels import Labels
from ffcli.render.picture.graphviz.layout import DEFAULT_SECONDS, Graphviz
from ffcli.render.picture.leaves.imported import is_imported, rewritten, with_branches
from ffcli.render.picture.measures import Measure, Metric
from ffcli.render.picture.outline import Outline, outline_of
from ffcli.render.picture.unfolding import unfold, unfoldings
from ffcli.render.picture.view import View
from ffcli.sp import Dag, Decomposition

_MAX_LAID_OUT_TWICE = 150
#: In points, so 3,000 pixels in a PNG.
MAX_WIDTH = 1470
#: A default view that is too wide is laid out again with fewer boxes open, at most this many times in all.
_MAX_TRIALS = 8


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
    return figure_dot(next(_figures(graph, **options)))


def to_svg(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> str:
    """The folded picture as SVG. A layout that takes more than `time_limit` seconds is an `Error`."""
    return _laid_out(_figures(graph, **options), "svg", time_limit).decode()


def to_png(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> bytes:
    """The folded picture as PNG."""
    return _laid_out(_figures(graph, **options), "png", time_limit)


def to_pdf(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> bytes:
    """The folded picture as a PDF of one page, which is just its size."""
    return _laid_out(_figures(graph, **options), "pdf", time_limit)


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
    from ffcli.render.picture.web.page import page

    outline = _outline(graph, expand=expand, fold=True, focus=focus, recognize=recognize)
    _shading(outline, color_by)
    return page(outline, unfold(outline, depth=depth, focus=focus), color_by, title or outline.name)


def _laid_out(figures: Iterator[Figure], kind: Literal["svg", "png", "pdf"], time_limit: float) -> bytes:
    """The first figure that is not too wide, or else the narrowest.

    A small one is first laid out on trial, which also shows which side of each frame has room for its name.
    """
    graphviz = Graphviz(time_limit)
    trials: list[tuple[float, str]] = []
    for figure in figures:
        dot = figure_dot(figure)
        parts = sum(1 for _ in figure.labels.view.parts())
        if figure.direction != "down" or parts > _MAX_LAID_OUT_TWICE:
            trials.append((0, dot))
            break
        layout = graphviz.lay_out(dot, "json0")
        trials.append((width_of(layout), figure_dot(figure, frames_named_on_the_right(layout))))
        if trials[-1][0] <= MAX_WIDTH:
            break
    return graphviz.lay_out(min(trials)[1], kind)


def _figures(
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
) -> Iterator[Figure]:
    """The figure that the options ask for; and, where they leave the view open, ever narrower ones."""
    if direction not in get_args(Direction):
        raise unknown("direction", direction, get_args(Direction))
    outline = _outline(
        graph, expand=expand, fold=not expand, focus=focus, recognize=recognize, decomposition=decomposition
    )
    shading = _shading(outline, color_by)
    # Where nodes are repeated, no edge can say which copy it joins.
    as_tree = tree or (decomposition is not None and decomposition.method == "duplicate")
    fullest_first = unfoldings(outline, depth=depth, focus=focus, expand=expand)[::-1]
    stride = math.ceil(len(fullest_first) / _MAX_TRIALS)
    for unfolding in fullest_first[:1] if as_tree or direction != "down" else fullest_first[::stride]:
        labels = Labels(View(outline, unfolding, whole_names=expand), shading)
        yield Figure(labels, outline.name if title is None else title, legend, direction, as_tree)


def _outline(
    graph: Graph | Dag,
    *,
    expand: bool,
    fold: bool,
    focus: str | None,
    recognize: bool | None,
    decomposition: Decomposition | None = None,
) -> Outline:
    if isinstance(graph, Dag):
        return outline_of(graph, fold=fold, decomposition=decomposition)
    as_layers = is_imported(graph) if recognize is None else recognize
    if decomposition is not None:  # it is of the nodes that the graph has now
        return outline_of(graph, imported=as_layers, expand=expand, fold=fold, decomposition=decomposition)
    if expand:
        opened = with_branches(graph, lambda branch: branch)
        return outline_of(opened, costs_of=graph, imported=as_layers, expand=True, fold=fold)
    if as_layers or is_imported(graph):
        graph = rewritten(graph, recognize=as_layers)
    opened = with_branches(graph, lambda branch: rewritten(branch, recognize=as_layers))
    return outline_of(opened, costs_of=graph, imported=as_layers, unwrap=as_layers and focus is None)


def _shading(outline: Outline, metric: Metric | None) -> Measure | None:
    if metric is None:
        return None
    if outline.measures is None:
        raise Error(f"a plain DAG has no {metric} to be shaded by", hint="leave out --color-by")
    shading = outline.measures.of(metric)
    if shading.assumed:
        warnings.warn(f"shading {shading.proviso}; --dim gives a symbol its value", Notice, 2)
    return shading
