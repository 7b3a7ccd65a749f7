"""What shows of an outline once its open boxes are chosen: frames, the tiles in them, and the links between tiles."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ffcli.render.picture.boxes import Box, Item, span
from ffcli.render.picture.choice import Choice, shown
from ffcli.render.picture.outline import Outline
from ffcli.render.picture.steps import Port, Read
from ffcli.render.picture.titles import title


@dataclass(frozen=True, eq=False)
class Part:
    """A frame if it has children, and else a tile: a step or a closed box. It stands for `copies` like it."""

    id: str
    item: Item
    title: str
    copies: int = 1
    children: tuple[Part, ...] = ()


class Link(NamedTuple):
    """The tensors that go from one tile to another, each with the step's output that it is."""

    source: Part
    target: Part
    ports: dict[Read, Port]


class View:
    def __init__(self, outline: Outline, choice: Choice, *, whole_names: bool = False) -> None:
        self.outline, self.choice = outline, choice
        self._whole_names = whole_names
        self._count = 0
        #: The tile that stands for each step.
        self._tiles: list[Part | None] = [None] * len(outline.steps)
        #: For each step, the repeats around it and which of their members it is in, outermost first.
        self._turns: list[tuple[tuple[Box, int], ...]] = [()] * len(outline.steps)
        #: Tiles for the steps beyond the chosen box that are joined to it.
        self.neighbours: dict[int, Part] = {}
        self.top = self._part(choice.root, ())
        self.links = self._links()

    def tile(self, step: int) -> Part | None:
        return self._tiles[step]

    def parts(self, within: Part | None = None) -> Iterator[Part]:
        """Outermost first."""
        stack = [within or self.top]
        while stack:
            yield (part := stack.pop())
            stack += reversed(part.children)

    def joins(self, source: int, target: int) -> bool:
        """Whether an edge between two steps shows. One from a repeat's block to the next does not."""
        turns = zip(self._turns[source], self._turns[target], strict=False)
        fork = next(((a, b) for a, b in turns if a != b), None)
        return self._tiles[source] is not self._tiles[target] and not (fork and fork[0][0] is fork[1][0])

    def _new(self, item: Item, name: str, copies: int = 1, children: Iterable[Part] = ()) -> Part:
        inner = tuple(children)
        self._count += 1
        return Part(f"n{self._count}", item, name, copies, inner)

    def _part(self, item: Item, outer: tuple[str, ...]) -> Part:
        member = shown(self.choice, item)
        copies = len(item.children) if isinstance(item, Box) and member is not item else 1
        name = title(self.outline.steps, item, () if self._whole_names and isinstance(item, int) else outer)
        inner = member.children if isinstance(member, Box) and member in self.choice.opened else ()
        scope = member.scope if isinstance(member, Box) and member.kind == "scope" else outer
        part = self._new(member, name, copies, (self._part(child, scope) for child in inner))
        steps = span(member)
        if not inner:
            self._tiles[steps.start : steps.stop] = [part] * len(steps)
        if isinstance(item, Box) and copies > 1:
            turns = self._turns[steps.start : steps.stop]
            self._turns[item.start : item.stop] = [((item, i), *turn) for i in range(copies) for turn in turns]
            self._tiles[item.start : item.stop] = self._tiles[steps.start : steps.stop] * copies
        return part

    def _links(self) -> list[Link]:
        steps, inside = self.outline.steps, span(self.choice.root)
        links: dict[tuple[Part, Part], Link] = {}
        for index, step in enumerate(steps):
            for read in step.reads:
                if (index in inside or read.source in inside) and self.joins(read.source, index):
                    ends = (self._tile_or_neighbour(read.source), self._tile_or_neighbour(index))
                    link = links.get(ends) or links.setdefault(ends, Link(*ends, {}))
                    link.ports[self._in_first_member(read)] = steps[read.source].face.ports[read.port]
        return list(links.values())

    def _in_first_member(self, read: Read) -> Read:
        """One name for the like outputs of a repeat's members."""
        shift = sum(turn * len(span(repeat.children[0])) for repeat, turn in self._turns[read.source])
        return Read(read.source - shift, read.port)

    def _tile_or_neighbour(self, step: int) -> Part:
        if tile := self._tiles[step] or self.neighbours.get(step):
            return tile
        return self.neighbours.setdefault(step, self._new(step, self.outline.steps[step].name))
