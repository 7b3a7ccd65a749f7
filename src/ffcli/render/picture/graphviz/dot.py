"""A view in Graphviz's language: as nested frames with the dataflow between them, or as a tree."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Container, Iterator
from contextlib import nullcontext
from itertools import pairwise, product
from typing import Any, Literal, NamedTuple, TypeAlias

from ffcli.analysis.repeats import Read
from ffcli.render.picture.folding.boxes import Box, span
from ffcli.render.picture.graphviz.labels import Labels, edge_label, frame_label
from ffcli.render.picture.palette import ALERT, EDGE, FAINT_INK, INK, PARALLEL, REPEAT, SERIES
from ffcli.render.picture.view import Link, Ordering, Part, View
from ffcli.text import listing

Direction: TypeAlias = Literal["down", "right"]

_FONT = "Helvetica,Arial,sans-serif"
#: In points. A frame's name wants `_NAME_MARGIN` on either side.
_LETTER_WIDTH, _MAX_CLEARANCE, _NAME_MARGIN = 7, 160, 14
#: In a tree, a node names this many of those that it was made to wait for.
_NAMED_WAITS = 3
#: Each piece of a spline is followed as this many straight lines.
_CHORDS = 8
_LEAST_FORK = 3

_INKS = {"series": SERIES, "parallel": PARALLEL}
_FRAMES = {
    "series": {"color": SERIES, "fillcolor": "#f3f7fd"},
    "parallel": {"color": PARALLEL, "fillcolor": "#eef9f4", "style": "rounded,filled,dashed"},
    "stage": {"color": INK, "fillcolor": "#fdfaf1", "penwidth": "1.5"},
}
_STROKES = {"sums": {"color": f"{ALERT}:invis:{ALERT}", "penwidth": "1.1"}, "pieces": {"penwidth": "2.2"}, "whole": {}}
_ADDED = {"color": ALERT, "style": "dashed", "penwidth": "1.5"}
#: A heavy edge is kept short and straight.
_STRAIGHT = {"weight": "4"}


class Figure(NamedTuple):
    """A view with its labels, and how it is set on the page."""

    labels: Labels
    title: str
    legend: bool = True
    direction: Direction = "down"
    as_tree: bool = False


def figure_dot(figure: Figure, names_on_the_right: Container[str] = ()) -> str:
    """The DOT text. `names_on_the_right` has names of clusters, as `frames_named_on_the_right` gives them."""
    from graphviz import Digraph

    dot = Digraph("picture")
    dot.graph_attr.update(fontname=_FONT, nodesep="0.3", ranksep="0.22", pad="0.2", newrank="true", labelloc="t")
    if header := figure.labels.header(figure.title, legend=figure.legend, as_tree=figure.as_tree):
        dot.graph_attr["label"] = header
    dot.node_attr.update(fontname=_FONT, shape="box", style="rounded,filled", color=FAINT_INK, margin="0.12,0.05")
    dot.node_attr["height"] = "0.3"
    dot.edge_attr.update(fontname=_FONT, fontsize="9", fontcolor=FAINT_INK, color=EDGE, arrowsize="0.6")
    if figure.as_tree:
        _draw_tree(dot, figure.labels)
    else:
        _Dataflow(figure, names_on_the_right).draw(dot)
    return str(dot.source)


def _draw_tree(dot: Any, labels: Labels) -> None:
    """Children are listed downwards in their order."""
    view = labels.view
    dot.graph_attr.update(rankdir="LR", ordering="out", nodesep="0.1", ranksep="0.8")
    waiting = {tile: ordering.before for ordering in view.orderings for tile in ordering.after}
    for part in (inner for outer in _outermost(view) for inner in view.parts(outer)):
        if part.children:
            name = frame_label(labels.frame(part, _INKS.get(_kind(part), INK)), 0, on_the_right=False)
            dot.node(part.id, label=name, **_FRAMES.get(_kind(part), {"fillcolor": "white"}))
        else:
            awaited = listing((tile.title for tile in waiting.get(part, ())), _NAMED_WAITS)
            dot.node(part.id, **labels.tile(part, awaited and f"waits for {awaited}"))
        for child in part.children:
            dot.edge(part.id, child.id, arrowhead="none", headport="w")


def _outermost(view: View) -> tuple[Part, ...]:
    """The whole model needs no frame."""
    return view.top.children if view.unfolding.root is view.outline.root else (view.top,)


def _kind(part: Part) -> str:
    return part.item.kind if isinstance(part.item, Box) else "leaf"


class _Fork(NamedTuple):
    """A point just inside a frame, where the edges of one tensor part."""

    id: str
    frame: Part
    branches: int


class _Dataflow:
    """Draws frames as clusters, tiles as nodes, and links and added orderings as edges."""

    def __init__(self, figure: Figure, names_on_the_right: Container[str]) -> None:
        self._labels, self._view, self._direction = figure.labels, figure.labels.view, figure.direction
        self._names_on_the_right = names_on_the_right
        self._routes = self._find_forks()
        self._forks = dict.fromkeys(fork for route in self._routes.values() for fork in route)
        self._bars = self._find_bars()
        self._labelled: set[Read] = set()

    def draw(self, dot: Any) -> None:
        """Adds the whole view to a `graphviz.Digraph`."""
        if self._direction == "right":
            dot.graph_attr.update(rankdir="LR", nodesep="0.25", ranksep="0.12")
        for part in _outermost(self._view):
            self._draw_part(dot, part, 0)
        for tile in self._view.neighbours.values():
            dot.node(tile.id, **self._labels.tile(tile))
        self._draw_links(dot)
        self._draw_orderings(dot)

    def _find_forks(self) -> dict[Link, list[_Fork]]:
        """For each link, the points that it passes through, outermost first.

        A tensor that a repeated block reads in several places enters it once, and so shows as the block's input. So
        does one that any frame reads in many places, which would otherwise be as many long edges side by side.
        """
        routes: dict[Link, list[_Fork]] = {link: [] for link in self._view.links}
        for frame in self._view.parts():
            if not frame.children or (frame is self._view.top and frame.copies == 1):
                continue
            inside = set(self._view.parts(frame))
            entering: dict[tuple[object, ...], list[Link]] = {}
            for link in self._view.links:
                if link.target in inside and link.source not in inside:
                    entering.setdefault((link.source, link.remarks, *sorted(link.ports)), []).append(link)
            for number, links in enumerate(entering.values()):
                if len(links) < (2 if frame.copies > 1 else _LEAST_FORK):
                    continue
                outer = routes[links[0]][-1] if routes[links[0]] else None
                has_same_links = outer is not None and outer.branches == len(links)
                if outer and has_same_links and outer.frame.copies > 1:
                    continue
                for link in links:
                    if has_same_links:  # the inner point is nearer to the readers
                        routes[link].pop()
                    routes[link].append(_Fork(f"{frame.id}_{number}", frame, len(links)))
        return routes

    def _find_bars(self) -> dict[Part, list[str]]:
        """For each frame, the bars that added orderings meet in. A bar goes in the innermost frame around them."""
        bars: dict[Part, list[str]] = {}
        for ordering in self._view.orderings:
            if ordering.needs_bar:
                first, last = span(ordering.before[0].item).start, span(ordering.after[0].item).start
                *_, frame = (
                    part for part in self._view.parts() if first in span(part.item) and last in span(part.item)
                )
                bars.setdefault(frame, []).append(_bar(ordering))
        return bars

    def _draw_part(self, dot: Any, part: Part, level: int) -> None:
        if not part.children:
            dot.node(part.id, **self._labels.tile(part))
            return
        with dot.subgraph(name=f"cluster_{part.id}", graph_attr=self._frame_attributes(part, level)) as frame:
            for fork in (fork for fork in self._forks if fork.frame is part):
                with _isolated(frame, fork.id) as inner:
                    inner.node(fork.id, shape="point", width="0.07", height="0.07", color=EDGE, fillcolor=EDGE)
            width, height = ("1", "0.05") if self._direction == "down" else ("0.05", "1")
            for bar in self._bars.get(part, ()):
                frame.node(bar, label="", style="filled", color=ALERT, fillcolor=ALERT, width=width, height=height)
            has_frames = any(child.children for child in part.children)
            for child in part.children:
                with _isolated(frame, child.id) if has_frames and not child.children else nullcontext(frame) as inner:
                    self._draw_part(inner, child, level + 1)

    def _frame_attributes(self, frame: Part, level: int) -> dict[str, str]:
        attributes = {"style": "rounded,filled", "color": "#aab2c0", "fillcolor": "white" if level % 2 else "#f5f7fa"}
        attributes |= {"penwidth": "1", "margin": "10", **_FRAMES.get(_kind(frame), {})}
        if frame.copies > 1:
            attributes |= {"color": REPEAT, "penwidth": "2"}
        # A frame is twice as wide as its name, so that edges from above can enter on one side of that or the other.
        letters = len(frame.title) + len(frame.devices) + 3 + (6 if frame.copies > 1 else 0)
        clearance = min(_LETTER_WIDTH * letters, _MAX_CLEARANCE) if self._direction == "down" else 0
        on_the_right = f"cluster_{frame.id}" in self._names_on_the_right
        name = self._labels.frame(frame, _INKS.get(_kind(frame), INK))
        label = frame_label(name, clearance, on_the_right=on_the_right)
        return attributes | {"label": label, "labeljust": "r" if on_the_right else "l"}

    def _draw_links(self, dot: Any) -> None:
        reached: set[_Fork] = set()
        leaving = Counter(link.source for link in self._view.links)
        arriving = Counter(link.target for link in self._view.links)
        for link, route in self._routes.items():
            start = link.source.id
            for fork in route:
                if fork not in reached:
                    reached.add(fork)
                    attributes = self._link_attributes(link, with_remarks=fork is route[0])
                    is_main_input = fork.frame.copies > 1 and not link.remarks
                    dot.edge(start, fork.id, arrowhead="none", **attributes, **_STRAIGHT if is_main_input else {})
                start = fork.id
            attributes = self._link_attributes(link, with_remarks=not route)
            if leaving[link.source] == arriving[link.target] == 1:
                attributes |= _STRAIGHT
            dot.edge(start, link.target.id, **attributes)

    def _link_attributes(self, link: Link, *, with_remarks: bool = True) -> dict[str, str]:
        """A tensor's shape is written on the first of its edges only."""
        strokes = {port.stroke for port in link.ports.values()}
        attributes = next(dict(_STROKES[stroke]) for stroke in _STROKES if stroke in strokes)
        if label := edge_label(link, with_shapes=not self._labelled.issuperset(link.ports), with_remarks=with_remarks):
            attributes["label"] = label
        self._labelled.update(link.ports)
        return attributes

    def _draw_orderings(self, dot: Any) -> None:
        linked = {(link.source, link.target) for link in self._view.links}
        for ordering in self._view.orderings:
            if ordering.needs_bar:
                for tile in ordering.before:
                    dot.edge(tile.id, _bar(ordering), arrowhead="none", minlen="2", **_ADDED)
                for tile in ordering.after:
                    dot.edge(_bar(ordering), tile.id, minlen="2", **_ADDED)
                continue
            for source, target in product(*ordering):
                if (source, target) not in linked:
                    dot.edge(source.id, target.id, **_ADDED)


