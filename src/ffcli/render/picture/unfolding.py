"""Unfolding: choosing the box that is a picture's subject, and the boxes that are open in it.

**The problem.** Folding gives a tree of boxes, and any choice of open ones is a true picture. The default choice should
show where the model's work is, draw like things alike, and stay small enough to read.

**The method** is greedy. Boxes are sorted into *kinds* by name and by their layers, so that a U-Net's down and up
blocks are one kind, and a kind opens together or not at all. The *worth* of a kind is its share of the model's
multiply-accumulates, parameters and layers. The worthiest closed kind is opened next, unless an estimate of the
drawing would then have too many tiles, rows, columns or edges. Each opening gives a view. The last is the default,
and the earlier ones are there to fall back on if Graphviz lays it out too wide.
"""

from __future__ import annotations

import re
from bisect import bisect
from collections import defaultdict
from collections.abc import Container, Hashable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple, TypeVar

from ffcli.analysis.scopes import stem
from ffcli.errors import Error, unknown
from ffcli.render.picture.folding.boxes import MAX_NESTING, Box, Item, around, is_a, path_to, span
from ffcli.render.picture.leaves.leaf import Appearance, Leaf
from ffcli.render.picture.outline import Outline

MAX_TILES = 54
MAX_ROWS = 44
MAX_COLUMNS = 8
MAX_LINKS = 130
#: A box with no layer in it, such as a mask's, is opened only if it has this share of the work.
_LEAST_SHARE_OF_GLUE = 0.25
#: An edge that passes a row takes this much of a tile's width.
_EDGE_COLUMNS = 0.25
#: A box counts for this much of what it would one level further out, so that the picture has breadth before depth.
_DEPTH_DISCOUNT = 0.9
#: Of so many like boxes that cannot all be opened, the first is opened as an example.
_MANY_ALIKE = 6
#: Once a box has had to stay closed, those with less than this share of its worth are not opened in its place.
_LEAST_WORTH = 0.1
#: One box of this worth may take the picture past its limits by this factor, rather than hide the bulk of the model.
_MAJOR_WORTH, _MAJOR_ALLOWANCE = 0.25, 1.3
#: Names that differ only in this are of a model's two halves, which are drawn alike.
_MIRRORED = re.compile(r"^(down|up|(en|de)c(oder)?)(_|$)")

_T = TypeVar("_T")


class Unfolding(NamedTuple):
    """What to show of an outline: one box, which boxes in it are open, and which copy of each repeat."""

    root: Box
    #: For look-up only. A repeat is not in it: it is as open as the copy that it shows.
    opened: frozenset[Box]
    #: The copy that each repeat shows, if not its first.
    copies: dict[Box, Item]
    #: The leaf that was asked for by name.
    focus: int | None = None

    def shown(self, item: Item) -> Item:
        """What is drawn for an item: one copy for a repeat, and otherwise itself."""
        if isinstance(item, Box) and item.kind == "repeat":
            return self.copies.get(item, item.children[0])
        return item


def unfold(outline: Outline, *, depth: int | None = None, focus: str | None = None, expand: bool = False) -> Unfolding:
    """The view that the options of the same names ask for."""
    return unfoldings(outline, depth=depth, focus=focus, expand=expand)[-1]


def unfoldings(
    outline: Outline, *, depth: int | None = None, focus: str | None = None, expand: bool = False
) -> list[Unfolding]:
    """Ever fuller views, up to the one that the options ask for. With `depth` or `expand` there is only that one."""
    if depth is not None and (expand or depth < 0):
        cause = "--expand shows every level, so it cannot go with --depth"
        raise Error(cause if expand else f"the depth must be 0 or more, found {depth}")
    root, leaf = (outline.root, None) if focus is None else _focused(outline, focus)
    wanted = _marked_leaves(outline, root) if leaf is None else [leaf]
    paths = [list(path_to(root, range(index, index + 1))) for index in wanted]
    copies: dict[Box, Item] = {}
    for path in paths:
        copies.update((box, inner) for box, inner in pairwise(path) if isinstance(box, Box) and box.kind == "repeat")
    unfolding = Unfolding(root, frozenset(), copies, leaf)
    if depth is None and not expand:
        forced = {box for path in paths for box in path if isinstance(box, Box)}
        return [unfolding._replace(opened=opened) for opened in _Opener(outline, unfolding, forced).steps()]
    return [unfolding._replace(opened=frozenset(_to_depth(unfolding, unfolding.shown(root), depth)))]


