"""What the edges say about a list of steps: where it is narrow, and whether two ranges are wired alike."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from itertools import accumulate, pairwise

from ffcli.render.picture.steps import Read, Step

#: For each read of a block: "own" or "previous" with a place in that block, or "outer" with what is read.
_Pattern = list[tuple[str, int, Read]]


def cut_widths(steps: Sequence[Step]) -> list[int]:
    """For each index, how many steps before it are read at or after it."""
    last = list(range(len(steps)))
    for index, step in enumerate(steps):
        for source, _ in step.reads:
            last[source] = max(last[source], index)
    changes = [0] * (len(steps) + 1)
    for source, reader in enumerate(last):
        changes[source + 1] += 1
        changes[reader + 1] -= 1
    return list(accumulate(changes))


def alike_stretches(steps: Sequence[Step], start: int, size: int, count: int) -> Iterator[tuple[range, bool]]:
    """Among `count` blocks of `size` steps, the stretches that are wired alike, and whether each is a chain."""
    blocks = [_pattern(steps, start + i * size, size, first=i == 0) for i in range(count)]
    readers = Counter(read for block in blocks for read in {read for kind, _, read in block if kind == "outer"})
    first = 0
    for i, (before, block) in enumerate(pairwise([*blocks, None]), 1):
        if block is None or before is None or not _follows(before, block, readers, opening=i - 1 == first):
            if i - first > 1:
                yield range(first, i), any(kind == "previous" for kind, _, _ in blocks[first + 1])
            first = i


def _pattern(steps: Sequence[Step], start: int, size: int, *, first: bool) -> _Pattern:
    pattern = []
    for step in steps[start : start + size]:
        for read in step.reads:
            place = read.source - start
            kind = "own" if 0 <= place < size else "previous" if -size <= place < 0 and not first else "outer"
            pattern.append((kind, place, read))
    return pattern


def _follows(before: _Pattern, block: _Pattern, readers: Counter[Read], *, opening: bool) -> bool:
    """A stretch's opening block may take from anywhere what the others take from the block before them.

    An outer tensor is either the same for both blocks, as a mask is, or each block's alone, as a cache is.
    """
    if len(before) != len(block):
        return False
    counterparts: dict[Hashable, Read] = {}
    for (old_kind, old_place, old), (kind, place, read) in zip(before, block, strict=True):
        if kind == "previous" and opening:
            same = old_kind != "own"
        elif kind == "outer":
            same = old_kind != "own" and (old == read or (old_kind == kind and readers[old] == readers[read] == 1))
        else:
            same = (old_kind, old_place, old.port) == (kind, place, read.port)
        if not same or counterparts.setdefault(read, old) != old:
            return False
    return True
