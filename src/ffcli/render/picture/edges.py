"""The edges of a picture in Graphviz: tensors with their shapes, and the orderings that a method added."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from itertools import product
from typing import Any, TypeAlias

from ffcli.render.picture import labels
from ffcli.render.picture.boxes import span
from ffcli.render.picture.orderings import Ordering, added_orderings
from ffcli.render.picture.palette import ALERT, FAINT_INK
from ffcli.render.picture.steps import Read
from ffcli.render.picture.view import Link, Part, View

#: For each frame, the ids of the points where tensors enter it, and the links that pass through each.
Inlets: TypeAlias = dict[Part, dict[str, list[Link]]]
#: For each frame, the ids of the bars that added orderings meet in.
Bars: TypeAlias = dict[Part, list[str]]

#: A link with more shapes than this gives the number of its tensors in their place.
_LISTED_SHAPES = 2

_STROKES = {"sums": {"color": f"{ALERT}:invis:{ALERT}", "penwidth": "1.1"}, "pieces": {"penwidth": "2.2"}, "whole": {}}
_ADDED = {"color": ALERT, "style": "dashed", "penwidth": "1.5"}
#: A heavy edge is kept short and straight.
_STRAIGHT = {"weight": "4"}


def inlets_of(view: View) -> Inlets:
    """A tensor that a repeated block reads in several places enters it once, and so shows as the block's input."""
    inlets: Inlets = {}
    taken: set[tuple[Part, Part]] = set()
    for frame in (part for part in view.parts() if part.children and part.copies > 1):
        inside = set(view.parts(frame))
        entering: dict[tuple[Part, Read], list[Link]] = {}
        for link in view.links:
            if link.target in inside and link.source not in inside and link[:2] not in taken:
                entering.setdefault((link.source, min(link.ports)), []).append(link)
        forks = (links for links in entering.values() if len(links) > 1)
        inlets[frame] = {f"{frame.id}_{number}": links for number, links in enumerate(forks)}
        taken.update(link[:2] for links in inlets[frame].values() for link in links)
    return inlets


def draw_links(dot: Any, view: View, inlets: Inlets) -> None:
    labelled: set[Read] = set()
    tails: dict[tuple[Part, Part], str] = {}
    for inlet, links in (pair for named in inlets.values() for pair in named.items()):
        trunk = links[0]._replace(ports={read: port for link in links for read, port in link.ports.items()})
        dot.edge(trunk.source.id, inlet, arrowhead="none", **_STRAIGHT, **_attributes(trunk, labelled))
        tails.update((link[:2], inlet) for link in links)
    leaving, arriving = (Counter(link[end] for link in view.links) for end in (0, 1))
    for link in view.links:
        chain = _STRAIGHT if leaving[link.source] == arriving[link.target] == 1 else {}
        dot.edge(tails.get(link[:2], link.source.id), link.target.id, **chain, **_attributes(link, labelled))


def _attributes(link: Link, labelled: set[Read]) -> dict[str, str]:
    """A tensor's shape is written on the first of its edges only."""
    spreads = {port.spread for port in link.ports.values()}
    attributes = next(dict(stroke) for spread, stroke in _STROKES.items() if spread in spreads)
    if not labelled.issuperset(link.ports) and (lines := list(_lines(link))):
        # The backing keeps the text legible where a line passes behind it.
        cells = (labels.cell(labels.text(line, 9, FAINT_INK), 'align="left" bgcolor="#ffffffcc"') for line in lines)
        gap = labels.cell("", 'width="4"')
        attributes["label"] = f"<{labels.table((gap + cell for cell in cells), padding=0)}>"
    labelled.update(link.ports)
    return attributes


def _lines(link: Link) -> Iterator[str]:
    kinds = Counter(port for port in link.ports.values() if port.lines)
    if len(kinds) > _LISTED_SHAPES:
        yield f"{len(link.ports):,} tensors"
        return
    for kind, count in kinds.items():
        yield f"{count:,} of " * (count > 1) + kind.lines[0]
        yield from kind.lines[1:]


def bars_of(view: View) -> Bars:
    """A bar goes in the innermost frame around all that it orders."""
    bars: Bars = {}
    for ordering in (ordering for ordering in added_orderings(view) if ordering.needs_bar):
        first, last = span(ordering.before[0].item).start, span(ordering.after[0].item).start
        *_, frame = (part for part in view.parts() if first in span(part.item) and last in span(part.item))
        bars.setdefault(frame, []).append(_bar(ordering))
    return bars


def _bar(ordering: Ordering) -> str:
    return f"{ordering.before[0].id}_{ordering.after[0].id}"


def draw_orderings(dot: Any, view: View) -> None:
    linked = {link[:2] for link in view.links}
    for ordering in added_orderings(view):
        if ordering.needs_bar:
            for tile in ordering.before:
                dot.edge(tile.id, _bar(ordering), arrowhead="none", minlen="2", **_ADDED)
            for tile in ordering.after:
                dot.edge(_bar(ordering), tile.id, minlen="2", **_ADDED)
        else:
            for source, target in (pair for pair in product(*ordering) if pair not in linked):
                dot.edge(source.id, target.id, **_ADDED)
