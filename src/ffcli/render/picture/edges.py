"""The edges that are left when each repeat is drawn once, with the words that say which copies they join.

An edge needs no words if it enters the first copy of a chain or leaves the last. Nor is one from a copy to the next
drawn, since that would be a cycle: it is understood where it starts at the copy's last leaf, and otherwise the leaf
that reads it says so.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from ffcli.render.picture.boxes import Box, Item, is_a, name_range, span, title
from ffcli.render.picture.leaves import Leaf
from ffcli.text import listing

_LISTED_COPIES = 8

#: The repeats around a leaf, outermost first, each with the number of the copy that the leaf is in.
_Turns: TypeAlias = tuple[tuple[Box, int], ...]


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

    leaves: _Turns
    enters: _Turns
    port: int


def folded_edges(leaves: Sequence[Leaf], root: Box) -> list[Edge]:
    """The edges that touch `root`, less those from copy to copy that are understood."""
    turns: list[_Turns] = [()] * len(leaves)
    first = list(range(len(leaves)))
    _number_copies(root, (), 0, turns, first)
    inside = span(root)
    groups: dict[tuple[int, int, int, int], dict[_Ends, None]] = {}
    #: The operands that take the copy before's result, each with the size of its repeat.
    carried: set[tuple[int, int, int]] = set()
    #: The repeats that carry anything but their last leaf's result, by their first copy's start and their size.
    irregular: set[tuple[int, int]] = set()
    for target, leaf in enumerate(leaves):
        for operand, (source, port) in enumerate(leaf.reads):
            if target not in inside and source not in inside:
                continue
            ours, theirs, loop = turns[source], turns[target], 0
            if ours is theirs:
                ours = theirs = ()
            while ours and theirs and ours[0][0] is theirs[0][0] and not loop:
                repeat, number = ours[0]
                if number != theirs[0][1]:
                    loop = len(span(repeat))
                    carried.add((first[target], operand, loop))
                    if source != span(repeat.children[number])[-1] or len(leaves[source].look.ports) > 1:
                        irregular.add((first[repeat.start], loop))
                ours, theirs = ours[1:], theirs[1:]
            groups.setdefault((first[source], first[target], operand, loop), {})[_Ends(ours, theirs, port)] = None
    chains: set[tuple[int, int]] = set()
    for target, _, size in carried:
        chains.update((first[box.start], size) for box, _ in turns[target] if len(span(box)) == size)
    edges = []
    for (source, target, operand, loop), ends in groups.items():
        if loop and not any((first[box.start], loop) in irregular for box, _ in turns[target]):
            continue
        ports = tuple(dict.fromkeys(end.port for end in ends))
        remarks = []
        leaving, entering = (list(zip(*(end[side] for end in ends), strict=False)) for side in (0, 1))
        for level in leaving:
            repeat = level[0][0]
            size, numbers = len(span(repeat)), {number for _, number in level}
            if numbers != {len(repeat.children) - 1} or (first[repeat.start], size) not in chains:
                remarks.append(Remark(f"from {_copies(leaves, repeat, numbers)}", source_repeat=size))
        for level in entering:
            repeat = level[0][0]
            size, numbers = len(span(repeat)), {number for _, number in level}
            if numbers != {0} or (target, operand, size) not in carried:
                one_each = "one " if len(ports) == len(numbers) > 1 else ""
                remarks.append(Remark(f"{one_each}to {_copies(leaves, repeat, numbers)}", target_repeat=size))
        if leaving and entering and (order := _pairing(list(ends))):
            remarks.append(Remark(order, len(span(leaving[0][0][0])), len(span(entering[0][0][0]))))
        edges.append(Edge(source, ports, target, tuple(remarks), loop))
    return edges


def _number_copies(item: Item, around: _Turns, shift: int, turns: list[_Turns], first: list[int]) -> None:
    """Gives each leaf its `turns`, and the leaf that is its like in the `first` copies."""
    if isinstance(item, int):
        turns[item], first[item] = around, item - shift
    elif item.kind == "repeat":
        for number, child in enumerate(item.children):
            _number_copies(child, (*around, (item, number)), shift + number * len(span(child)), turns, first)
    else:
        for child in item.children:
            _number_copies(child, around, shift, turns, first)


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
    pairs = sorted({(_numbers(end.enters), _numbers(end.leaves)) for end in ends})
    sources = [source for _, source in pairs]
    if len(set(sources)) < 2 or len({target for target, _ in pairs}) < 2:
        return ""
    if sources == sorted(set(sources)):
        return "in order"
    if sources == sorted(set(sources), reverse=True):
        return "in reverse order"
    return "in the order " + listing((".".join(str(number + 1) for number in source) for source in sources), 32)


def _numbers(turns: _Turns) -> tuple[int, ...]:
    return tuple(number for _, number in turns)
