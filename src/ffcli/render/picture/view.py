"""What shows of an outline once its open boxes are chosen: frames, the tiles in them, and the links between tiles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ffcli.analysis.repeats import Read
from ffcli.render.picture.folding.boxes import Box, Item, span, title
from ffcli.render.picture.folding.edges import Edge
from ffcli.render.picture.leaves.leaf import PortLabel
from ffcli.render.picture.outline import Outline
from ffcli.render.picture.unfolding import Unfolding

_LONGEST_PATH = 32
_MAX_PARALLEL_LINKS = 3


@dataclass(frozen=True, eq=False)
class Part:
    """A frame if it has children, and else a tile: a leaf or a closed box. It stands for `copies` like it."""

    id: str
    item: Item
    title: str
    copies: int = 1
    children: tuple[Part, ...] = ()
    #: For a stage, the devices that run it.
    devices: str = ""

    @property
    def size(self) -> int:
        """The number of leaves in all its copies."""
        return len(span(self.item)) * self.copies


@dataclass(frozen=True, eq=False)
class Link:
    """The tensors that go from one tile to another, and the words that say which copies they join."""

    source: Part
    target: Part
    remarks: tuple[str, ...]
    ports: dict[Read, PortLabel] = field(default_factory=dict)


class Ordering(NamedTuple):
    """What a series-parallel method added: every tile in `after` waits for every tile in `before`."""

    before: tuple[Part, ...]
    after: tuple[Part, ...]

    @property
    def needs_bar(self) -> bool:
        """Whether a bar between its two sides takes fewer arrows than one for each pair."""
        return len(self.before) * len(self.after) > len(self.before) + len(self.after)


class View:
    """The parts that an unfolding leaves in sight, and what joins them."""

    def __init__(self, outline: Outline, unfolding: Unfolding, *, whole_names: bool = False) -> None:
        self.outline, self.unfolding = outline, unfolding
        self._whole_names = whole_names
        self._count = 0
        #: The tile that stands for each leaf, in whichever copy of a repeat. None is outside the chosen box.
        self.tiles: list[Part | None] = [None] * len(outline.leaves)
        #: Tiles for the leaves beyond the chosen box that are joined to it.
        self.neighbours: dict[int, Part] = {}
        self.top = self._part(unfolding.root, ())
        self.links: list[Link] = []
        #: For each tile, what it reads from the copy before, where that is not understood.
        self.carried: dict[Part, list[Link]] = {}
        self._add_links(outline.edges_of(unfolding.root))
        self.links = _with_bundles(self.links)
        self.orderings = self._orderings()

    def parts(self, within: Part | None = None) -> Iterator[Part]:
        """Outermost first."""
        stack = [within or self.top]
        while stack:
            yield (part := stack.pop())
            stack += reversed(part.children)

    def _new(self, item: Item, name: str, copies: int = 1, children: Iterable[Part] = (), devices: str = "") -> Part:
        inner = tuple(children)
        self._count += 1
        return Part(f"n{self._count}", item, name, copies, inner, devices)

    def _part(self, item: Item, outer: tuple[str, ...]) -> Part:
        shown = self.unfolding.shown(item)
        copies = len(span(item)) // len(span(shown)) if shown is not item else 1
        name = title(self.outline.leaves, item, () if self._whole_names and isinstance(item, int) else outer)
        if isinstance(item, int) and not self._whole_names:
            leaf = self.outline.leaves[item]
            if name not in (leaf.nodes[0], leaf.appearance.operator):
                name = _end_of_path(name)
        inner = shown.children if isinstance(shown, Box) and shown in self.unfolding.opened else ()
        scope = shown.scope if isinstance(shown, Box) and shown.kind == "scope" else outer
        children = (self._part(child, scope) for child in inner)
        part = self._new(shown, name, copies, children, self.outline.devices_of(item))
        one, every = span(shown), span(item)
        tiles = self.tiles[one.start : one.stop] if inner else [part] * len(one)
        self.tiles[every.start : every.stop] = tiles * copies
        return part

    def _add_links(self, edges: Iterable[Edge]) -> None:
        links: dict[tuple[Part, Part, tuple[str, ...], bool], Link] = {}
        for edge in edges:
            source, target = self._tile_or_neighbour(edge.source), self._tile_or_neighbour(edge.target)
            is_hidden = edge.loop <= target.size if edge.loop else source is target
            if is_hidden:
                continue
            remarks = tuple(remark.text for remark in edge.remarks if remark.shows(source.size, target.size))
            key = source, target, remarks, bool(edge.loop)
            if key not in links:
                links[key] = Link(source, target, remarks)
                (self.carried.setdefault(target, []) if edge.loop else self.links).append(links[key])
            for port in edge.ports:
                links[key].ports[Read(edge.source, port)] = self.outline.leaves[edge.source].appearance.ports[port]

    def _tile_or_neighbour(self, leaf: int) -> Part:
        if tile := self.tiles[leaf] or self.neighbours.get(leaf):
            return tile
        return self.neighbours.setdefault(leaf, self._new(leaf, self.outline.leaves[leaf].title))

    def _orderings(self) -> list[Ordering]:
        """Those that `synchronize` added, less the ones within a tile or from one copy of a repeat to the next."""
        found: dict[Ordering, None] = {}
        for barrier in added_barriers(self.outline):
            before, after = (tuple(dict.fromkeys(filter(None, (self.tiles[i] for i in side)))) for side in barrier)
            if before and after and max(span(t.item).start for t in before) < min(span(t.item).start for t in after):
                found[Ordering(before, after)] = None
        return list(found)


def _with_bundles(links: Sequence[Link]) -> list[Link]:
    """Joins the links between two tiles where there are many, as when a closed box feeds each copy of a repeat."""
    between: dict[tuple[Part, Part], list[Link]] = {}
    for link in links:
        between.setdefault((link.source, link.target), []).append(link)
    result = []
    for (source, target), parallel in between.items():
        if len(parallel) <= _MAX_PARALLEL_LINKS:
            result += parallel
            continue
        ports = {read: port for link in parallel for read, port in link.ports.items()}
        result.append(Link(source, target, (f"{len(parallel)} edges, of different copies",), ports))
    return result


def _end_of_path(name: str) -> str:
    """A long path of modules without its first parts, which say least."""
    rest = name
    while len(rest) > _LONGEST_PATH and "." in rest[:-1]:
        rest = rest.partition(".")[2]
    return name if rest == name else f"…{rest}"


def added_barriers(outline: Outline) -> Iterator[tuple[list[int], list[int]]]:
    """For each barrier that `synchronize` added, the leaves before it and those that wait at it."""
    result = outline.decomposition
    if result is None or result.method != "synchronize":
        return
    index = {leaf.nodes[0]: place for place, leaf in enumerate(outline.leaves)}
    for barrier in result.added_orderings:
        before, after = ([index[str(name)] for name in side if str(name) in index] for side in barrier)
        if before and after:
            yield before, after