def _marked_leaves(outline: Outline, root: Box) -> list[int]:
    """The leaves that must be in sight: a witness, and nodes whose shapes could not be inferred."""
    witness = set(map(str, outline.decomposition.witness or ())) if outline.decomposition else set()
    leaves = outline.leaves
    return [index for index in span(root) if leaves[index].nodes[0] in witness or leaves[index].appearance.fault][:8]


def _to_depth(unfolding: Unfolding, item: Item, depth: int | None) -> Iterator[Box]:
    if isinstance(item, Box) and depth != -1:
        yield item
        for child in item.children:
            yield from _to_depth(unfolding, unfolding.shown(child), None if depth is None else depth - 1)


class _Size(NamedTuple):
    tiles: int = 1
    rows: int = 1
    columns: float = 1


class _Candidate(NamedTuple):
    """Like boxes that are closed, and their share of the work, less for those that lie deep."""

    boxes: list[Box]
    worth: float


class _Opener:
    """Opens boxes one kind at a time, in order of their worth, while the picture stays within its limits."""

    def __init__(self, outline: Outline, unfolding: Unfolding, forced: set[Box]) -> None:
        self._outline, self._unfolding, self._forced = outline, unfolding, forced
        self._top = unfolding.shown(unfolding.root)
        self._edges = {(edge.source, edge.target) for edge in outline.edges_of(unfolding.root) if not edge.loop}
        self._open_kinds: set[Hashable] = set()
        self._shown_elsewhere: set[Box] = set()
        self._kinds: dict[Box, Hashable] = {}
        self._kind_of_operators: dict[tuple[str, ...], Hashable] = {}
        self._inputs: dict[Box, list[set[int]]] = {}

    def steps(self) -> Iterator[frozenset[Box]]:
        """The open boxes at the start, and after each opening."""
        if not isinstance(self._top, Box):
            yield frozenset()
            return
        self._forced.add(self._top)
        self._shown_elsewhere = self._blocks_of_the_main_stage(self._top)
        yield self._open_boxes(self._top)
        refused: dict[Hashable, float] = {}
        while candidates := self._candidates(self._top, refused):
            kind = max(candidates, key=lambda kind: candidates[kind].worth)
            boxes, worth = candidates[kind]
            if worth < _LEAST_WORTH * max(refused.values(), default=0):
                break
            allowance = _MAJOR_ALLOWANCE if len(boxes) == 1 and worth >= _MAJOR_WORTH else 1
            if not self._try(self._open_kinds, kind, allowance):
                refused[kind] = worth
                wants_an_example = len(boxes) >= _MANY_ALIKE or boxes[0].kind == "section"
                if not (wants_an_example and self._try(self._forced, boxes[0])):
                    continue
            yield self._open_boxes(self._top)
        if len(span(self._top)) <= MAX_ROWS:
            yield frozenset(_to_depth(self._unfolding, self._top, None))

    def _open_boxes(self, top: Box) -> frozenset[Box]:
        return frozenset([top, *(box for _, box, _ in self._visible(top, 0) if self._is_open(box))])

    def _candidates(self, top: Box, refused: Container[Hashable]) -> dict[Hashable, _Candidate]:
        """The closed boxes in sight that may be opened, by their kind."""
        candidates: dict[Hashable, _Candidate] = {}
        for item, box, level in self._visible(top, 0):
            if self._is_open(box) or self._is_minor(item, box) or box in self._shown_elsewhere:
                continue
            if (kind := self._kind(box)) not in refused:
                boxes, worth = candidates.get(kind, _Candidate([], 0))
                worth += self._outline.share_of_work(item) * _DEPTH_DISCOUNT**level
                candidates[kind] = _Candidate([*boxes, box], worth)
        return candidates

    def _try(self, chosen: set[_T], more: _T, allowance: float = 1) -> bool:
        """Adds to what is chosen, unless that takes the picture past a limit or further past one."""
        before = self._size(self._top)
        chosen.add(more)
        sizes = zip(before, self._size(self._top), (MAX_TILES, MAX_ROWS, MAX_COLUMNS), strict=True)
        if any(new > max(old, allowance * limit) for old, new, limit in sizes) or self._count_links() > MAX_LINKS:
            chosen.remove(more)
            return False
        return True

    def _is_minor(self, item: Item, box: Box) -> bool:
        """Whether a box is a small computation with no layer in it, such as a mask or a spelt-out activation."""
        is_glue = box.kind == "glue" or (box.kind == "scope" and not self._has_a_layer(box))
        return is_glue and self._outline.share_of_work(item) < _LEAST_SHARE_OF_GLUE

    def _has_a_layer(self, box: Box) -> bool:
        return any(self._outline.leaves[index].appearance.is_layer for index in span(box))

    def _count_links(self) -> int:
        """The number of pairs of tiles that an edge joins."""
        starts = list(self._tile_starts(self._unfolding.root, 0))
        pairs = {(bisect(starts, source), bisect(starts, target)) for source, target in self._edges}
        return sum(source != target for source, target in pairs)

    def _tile_starts(self, item: Item, shift: int) -> Iterator[int]:
        """The first leaf of each tile in an item, as edges count leaves: in the first copy of each repeat."""
        shown = self._unfolding.shown(item)
        shift += span(shown).start - span(item).start
        if isinstance(shown, Box) and self._is_open(shown):
            for child in shown.children:
                yield from self._tile_starts(child, shift)
        else:
            yield span(shown).start - shift

    def _is_open(self, box: Box) -> bool:
        return box in self._forced or (self._kind(box) in self._open_kinds and box not in self._shown_elsewhere)

    def _blocks_of_the_main_stage(self, top: Box) -> set[Box]:
        """The boxes in a pipeline's other stages that have the same layers as a box in the stage with the most work.

        They stay closed, so that a decoder layer is drawn once in full and not in part in every stage.
        """
        shown = self._unfolding.shown
        stages = [item for item in top.children if is_a(shown(item), "stage")]
        if len(stages) < 2:
            return set()
        main = max(stages, key=self._outline.share_of_work)
        layers_of: dict[Item, dict[Box, Hashable]] = {}
        for stage in stages:
            _, *inner = _to_depth(self._unfolding, shown(stage), None)
            layers_of[stage] = {box: tuple(appearance.lines for appearance in self._layers_in(box)) for box in inner}
        in_main = set(layers_of.pop(main).values())
        return {box for boxes in layers_of.values() for box, layers in boxes.items() if layers and layers in in_main}

    def _layers_in(self, box: Box) -> list[Appearance]:
        appearances = (leaf.appearance for leaf in self._outline.leaves[box.start : box.stop])
        return [appearance for appearance in appearances if appearance.family in ("matrix", "attention", "norm")]

    def _visible(self, frame: Box, level: int) -> Iterator[tuple[Item, Box, int]]:
        """The boxes in sight, each after the item that it is drawn for, and with its level."""
        for item in frame.children:
            if isinstance(box := self._unfolding.shown(item), Box):
                yield item, box, level
                if self._is_open(box):
                    yield from self._visible(box, level + 1)

    def _kind(self, box: Box) -> Hashable:
        """Equal for boxes with one name but for its numbers, and for those with the same layers in any sizes."""
        if box not in self._kinds:
            name: Hashable = box
            is_numbered = bool(box.scope) and box.scope[-1].isdigit()
            if box.kind == "scope":
                words = stem(".".join(box.scope[-2:] if is_numbered else box.scope[-1:]))
                name = _MIRRORED.sub("", words), is_numbered
            elif box.kind in ("stage", "block", "section"):
                name = box.kind, box.scope
            appearances = self._layers_in(box)
            if len(appearances) <= 2:
                appearances = [leaf.appearance for leaf in self._outline.leaves[box.start : box.stop]]
            operators = [appearance.operator for appearance in appearances]
            alike = self._kind_of_operators.setdefault((box.kind, *operators), name)
            self._kinds[box] = name if box.kind == "scope" and is_numbered else alike
        return self._kinds[box]

    def _size(self, item: Item) -> _Size:
        """An estimate of an item's drawing, with each child as low as its readers let it be."""
        box = self._unfolding.shown(item)
        if not isinstance(box, Box) or not self._is_open(box):
            return _Size()
        sizes = [self._size(child) for child in box.children]
        inputs = self._inputs_of_children(box)
        # Rows are counted upwards from the bottom of the box.
        bottom = [0] * len(sizes)
        columns: dict[int, float] = defaultdict(float)
        for child in reversed(range(len(sizes))):
            top = bottom[child] + sizes[child].rows
            for row in range(bottom[child], top):
                columns[row] += sizes[child].columns
            for source in inputs[child]:
                bottom[source] = max(bottom[source], top)
        for child, sources in enumerate(inputs):
            for source in sources:
                for row in range(bottom[child] + sizes[child].rows, bottom[source]):
                    columns[row] += _EDGE_COLUMNS
        return _Size(sum(size.tiles for size in sizes), len(columns), max(columns.values(), default=1))

    def _inputs_of_children(self, box: Box) -> list[set[int]]:
        """For each child of a box, the earlier children that it reads."""
        if box not in self._inputs:
            child_of = [number for number, child in enumerate(box.children) for _ in span(child)]
            inputs: list[set[int]] = [set() for _ in box.children]
            for leaf, number in zip(self._outline.leaves[box.start : box.stop], child_of, strict=True):
                for source, _ in leaf.reads:
                    if source in span(box) and child_of[source - box.start] < number:
                        inputs[number].add(child_of[source - box.start])
            self._inputs[box] = inputs
        return self._inputs[box]


