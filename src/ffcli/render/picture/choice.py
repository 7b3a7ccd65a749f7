"""Choosing what a picture shows: the box that is its subject, and the boxes that are open."""

from __future__ import annotations

import heapq
from collections.abc import Iterable, Iterator, Sequence
from itertools import count, pairwise
from typing import NamedTuple

from ffcli.errors import Error, unknown
from ffcli.render.picture.boxes import MAX_NESTING, Box, Item, around, path_to, span
from ffcli.render.picture.outline import Outline
from ffcli.render.picture.steps import Face, Step

#: By default, boxes are opened while the picture has no more nodes than this, nor more of them one below another.
MAX_TILES = 50
MAX_ROWS = 32


class Choice(NamedTuple):
    root: Box
    #: For look-up only. A repeat is not in it: it is as open as the member that it shows.
    opened: frozenset[Box]
    #: The member that each repeat shows, if not its first.
    members: dict[Box, Item]
    #: The step that was asked for by name.
    focus: int | None = None


def choose(outline: Outline, *, depth: int | None = None, focus: str | None = None, expand: bool = False) -> Choice:
    if depth is not None and (expand or depth < 0):
        cause = "--expand shows every level, so it cannot go with --depth"
        raise Error(cause if expand else f"the depth must be 0 or more, found {depth}")
    root, step = (outline.root, None) if focus is None else _focused(outline, focus)
    witness = outline.decomposition.witness if outline.decomposition else None
    wanted = [i for i in span(root) if outline.steps[i].name in map(str, witness)] if witness else []
    paths = [list(path_to(root, range(i, i + 1))) for i in ([step] if step is not None else wanted)]
    pairs = (pair for path in paths for pair in pairwise(path))
    members = {box: inner for box, inner in pairs if isinstance(box, Box) and box.kind == "repeat"}
    choice = Choice(root, frozenset(), members, step)
    top = shown(choice, root)
    forced = {box for path in paths for box in path if isinstance(box, Box)}
    if depth is None and not expand and len(span(top)) > MAX_TILES:
        opened = _within_budget(outline.steps, choice, forced)
    else:
        opened = _to_depth(choice, top, depth)
    return choice._replace(opened=frozenset(opened))


def shown(choice: Choice, item: Item) -> Item:
    """What is drawn for an item: one member for a repeat, and otherwise itself."""
    if isinstance(item, Box) and item.kind == "repeat":
        return choice.members.get(item, item.children[0])
    return item


def _to_depth(choice: Choice, item: Item, depth: int | None) -> Iterator[Box]:
    if isinstance(item, Box) and depth != -1:
        yield item
        for child in item.children:
            yield from _to_depth(choice, shown(choice, child), None if depth is None else depth - 1)


def _within_budget(steps: Sequence[Step], choice: Choice, forced: set[Box]) -> Iterator[Box]:
    """Open first the boxes that stand for the most steps, which a repeated block does."""
    top = shown(choice, choice.root)
    queue = [(False, 0, 0, 1, [top])] if isinstance(top, Box) else []
    arrival = count(1)
    tiles = rows = 1
    while queue:
        optional, _, _, copies, boxes = heapq.heappop(queue)
        wider = tiles + sum(len(box.children) - 1 for box in boxes)
        taller = rows + sum(_rows(steps, box) - 1 for box in boxes)
        if optional and (wider > MAX_TILES or taller > MAX_ROWS):
            continue
        tiles, rows = wider, taller
        yield from boxes
        for (free, times, size, _), peers in _peers(steps, choice, boxes, forced).items():
            heapq.heappush(queue, (free, -copies * times * size, next(arrival), copies * times, peers))


def _peers(
    steps: Sequence[Step], choice: Choice, boxes: Iterable[Box], forced: set[Box]
) -> dict[tuple[bool, int, int, Face], list[Box]]:
    """The boxes' children, with those together that look alike and so should be open or closed alike."""
    peers: dict[tuple[bool, int, int, Face], list[Box]] = {}
    for child in (child for box in boxes for child in box.children):
        if isinstance(member := shown(choice, child), Box):
            size = len(span(member))
            key = (member not in forced, len(span(child)) // size, size, steps[member.start].face)
            peers.setdefault(key, []).append(member)
    return peers


def _rows(steps: Sequence[Step], box: Box) -> int:
    """The longest chain among a box's children."""
    row_of: dict[int, int] = {}
    for child in map(span, box.children):
        above = (row_of.get(source, 0) for index in child for source, _ in steps[index].reads)
        row_of.update(dict.fromkeys(child, 1 + max(above, default=0)))
    return max(row_of.values(), default=1)


def _focused(outline: Outline, name: str) -> tuple[Box, int | None]:
    """The smallest box around what has that name, and the step if it is only one."""
    found = _find(outline, name)
    boxes = [item for item in path_to(outline.root, range(found[0], found[-1] + 1)) if isinstance(item, Box)]
    if len(found) > 1:
        return _trimmed(boxes[-1], range(found[0], found[-1] + 1)), None
    return next(box for box in reversed(boxes) if box.kind != "repeat"), found[0]


def _trimmed(box: Box, steps: range) -> Box:
    """Where a scope has no box of its own, as among compositions, one is made of the children that it touches."""
    touched = [child for child in box.children if span(child).start < steps.stop and steps.start < span(child).stop]
    if len(touched) == len(box.children):
        return box
    return around(box.kind if box.kind in ("series", "parallel", "repeat") else "section", touched, box.scope)


def _find(outline: Outline, name: str) -> list[int]:
    """A whole name is preferred to the end of one, and that to one in other letter case."""
    names = _names(outline)
    loose = _loose(name)
    match = name if name in names else None
    match = match or next((known for known in names if _loose(known) == loose), None)
    match = match or next((known for known in names if loose and _loose(known).endswith(f".{loose}")), None)
    if match is None:
        raise unknown("scope or node", name, names, hint="`ffcli infer-shapes` lists the names")
    return names[match]


def _loose(name: str) -> str:
    return name.strip().casefold().replace("/", ".").strip(".")


def _names(outline: Outline) -> dict[str, list[int]]:
    """The steps that go by each name: scopes and stages first, then nodes, then tensors."""
    names: dict[str, list[int]] = {}
    for index, step in enumerate(outline.steps):
        for name in _scope_names(step):
            names.setdefault(name, []).append(index)
    for name, index in _node_names(outline.steps):
        names.setdefault(name, [index])
    for tensor, node in outline.graph.producers.items() if outline.graph else ():
        if node.name in names:
            names.setdefault(tensor, names[node.name])
    return names


def _scope_names(step: Step) -> Iterator[str]:
    if step.stage is not None:
        yield f"stage {step.stage}"
    path = ""
    for part in step.scope[:MAX_NESTING]:
        path = f"{path}.{part}" if path else part
        yield path


def _node_names(steps: Sequence[Step]) -> Iterable[tuple[str, int]]:
    return ((name, index) for index, step in enumerate(steps) for name in step.nodes)
