"""A view in Graphviz's language: as nested boxes with the dataflow between them, or as a tree."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any, TypeAlias

from ffcli.render.picture import labels
from ffcli.render.picture.boxes import Box
from ffcli.render.picture.legend import header
from ffcli.render.picture.measures import Measure
from ffcli.render.picture.orderings import added_orderings
from ffcli.render.picture.palette import ALERT, EDGE, FAINT_INK, INK, PARALLEL, REPEAT, SERIES
from ffcli.render.picture.steps import Read
from ffcli.render.picture.tiles import Tiles
from ffcli.render.picture.view import Link, Part, View

_FONT = "Helvetica,Arial,sans-serif"
#: A link with more tensors than this gives their number in place of their shapes.
_LISTED_TENSORS = 2
#: In points.
_LETTER_WIDTH, _MAX_CLEARANCE = 7, 220

#: For each frame, the ids of the points where tensors enter it, and the links that pass through each.
_Inlets: TypeAlias = dict[Part, dict[str, list[Link]]]

_STROKES = {
    "whole": {},
    "pieces": {"penwidth": "2.2"},
    "sums": {"color": f"{ALERT}:invis:{ALERT}", "penwidth": "1.1"},
}
_ADDED = {"color": ALERT, "style": "dashed", "penwidth": "1.5"}
_INKS = {"series": SERIES, "parallel": PARALLEL}
_FRAMES = {
    "series": {"color": SERIES, "fillcolor": "#f3f7fd"},
    "parallel": {"color": PARALLEL, "fillcolor": "#eef9f4", "style": "rounded,filled,dashed"},
    "stage": {"color": INK, "fillcolor": "#fdfaf1", "penwidth": "1.5"},
}


def nested_dot(view: View, shading: Measure | None) -> str:
    tiles = Tiles(view, shading)
    dot = _start(view, shading, tiles)
    inlets = _inlets(view)
    for part in _outermost(view):
        _nest(dot, part, tiles, inlets, 0)
    for tile in view.neighbours.values():
        dot.node(_id(tile), **tiles.attributes(tile))
    _draw_links(dot, view, inlets)
    _draw_orderings(dot, view, {(link.source, link.target) for link in view.links})
    return str(dot.source)


def tree_dot(view: View, shading: Measure | None) -> str:
    """Children are listed downwards in their order, and each series numbers its own."""
    tiles = Tiles(view, shading)
    dot = _start(view, shading, tiles)
    dot.graph_attr.update(rankdir="LR", ordering="out", nodesep="0.1", ranksep="0.4")
    waiting = {tile: ordering.before for ordering in added_orderings(view) for tile in ordering.after}
    stack = [(part, "") for part in reversed(_outermost(view))]
    while stack:
        part, outer = stack.pop()
        if not part.children:
            note = f"waits for {', '.join(tile.title for tile in waiting[part][:3])}" if part in waiting else ""
            dot.node(_id(part), **tiles.attributes(part, note + ", …" * (len(waiting.get(part, ())) > 3)))
            continue
        kind = _kind(part) if _kind(part) in _INKS else outer
        dot.node(_id(part), label=_frame_label(part), **_FRAMES.get(kind, {"fillcolor": "white"}))
        for number, child in enumerate(part.children, 1):
            order = {"label": str(number)} if kind == "series" else {}
            dot.edge(_id(part), _id(child), arrowhead="none", tailport="e", headport="w", **order)
        stack += [(child, kind) for child in reversed(part.children)]
    return str(dot.source)


def _start(view: View, shading: Measure | None, tiles: Tiles) -> Any:
    from graphviz import Digraph

    dot = Digraph("picture")
    dot.graph_attr.update(fontname=_FONT, nodesep="0.3", ranksep="0.22", pad="0.2", newrank="true", labelloc="t")
    dot.graph_attr["label"] = f"<{header(view, shading, tiles.greatest)}>"
    dot.node_attr.update(fontname=_FONT, shape="box", style="rounded,filled", color=FAINT_INK, margin="0.12,0.05")
    dot.node_attr["height"] = "0.3"
    dot.edge_attr.update(fontname=_FONT, fontsize="9", fontcolor=FAINT_INK, color=EDGE, arrowsize="0.6")
    return dot


def _outermost(view: View) -> tuple[Part, ...]:
    """The whole model needs no frame."""
    return view.top.children if view.choice.root is view.outline.root else (view.top,)


def _id(part: Part) -> str:
    return f"n{part.number}"


def _kind(part: Part) -> str:
    return part.item.kind if isinstance(part.item, Box) else "step"


def _frame_label(part: Part, *, clearance: bool = False) -> str:
    """Edges tend to enter a frame in the middle. `clearance` widens it, so that its name ends short of there."""
    row = labels.name_row(part.title, part.copies, _INKS.get(_kind(part), INK))
    if clearance:
        width = min(_LETTER_WIDTH * (len(part.title) + 6 * (part.copies > 1) + 3), _MAX_CLEARANCE)
        row += labels.cell("", f'width="{width}"')
    return f"<{labels.table([row], padding=0)}>"


def _nest(dot: Any, part: Part, tiles: Tiles, inlets: _Inlets, level: int) -> None:
    if not part.children:
        dot.node(_id(part), **tiles.attributes(part))
        return
    look = {"style": "rounded,filled", "color": "#aab2c0", "fillcolor": "white" if level % 2 else "#f5f7fa"}
    look |= {"penwidth": "1", **_FRAMES.get(_kind(part), {})}
    if part.copies > 1:
        look |= {"color": REPEAT, "penwidth": "2"}
    with dot.subgraph(name=f"cluster_{part.number}") as frame:
        frame.attr(label=_frame_label(part, clearance=True), labeljust="l", margin="10", **look)
        for inlet in inlets.get(part, ()):
            with _isolated(frame, inlet) as inner:
                inner.node(inlet, shape="point", width="0.07", height="0.07", color=EDGE, fillcolor=EDGE)
        mixed = any(child.children for child in part.children)
        for child in part.children:
            with _isolated(frame, _id(child)) if mixed and not child.children else nullcontext(frame) as inner:
                _nest(inner, child, tiles, inlets, level + 1)


def _isolated(dot: Any, node: str) -> Any:
    """An unseen cluster for one node.

    Graphviz bends a labelled edge around its label if the edge beside it ends directly in a cluster that
    encloses them both, as a residual connection does.
    """
    return dot.subgraph(name=f"cluster_{node}", graph_attr={"style": "invis", "label": "", "margin": "0"})


def _inlets(view: View) -> _Inlets:
    """A tensor that a repeated block reads in several places enters it once, and so shows as the block's input."""
    inlets: _Inlets = {}
    taken: set[tuple[Part, Part]] = set()
    for frame in (part for part in view.parts() if part.children and part.copies > 1):
        inside = set(view.parts(frame))
        entering: dict[tuple[Part, tuple[Read, ...]], list[Link]] = {}
        for link in view.links:
            if link.target in inside and link.source not in inside and link[:2] not in taken:
                entering.setdefault((link.source, tuple(link.ports)), []).append(link)
        forks = (links for links in entering.values() if len(links) > 1)
        inlets[frame] = {f"{_id(frame)}_{number}": links for number, links in enumerate(forks)}
        taken.update(link[:2] for links in inlets[frame].values() for link in links)
    return inlets