def _bar(ordering: Ordering) -> str:
    return f"{ordering.before[0].id}_{ordering.after[0].id}"


def _isolated(dot: Any, node: str) -> Any:
    """An unseen cluster for one node.

    Graphviz bends a labelled edge around its label if the edge beside it ends directly in a cluster that
    encloses them both, as a residual connection does.
    """
    return dot.subgraph(name=f"cluster_{node}", graph_attr={"style": "invis", "label": "", "margin": "0"})


def width_of(layout: bytes) -> float:
    """The width in points of a finished layout in JSON."""
    return float(json.loads(layout, strict=False)["bb"].split(",")[2])


def frames_named_on_the_right(layout: bytes) -> frozenset[str]:
    """From a finished layout in JSON, the clusters whose name fewer edges would cross on the right than on the left.

    Graphviz does not route edges around the names of clusters.
    """
    graph = json.loads(layout, strict=False)
    chords = [chord for edge in graph.get("edges", ()) for chord in pairwise(_course(edge))]
    on_the_right = set()
    for frame in graph.get("objects", ()):
        if "lwidth" not in frame or "lp" not in frame:
            continue
        left, _, right, _ = map(float, frame["bb"].split(","))
        # A label is about twice as wide as the name in it.
        width, level = float(frame["lwidth"]) * 72 / 2 + _NAME_MARGIN, float(frame["lp"].split(",")[1])
        crossings = [x for y in (level - 6, level, level + 6) for x in _crossings(chords, y) if left < x < right]
        if sum(x > right - width for x in crossings) < sum(x < left + width for x in crossings):
            on_the_right.add(frame["name"])
    return frozenset(on_the_right)


def _course(edge: dict[str, Any]) -> Iterator[complex]:
    """Points along an edge. Its `pos` has the ends of its arrows, which are marked, and then Bézier control points."""
    controls = [complex(*map(float, word.split(","))) for word in edge.get("pos", "").split() if word.count(",") == 1]
    for start in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[start : start + 4]
        for t in (i / _CHORDS for i in range(_CHORDS + 1)):
            yield (1 - t) ** 3 * a + 3 * t * (1 - t) ** 2 * b + 3 * t**2 * (1 - t) * c + t**3 * d


def _crossings(chords: list[tuple[complex, complex]], y: float) -> Iterator[float]:
    for start, end in chords:
        if (start.imag < y) != (end.imag < y):
            yield start.real + (end.real - start.real) * (y - start.imag) / (end.imag - start.imag)
