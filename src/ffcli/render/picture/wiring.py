"""What the edges say about a list of steps: where it is narrow, and whether two ranges are wired alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from ffcli.render.picture.steps import Face, Read, Step


class _Wire(NamedTuple):
    """One read in a block. A `private` tensor comes from outside, and no like step of another block reads it."""

    origin: Literal["own", "previous", "private", "shared"]
    #: Counted from the start of the block.
    place: int
    read: Read


class Wiring:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._first_use: dict[tuple[Read, Face], int] = {}
        self._last_use: dict[tuple[Read, Face], int] = {}
        last_reader: dict[Read, int] = {}
        for index, step in enumerate(steps):
            for read in step.reads:
                self._first_use.setdefault((read, step.face), index)
                self._last_use[read, step.face] = last_reader[read] = index
        changes = [0] * (len(steps) + 1)
        for (source, _), reader in last_reader.items():
            changes[source + 1] += 1
            changes[max(source, reader) + 1] -= 1
        #: For each index, how many tensors are made before it and read at or after it.
        self.widths = list(accumulate(changes))

    def alike(self, start: int, size: int, count: int) -> Iterator[tuple[range, bool]]:
        """Among `count` blocks of `size` steps, the stretches that are wired alike, and whether each is a chain."""
        blocks = (self._wires(range(start + i * size, start + (i + 1) * size)) for i in range(count))
        first, chained = 0, False
        for i, (before, block) in enumerate(pairwise(blocks), 1):
            if _follows(before, block, opening=i - 1 == first):
                chained = any(wire.origin == "previous" for wire in block)
                continue
            if i - first > 1:
                yield range(first, i), chained
            first = i
        if count - first > 1:
            yield range(first, count), chained

    def _wires(self, block: range) -> list[_Wire]:
        return [
            self._wire(read, step.face, block) for step in self._steps[block.start : block.stop] for read in step.reads
        ]

    def _wire(self, read: Read, reader: Face, block: range) -> _Wire:
        place = read.source - block.start
        if -len(block) <= place < len(block):
            return _Wire("own" if place >= 0 else "previous", place, read)
        private = self._first_use[read, reader] in block and self._last_use[read, reader] in block
        return _Wire("private" if private else "shared", place, read)


def _follows(before: Sequence[_Wire], block: Sequence[_Wire], *, opening: bool) -> bool:
    """Whether two blocks read alike, down to which of their reads are of one tensor."""
    if len(before) != len(block):
        return False
    counterparts: dict[Read, Read] = {}
    return all(
        _matches(old, new, opening) and counterparts.setdefault(new.read, old.read) == old.read
        for old, new in zip(before, block, strict=True)
    )


def _matches(old: _Wire, new: _Wire, opening: bool) -> bool:
    """What comes from outside is the same for both blocks, as a mask is, or each block's alone, as a cache is.

    A stretch's opening block may take from anywhere what the others take from the block before them.
    """
    if new.origin == "shared":
        return old.origin != "own" and old.read == new.read
    if new.origin == "private":
        return old.origin == "private" or (opening and old.origin == "previous")
    if new.origin == "previous" and opening:
        return old.origin != "own"
    return (old.origin, old.place, old.read.port) == (new.origin, new.place, new.read.port)