def _draw_links(dot: Any, view: View, inlets: _Inlets) -> None:
    labelled: set[Read] = set()
    tails: dict[tuple[Part, Part], str] = {}
    for inlet, links in (pair for named in inlets.values() for pair in named.items()):
        dot.edge(_id(links[0].source), inlet, arrowhead="none", weight="4", **_link_attributes(links[0], labelled))
        tails.update((link[:2], inlet) for link in links)
    leaving, arriving = (Counter(link[end] for link in view.links) for end in (0, 1))
    for link in view.links:
        # A heavy edge is kept short and straight, which suits the links of a plain chain.
        chain = {"weight": "4"} if leaving[link.source] == arriving[link.target] == 1 else {}
        dot.edge(tails.get(link[:2], _id(link.source)), _id(link.target), **chain, **_link_attributes(link, labelled))


def _link_attributes(link: Link, labelled: set[Read]) -> dict[str, str]:
    """A tensor's shape is written on the first of its edges only."""
    ports = list(link.ports.values())
    spread = next(kind for kind in ("sums", "pieces", "whole") if any(port.spread == kind for port in ports))
    attributes = dict(_STROKES[spread])
    if not labelled.issuperset(link.ports) and (lines := list(_link_lines(link))):
        rows = (
            labels.cell("", 'width="3"') + labels.cell(labels.text(f"{line} ", 9, FAINT_INK), 'align="left"')
            for line in lines
        )
        attributes["label"] = f"<{labels.table(rows, padding=0)}>"
    labelled.update(link.ports)
    return attributes


def _link_lines(link: Link) -> Iterator[str]:
    kinds = [port for port in dict.fromkeys(link.ports.values()) if port.lines]
    if len(kinds) > _LISTED_TENSORS:
        yield f"{len(link.ports):,} tensors"
        return
    for kind in kinds:
        count = sum(port == kind for port in link.ports.values())
        yield f"{count:,} of " * (count > 1) + kind.lines[0]
        yield from kind.lines[1:]


def _draw_orderings(dot: Any, view: View, linked: set[tuple[Part, Part]]) -> None:
    """A barrier is an arrow for each pair that it orders, unless a bar in the middle makes fewer."""
    for number, (before, after) in enumerate(added_orderings(view)):
        if len(before) * len(after) <= len(before) + len(after):
            for source, target in ((a, b) for a in before for b in after if (a, b) not in linked):
                dot.edge(_id(source), _id(target), **_ADDED)
            continue
        bar = f"barrier{number}"
        dot.node(bar, label="", style="filled", color=ALERT, fillcolor=ALERT, width="0.6", height="0.05")
        for tile in before:
            dot.edge(_id(tile), bar, arrowhead="none", **_ADDED)
        for tile in after:
            dot.edge(bar, _id(tile), **_ADDED)
