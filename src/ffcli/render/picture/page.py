"""The web page: an outline as JSON, in one file with the scripts that draw it.

`web/outline.js` reads the data. What there is one of for each step or node is kept in flat lists, which a
browser parses many times as fast as a list of objects.
"""

from __future__ import annotations

import html
import json
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from itertools import accumulate
from string import Template
from typing import Any

from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph
from ffcli.render.dot_text import showable
from ffcli.render.picture.boxes import Box, Item
from ffcli.render.picture.captions import captions, heading
from ffcli.render.picture.choice import Choice
from ffcli.render.picture.details import Details
from ffcli.render.picture.measures import Measures, Metric
from ffcli.render.picture.outline import Outline
from ffcli.render.picture.palette import FAMILIES, shade
from ffcli.render.picture.steps import Face, Step
from ffcli.render.picture.titles import contents, title

_LIBRARIES = ("dagre", "panzoom")
_SCRIPTS = ("outline", "drawing", "panel", "main")
_SHADES = 21


def page(outline: Outline, choice: Choice, color_by: Metric | None) -> str:
    start = {"colorBy": color_by, "step": choice.focus, "first": choice.root.start}
    data = {**_steps(outline.steps), **_tree(outline, choice), **_nodes(outline), **_key(outline), "start": start}
    # With no "<" in it, no name can end the script element or open a comment in it.
    text = json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")
    return Template(_asset("page.html")).substitute(
        title=html.escape(showable(heading(outline))),
        style=_asset("page.css"),
        data=text,
        libraries="\n".join(map(_library, _LIBRARIES)),
        script="\n".join(_asset(f"{name}.js") for name in _SCRIPTS),
    )


def _asset(path: str) -> str:
    return (files(__package__) / "web" / path).read_text(encoding="utf-8")


def _library(name: str) -> str:
    return (
        f"<script>/* {name}\n{_asset(f'vendor/{name}/LICENSE')}*/\n{_asset(f'vendor/{name}/{name}.min.js')}\n</script>"
    )


def _key(outline: Outline) -> dict[str, Any]:
    """What explains the drawing."""
    present = {step.face.family for step in outline.steps}
    return {
        "title": heading(outline),
        "captions": list(captions(outline)),
        "families": {family: swatch._asdict() for family, swatch in FAMILIES.items() if family in present},
        "shades": [shade(i / (_SHADES - 1)) for i in range(_SHADES)],
    }


def _steps(steps: Sequence[Step]) -> dict[str, Any]:
    faces = {face: number for number, face in enumerate(dict.fromkeys(step.face for step in steps))}
    reads = [read for step in steps for read in step.reads]
    return {
        "faces": [_face(face) for face in faces],
        "face": [faces[step.face] for step in steps],
        "firstRead": [0, *accumulate(len(step.reads) for step in steps)],
        "readSource": [read.source for read in reads],
        "readPort": [read.port for read in reads],
        "results": [(index, port) for index, step in enumerate(steps) for port in step.results],
        "firstNode": [0, *accumulate(len(step.nodes) for step in steps)],
        "names": [name for step in steps for name in step.nodes],
    }


def _face(face: Face) -> dict[str, Any]:
    ports = [port._asdict() for port in face.ports]
    return {"operator": face.operator, "family": face.family, "lines": face.lines, "ports": ports}


def _tree(outline: Outline, choice: Choice) -> dict[str, Any]:
    """Boxes nest as objects and steps as their indices. `prefix` is how much of a step's name its boxes spell."""
    steps = outline.steps
    prefix = [0] * len(steps)

    def entry(item: Item, outer: tuple[str, ...]) -> Any:
        name = title(steps, item, outer)
        if isinstance(item, int):
            prefix[item] = len(steps[item].name) - len(name)
            return item
        scope = item.scope if item.kind == "scope" else outer
        return {
            "kind": item.kind,
            "title": name,
            "start": item.start,
            "stop": item.stop,
            **_extras(steps, item, choice),
            "children": [entry(child, scope) for child in item.children],
        }

    return {"root": entry(outline.root, ()), "prefix": prefix}


def _extras(steps: Sequence[Step], box: Box, choice: Choice) -> dict[str, Any]:
    """Only those that are set."""
    extras = {
        "contents": box.kind != "repeat" and contents(steps, box),
        "path": ".".join(box.scope) if box.kind == "scope" else box.kind == "stage" and title(steps, box, ()),
        "open": box in choice.opened,
        "chosen": box is choice.root,
        "shown": box in choice.members and box.children.index(choice.members[box]),
    }
    return {key: value for key, value in extras.items() if value}


def _nodes(outline: Outline) -> dict[str, Any]:
    """What only a model has: attributes, costs and perhaps a plan."""
    graph = outline.graph
    if graph is None:
        return {"details": [], "detail": [], "measures": {}, "plan": {}}
    measures = Measures(graph)
    details = Details(measures.summary)
    numbers = {node.name: details.number(node) for node in graph.nodes}
    return {
        "details": details.entries,
        "detail": [numbers[name] for step in outline.steps for name in step.nodes],
        "measures": {metric: _measure(measures, metric, outline.steps) for metric in measures.available},
        "plan": dict(_plan(graph)),
    }


def _measure(measures: Measures, metric: Metric, steps: Sequence[Step]) -> dict[str, Any]:
    measure = measures.of(metric)
    words = {"meaning": measure.meaning, "unit": measure.unit, "noun": measure.noun, "proviso": measure.proviso}
    return words | {"values": [measure.total([step]) for step in steps]}


def _plan(graph: Graph) -> Iterator[tuple[str, Any]]:
    """A plan's file may have been edited, so only what has the expected form is passed on."""
    for key in ("time", "memory", "choices"):
        if isinstance(part := (graph.plan or FrozenMap()).get(key), Mapping):
            kinds = (int, float, str) if key == "choices" else (int, float)
            yield key, [(name, value) for name, value in part.items() if isinstance(value, kinds)]
