"""The edges that are left when each repeat is drawn once, with the words that say which copies they join.

An edge needs no words if it enters the first copy of a chain or leaves the last. Nor is one from a copy to the next
drawn, since that would be a cycle: it is understood where it starts at the copy's last leaf, and otherwise the leaf
that reads it says so.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeAlias

from ffcli.render.picture.folding.boxes import Box, Item, is_a, name_range, span, title
from ffcli.render.picture.leaves.leaf import Leaf
from ffcli.text import listing

_LISTED_COPIES = 8

#: The repeats around a leaf, outermost first, each with the number of the copy that the leaf is in.
_CopyPath: TypeAlias = tuple[tuple[Box, int], ...]


class Remark(NamedTuple):
    """Words on an edge. They are about repeats, so they show only where no closed box hides those."""

    text: str
    #: The number of leaves in the repeat that it speaks of at each end, or 0 for none.
    source_repeat: int = 0
    target_repeat: int = 0

    def shows(self, source_size: int, target_size: int) -> bool:
        """Whether it applies to an edge between tiles of these numbers of leaves."""
        return source_size <= (self.source_repeat or source_size) and target_size <= (self.target_repeat or target_size)


class Edge(NamedTuple):
    """The like edges of all copies, by the leaves that stand for their ends in the first copies."""

    source: int
    ports: tuple[int, ...]
    target: int
    remarks: tuple[Remark, ...] = ()
    #: For an edge from each copy to the next, the number of leaves in that repeat.
    loop: int = 0


class _Ends(NamedTuple):
    """One of the graph's edges, by the repeats that it leaves and those that it enters."""

    exits: _CopyPath
    entries: _CopyPath
    port: int


class _Group(NamedTuple):
    """What the graph's edges have in common if they are drawn as one. Leaves are those of the first copies."""

    source: int
    target: int
    operand: int
    loop: int


def folded_edges(leaves: Sequence[Leaf], root: Box) -> list[Edge]:
    """The edges that touch `root`, less those from copy to copy that are understood."""
    return _EdgeFolder(leaves, root).edges()


class _EdgeFolder:
    """Groups a graph's edges by where they are drawn, and then words each group.

    A repeat inside another has a box in each outer copy. Its start in the first copies and its size name them all.
    """

    def __init__(self, leaves: Sequence[Leaf], root: Box) -> None:
        self._leaves = leaves
        self._paths: list[_CopyPath] = [()] * len(leaves)
        #: For each leaf, the leaf that is its like in the first copy of each repeat around it.
        self._first = list(range(len(leaves)))
        self._number_copies(root, (), 0)
        self._groups: dict[_Group, dict[_Ends, None]] = {}
        #: The operands that take the copy before's result: a leaf, the operand's index, and the repeat's size.
        self._carried: set[tuple[int, int, int]] = set()
        #: The repeats in which each copy feeds the next, and those that pass on anything but their last leaf's result.
        self._chains: set[tuple[int, int]] = set()
        self._irregular: set[tuple[int, int]] = set()
        inside = span(root)
        for target, leaf in enumerate(leaves):
            for operand, (source, port) in enumerate(leaf.reads):
                if target in inside or source in inside:
                    self._add(source, port, target, operand)

    def _number_copies(self, item: Item, path: _CopyPath, shift: int) -> None:
        if isinstance(item, int):
            self._paths[item], self._first[item] = path, item - shift
        elif item.kind == "repeat":
            for number, child in enumerate(item.children):
                self._number_copies(child, (*path, (item, number)), shift + number * len(span(child)))
        else:
            for child in item.children:
                self._number_copies(child, path, shift)

    def _key(self, repeat: Box) -> tuple[int, int]:
        return self._first[repeat.start], len(span(repeat))

    def _add(self, source: int, port: int, target: int, operand: int) -> None:
        exits, entries, loop = self._paths[source], self._paths[target], 0
        # Pass over the repeats that hold both ends, up to one in which they lie in different copies.
        while exits and entries and exits[0][0] is entries[0][0] and not loop:
            repeat, number = exits[0]
            if number != entries[0][1]:
                loop = len(span(repeat))
                self._carried.add((self._first[target], operand, loop))
                self._chains.add(self._key(repeat))
                is_last_leaf = source == span(repeat.children[number])[-1]
                if not is_last_leaf or len(self._leaves[source].appearance.ports) > 1:
                    self._irregular.add(self._key(repeat))
            exits, entries = exits[1:], entries[1:]
        group = _Group(self._first[source], self._first[target], operand, loop)
        self._groups.setdefault(group, {})[_Ends(exits, entries, port)] = None

    def edges(self) -> list[Edge]:
        """One edge for each group that is drawn."""
        edges = []
        for group, ends in self._groups.items():
            around = (self._first[repeat.start] for repeat, _ in self._paths[group.target])
            if group.loop and not any((start, group.loop) in self._irregular for start in around):
                continue
            ports = tuple(dict.fromkeys(end.port for end in ends))
            remarks = tuple(self._remarks(group, list(ends), len(ports)))
            edges.append(Edge(group.source, ports, group.target, remarks, group.loop))
        return edges

    def _remarks(self, group: _Group, ends: Sequence[_Ends], tensors: int) -> Iterator[Remark]:
        exits, entries = _by_level(end.exits for end in ends), _by_level(end.entries for end in ends)
        for repeat, numbers in exits:
            if numbers != {len(repeat.children) - 1} or self._key(repeat) not in self._chains:
                yield Remark(f"from {_copies(self._leaves, repeat, numbers)}", source_repeat=len(span(repeat)))
        for repeat, numbers in entries:
            size = len(span(repeat))
            if numbers != {0} or (group.target, group.operand, size) not in self._carried:
                one_each = "one " if tensors == len(numbers) > 1 else ""
                yield Remark(f"{one_each}to {_copies(self._leaves, repeat, numbers)}", target_repeat=size)
        if exits and entries and (order := _pairing(ends)):
            yield Remark(order, len(span(exits[0][0])), len(span(entries[0][0])))


def _by_level(paths: Iterable[_CopyPath]) -> list[tuple[Box, set[int]]]:
    """Each repeat that like paths go through, outermost first, with the numbers of the copies that they are in."""
    return [(level[0][0], {number for _, number in level}) for level in zip(*paths, strict=False)]


def _copies(leaves: Sequence[Leaf], repeat: Box, numbers: set[int]) -> str:
    """`each copy`, `layers.3`, or `copies 2-4` where they have no names."""
    if len(numbers) == len(repeat.children):
        return "each copy"
    are_named = is_a(repeat.children[0], "scope", "stage")
    names = [title(leaves, repeat.children[n], repeat.scope) if are_named else f"copy {n + 1}" for n in sorted(numbers)]
    if max(numbers) - min(numbers) == len(numbers) - 1:
        return name_range(names[0], names[-1])
    return listing(names, _LISTED_COPIES)


def _pairing(ends: Sequence[_Ends]) -> str:
    """Which copy of one repeat feeds which of another, where both vary."""
    pairs = sorted({(_numbers(end.entries), _numbers(end.exits)) for end in ends})
    sources = [source for _, source in pairs]
    if len(set(sources)) < 2 or len({target for target, _ in pairs}) < 2:
        return ""
    if sources == sorted(set(sources)):
        return "in order"
    if sources == sorted(set(sources), reverse=True):
        return "in reverse order"
    return "in the order " + listing((".".join(str(number + 1) for number in source) for source in sources), 32)


def _numbers(path: _CopyPath) -> tuple[int, ...]:
    return tuple(number for _, number in path)