def _focused(outline: Outline, name: str) -> tuple[Box, int | None]:
    """The smallest box around what has that name, and the leaf if it is only one."""
    found = _find(outline, name)
    leaves = range(found[0], found[-1] + 1)
    boxes = [item for item in path_to(outline.root, leaves) if isinstance(item, Box)]
    if len(found) > 1:
        return _trimmed(boxes[-1], leaves), None
    return next(box for box in reversed(boxes) if not is_a(box, "repeat")), found[0]


def _trimmed(box: Box, leaves: range) -> Box:
    """Where a scope has no box of its own, as among compositions, one is made of the children that it touches."""
    touched = [child for child in box.children if span(child).start < leaves.stop and leaves.start < span(child).stop]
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
    """The leaves that go by each name: scopes and stages first, then nodes, then titles, then tensors."""
    names: dict[str, list[int]] = {}
    for index, leaf in enumerate(outline.leaves):
        for name in _scope_names(leaf):
            names.setdefault(name, []).append(index)
    for index, leaf in enumerate(outline.leaves):
        for name in (*leaf.nodes, leaf.title):
            names.setdefault(name, [index])
    for tensor, node in outline.graph.producers.items() if outline.graph else ():
        if node.name in names:
            names.setdefault(tensor, names[node.name])
    return names


def _scope_names(leaf: Leaf) -> Sequence[str]:
    scopes = [".".join(leaf.scope[:depth]) for depth in range(1, min(len(leaf.scope), MAX_NESTING) + 1)]
    return scopes if leaf.stage is None else [f"stage {leaf.stage}", *scopes]
