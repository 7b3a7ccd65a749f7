"""A view in Graphviz's language: as nested boxes with the dataflow between them, or as a tree."""

from __future__ import annotations

from collections.abc import Container
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

from ffcli.render.picture import labels
from ffcli.render.picture.boxes import Box
from ffcli.render.picture.edges import Bars, Inlets, bars_of, draw_links, draw_orderings, inlets_of
from ffcli.render.picture.legend import header
from ffcli.render.picture.orderings import added_orderings
from ffcli.render.picture.palette import ALERT, EDGE, FAINT_INK, INK, PARALLEL, REPEAT, SERIES
from ffcli.render.picture.tiles import Tiles
from ffcli.render.picture.view import Part, View
from ffcli.text import listing

_FONT = "Helvetica,Arial,sans-serif"
#: In points.
_LETTER_WIDTH, _MAX_CLEARANCE = 7, 220
#: In a tree, a node names this many of those that it was made to wait for.
_NAMED_WAITS = 3

_INKS = {"series": SERIES, "parallel": PARALLEL}
_FRAMES = {
    "series": {"color": SERIES, "fillcolor": "#f3f7fd"},
    "parallel": {"color": PARALLEL, "fillcolor": "#eef9f4", "style": "rounded,filled,dashed"},
    "stage": {"color": INK, "fillcolor": "#fdfaf1", "penwidth": "1.5"},
}


def nested_dot(tiles: Tiles, right_aligned: Container[str] = ()) -> str:
    """`right_aligned` has the clusters whose names go on the right."""
    view = tiles.view
    dot, inlets = _start(tiles, as_tree=False), inlets_of(view)
    nesting = _Nesting(tiles, inlets, bars_of(view), right_aligned)
    for part in _outermost(view):
        nesting.add(dot, part, 0)
    for tile in view.neighbours.values():
        dot.node(tile.id, **tiles.attributes(tile))
    draw_links(dot, view, inlets)
    draw_orderings(dot, view)
    return str(dot.source)


def tree_dot(tiles: Tiles) -> str:
    """Children are listed downwards in their order."""
    dot = _start(tiles, as_tree=True)
    dot.graph_attr.update(rankdir="LR", ordering="out", nodesep="0.1", ranksep="0.8")
    waiting = {tile: ordering.before for ordering in added_orderings(tiles.view) for tile in ordering.after}
    for part in (inner for outer in _outermost(tiles.view) for inner in tiles.view.parts(outer)):
        if part.children:
            dot.node(part.id, label=_label(_name(part)), **_FRAMES.get(_kind(part), {"fillcolor": "white"}))
        else:
            awaited = listing((tile.title for tile in waiting.get(part, ())), _NAMED_WAITS)
            dot.node(part.id, **tiles.attributes(part, awaited and f"waits for {awaited}"))
        for child in part.children:
            dot.edge(part.id, child.id, arrowhead="none", headport="w")
    return str(dot.source)


def _start(tiles: Tiles, *, as_tree: bool) -> Any:
    from graphviz import Digraph

    dot = Digraph("picture")
    dot.graph_attr.update(fontname=_FONT, nodesep="0.3", ranksep="0.22", pad="0.2", newrank="true", labelloc="t")
    dot.graph_attr["label"] = f"<{header(tiles, as_tree=as_tree)}>"
    dot.node_attr.update(fontname=_FONT, shape="box", style="rounded,filled", color=FAINT_INK, margin="0.12,0.05")
    dot.node_attr["height"] = "0.3"
    dot.edge_attr.update(fontname=_FONT, fontsize="9", fontcolor=FAINT_INK, color=EDGE, arrowsize="0.6")
    return dot


def _outermost(view: View) -> tuple[Part, ...]:
    """The whole model needs no frame."""
    return view.top.children if view.choice.root is view.outline.root else (view.top,)


def _kind(part: Part) -> str:
    return part.item.kind if isinstance(part.item, Box) else "step"


def _name(frame: Part) -> str:
    return labels.frame_name(frame.title, frame.copies, _INKS.get(_kind(frame), INK))


def _label(*cells: str) -> str:
    return f"<{labels.table([''.join(cells)], padding=0)}>"


@dataclass(frozen=True)
class _Nesting:
    tiles: Tiles
    inlets: Inlets
    bars: Bars
    right_aligned: Container[str]

    def add(self, dot: Any, part: Part, level: int) -> None:
        if not part.children:
            dot.node(part.id, **self.tiles.attributes(part))
            return
        with dot.subgraph(name=f"cluster_{part.id}", graph_attr=self._attributes(part, level)) as frame:
            for inlet in self.inlets.get(part, ()):
                with _isolated(frame, inlet) as inner:
                    inner.node(inlet, shape="point", width="0.07", height="0.07", color=EDGE, fillcolor=EDGE)
            for bar in self.bars.get(part, ()):
                frame.node(bar, label="", style="filled", color=ALERT, fillcolor=ALERT, width="1", height="0.05")
            mixed = any(child.children for child in part.children)
            for child in part.children:
                with _isolated(frame, child.id) if mixed and not child.children else nullcontext(frame) as inner:
                    self.add(inner, child, level + 1)

    def _attributes(self, frame: Part, level: int) -> dict[str, str]:
        look = {"style": "rounded,filled", "color": "#aab2c0", "fillcolor": "white" if level % 2 else "#f5f7fa"}
        look |= {"penwidth": "1", "margin": "10", **_FRAMES.get(_kind(frame), {})}
        if frame.copies > 1:
            look |= {"color": REPEAT, "penwidth": "2"}
        # A frame is twice as wide as its name, so that edges can enter on one side of that or the other.
        letters = len(frame.title) + 6 * (frame.copies > 1) + 3
        clearance = labels.cell("", f'width="{min(_LETTER_WIDTH * letters, _MAX_CLEARANCE)}"')
        if f"cluster_{frame.id}" in self.right_aligned:
            return look | {"label": _label(clearance, _name(frame)), "labeljust": "r"}
        return look | {"label": _label(_name(frame), clearance), "labeljust": "l"}


def _isolated(dot: Any, node: str) -> Any:
    """An unseen cluster for one node.

    Graphviz bends a labelled edge around its label if the edge beside it ends directly in a cluster that
    encloses them both, as a residual connection does.
    """
    return dot.subgraph(name=f"cluster_{node}", graph_attr={"style": "invis", "label": "", "margin": "0"})
