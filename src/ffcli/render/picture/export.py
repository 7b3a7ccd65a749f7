"""A model or a plain DAG as DOT, SVG, PNG or a web page."""

from __future__ import annotations

import warnings
from typing import Literal, TypedDict, Unpack

from ffcli.errors import Error, Notice
from ffcli.ir.graph import Graph
from ffcli.render.picture.choice import choose
from ffcli.render.picture.dot import nested_dot, tree_dot
from ffcli.render.picture.headroom import struck_frames
from ffcli.render.picture.layout import DEFAULT_SECONDS, Graphviz
from ffcli.render.picture.measures import Measure, Measures, Metric
from ffcli.render.picture.outline import outline_of
from ffcli.render.picture.tiles import Tiles
from ffcli.render.picture.view import View
from ffcli.sp import Dag, Decomposition

_MAX_LAID_OUT_TWICE = 150


class DrawingOptions(TypedDict, total=False):
    """What a picture shows, as the flags of the same names choose it."""

    expand: bool
    depth: int | None
    focus: str | None
    color_by: Metric | None
    #: Its compositions take the place of the scopes, as nested boxes or as a `tree`.
    decomposition: Decomposition | None
    tree: bool


def to_dot(graph: Graph | Dag, **options: Unpack[DrawingOptions]) -> str:
    """The folded picture in Graphviz's language."""
    tiles, as_tree = _tiles(graph, **options)
    return tree_dot(tiles) if as_tree else nested_dot(tiles)


def to_svg(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> str:
    """The folded picture as SVG. A layout that takes more than `time_limit` seconds is an `Error`."""
    return _laid_out(*_tiles(graph, **options), "svg", time_limit).decode()


def to_png(graph: Graph | Dag, *, time_limit: float = DEFAULT_SECONDS, **options: Unpack[DrawingOptions]) -> bytes:
    """The folded picture as PNG."""
    return _laid_out(*_tiles(graph, **options), "png", time_limit)


def to_html(
    graph: Graph | Dag,
    *,
    expand: bool = False,
    depth: int | None = None,
    focus: str | None = None,
    color_by: Metric | None = None,
) -> str:
    """One page that works offline. With `expand` every node has a tile; the other options choose how it starts."""
    from ffcli.render.picture.page import page

    _shading(graph, color_by)
    outline = outline_of(graph, absorb=not expand)
    return page(outline, choose(outline, depth=depth, focus=focus), color_by)


def _laid_out(tiles: Tiles, as_tree: bool, kind: Literal["svg", "png"], time_limit: float) -> bytes:
    """A small picture is laid out twice: once to see which side of each frame has room for its name."""
    dot = tree_dot(tiles) if as_tree else nested_dot(tiles)
    graphviz = Graphviz(time_limit)
    parts = sum(1 for _ in tiles.view.parts())
    if not as_tree and parts <= _MAX_LAID_OUT_TWICE and "subgraph cluster" in dot:
        dot = nested_dot(tiles, struck_frames(graphviz.lay_out(dot, "json0")))
    return graphviz.lay_out(dot, kind)


def _tiles(
    graph: Graph | Dag,
    *,
    expand: bool = False,
    depth: int | None = None,
    focus: str | None = None,
    color_by: Metric | None = None,
    decomposition: Decomposition | None = None,
    tree: bool = False,
) -> tuple[Tiles, bool]:
    """What there is to draw, and whether as a tree."""
    shading = _shading(graph, color_by)
    outline = outline_of(graph, absorb=not expand, fold=not expand, decomposition=decomposition)
    view = View(outline, choose(outline, depth=depth, focus=focus, expand=expand), whole_names=expand)
    # Where nodes are repeated, no edge can say which copy it joins.
    as_tree = tree or (decomposition is not None and decomposition.method == "duplicate")
    return Tiles(view, shading), as_tree


def _shading(graph: Graph | Dag, metric: Metric | None) -> Measure | None:
    if metric is None:
        return None
    if isinstance(graph, Dag):
        raise Error(f"a plain DAG has no {metric} to be shaded by", hint="leave out --color-by")
    shading = Measures(graph).of(metric)
    if shading.assumed:
        warnings.warn(f"shading {shading.proviso}; --dim gives a symbol its value", Notice, 2)
    return shading
