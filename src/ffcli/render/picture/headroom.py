"""Reading a finished layout for the frames whose names an edge runs through. Graphviz does not route around them."""

from __future__ import annotations

import json
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

_Point = tuple[float, float]

#: In points: the space that a name wants on either side.
_MARGIN = 14
#: Each piece of a spline is followed as this many straight lines.
_CHORDS = 8


def struck_frames(layout: bytes) -> frozenset[str]:
    """From Graphviz's JSON, the clusters whose name fewer edges would cross on the right than on the left."""
    graph = json.loads(layout, strict=False)
    chords = [chord for edge in graph.get("edges", ()) for chord in pairwise(_course(edge))]
    struck = set()
    for frame in (item for item in graph.get("objects", ()) if "lwidth" in item and "lp" in item):
        left, _, right, _ = map(float, frame["bb"].split(","))
        # A label is about twice as wide as the name in it.
        width, level = float(frame["lwidth"]) * 72 / 2 + _MARGIN, float(frame["lp"].split(",")[1])
        crossings = [x for y in (level - 6, level, level + 6) for x in _crossings(chords, y) if left < x < right]
        if sum(x > right - width for x in crossings) < sum(x < left + width for x in crossings):
            struck.add(frame["name"])
    return frozenset(struck)


def _course(edge: dict[str, Any]) -> Iterator[_Point]:
    """Points along an edge. Its `pos` has the ends of its arrows, which are marked, and then Bézier control points."""
    controls = [complex(*map(float, word.split(","))) for word in edge.get("pos", "").split() if word.count(",") == 1]
    for start in range(0, len(controls) - 3, 3):
        a, b, c, d = controls[start : start + 4]
        for t in (i / _CHORDS for i in range(_CHORDS + 1)):
            point = (1 - t) ** 3 * a + 3 * t * (1 - t) ** 2 * b + 3 * t**2 * (1 - t) * c + t**3 * d
            yield point.real, point.imag


def _crossings(chords: list[tuple[_Point, _Point]], y: float) -> Iterator[float]:
    return (x0 + (x1 - x0) * (y - y0) / (y1 - y0) for (x0, y0), (x1, y1) in chords if (y0 < y) != (y1 < y))
