"""Adding the boxes that structure alone gives: repeats, and sections of what is still too long."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import groupby, pairwise, takewhile

from ffcli.render.picture.boxes import Box, Item, around, span
from ffcli.render.picture.periods import Run, runs
from ffcli.render.picture.steps import Step
from ffcli.render.picture.wiring import Wiring

#: A box with more children is cut into sections.
MAX_CHILDREN = 48
_MAX_SECTIONS = 12
_LEAST_SECTION = 5
#: A repeat of unnamed blocks must take this many steps out of the picture to be worth its box.
_LEAST_SAVED = 4
#: Three like branches are a query, a key and a value. Many are experts or heads.
_LEAST_BRANCHES = 4
#: Where like steps are wired in a longer pattern than they are listed in, it is sought up to this multiple.
_MAX_MULTIPLE = 8


def folded(steps: Sequence[Step], root: Box) -> Box:
    return _Folder(steps).box(root)


class _Folder:
    def __init__(self, steps: Sequence[Step]) -> None:
        self._steps = steps
        self._wiring = Wiring(steps)
        self._tokens: dict[Hashable, int] = {}
        self._token_of: dict[Box, int] = {}

    def box(self, box: Box) -> Box:
        children = [self.box(child) if isinstance(child, Box) else child for child in box.children]
        return replace(box, children=self._fold(children, box))

    def _fold(self, items: Sequence[Item], parent: Box) -> tuple[Item, ...]:
        return self._sections(list(map(_unwrapped, self._repeats(items, parent))), parent)

    def _token(self, item: Item) -> int:
        """Equal for items of like steps in like boxes. Names play no part, and wiring is compared later."""
        if isinstance(item, int):
            return self._tokens.setdefault(self._steps[item].face, len(self._tokens))
        if item not in self._token_of:
            key = (item.kind, *map(self._token, item.children))
            self._token_of[item] = self._tokens.setdefault(key, len(self._tokens))
        return self._token_of[item]

    def _repeats(self, items: Sequence[Item], parent: Box) -> Sequence[Item]:
        tokens = list(map(self._token, items))
        if len(set(tokens)) == len(tokens):
            return items
        taken = bytearray(len(items))
        found: list[Run] = []
        for run in sorted(runs(tokens), key=lambda run: -self._saved(items, run)):
            for free in list(re.compile(b"\0+").finditer(taken, run.start, run.stop)):
                for repeat in self._wired(items, Run(*free.span(), run.period)):
                    taken[repeat.start : repeat.stop] = b"\1" * (repeat.stop - repeat.start)
                    found.append(repeat)
        result: list[Item] = []
        done = 0
        for start, stop, period in sorted(found):
            members = [self._member(items[i : i + period], parent) for i in range(start, stop, period)]
            result += [*items[done:start], around("repeat", members, parent.scope)]
            done = stop
        return [*result, *items[done:]]

    def _member(self, items: Sequence[Item], parent: Box) -> Item:
        return items[0] if len(items) == 1 else around("block", self._fold(items, parent), parent.scope)

    @staticmethod
    def _block_size(items: Sequence[Item], run: Run) -> int:
        return span(items[run.start + run.period - 1]).stop - span(items[run.start]).start

    def _saved(self, items: Sequence[Item], run: Run) -> int:
        return ((run.stop - run.start) // run.period - 1) * self._block_size(items, run)

    def _wired(self, items: Sequence[Item], run: Run) -> list[Run]:
        """The repeats within a run of like tokens, at the multiple of its period that hides the most."""
        best: list[Run] = []
        most = 0
        for period in range(run.period, run.period * _MAX_MULTIPLE + 1, run.period):
            longer = run._replace(period=period)
            if run.stop - run.start < 2 * period or self._saved(items, longer) <= most:
                break
            repeats = list(self._stretches(items, self._aligned(items, longer)))
            if (saved := sum(self._saved(items, repeat) for repeat in repeats)) > most:
                best, most = repeats, saved
        return best

    def _aligned(self, items: Sequence[Item], run: Run) -> Run:
        """A whole number of periods, starting where a block would."""
        spare = (run.stop - run.start) % run.period
        start = min(range(run.start, run.start + spare + 1), key=lambda i: (*self._seam(items[i]), -i))
        return Run(start, start + run.stop - run.start - spare, run.period)

    def _seam(self, item: Item) -> tuple[int, bool]:
        """How bad a place it is to start a box: a good one has few edges across it, and a layer after it."""
        first = span(item).start
        return self._wiring.widths[first], isinstance(item, int) and self._steps[first].face.family != "matrix"

    def _stretches(self, items: Sequence[Item], run: Run) -> Iterator[Run]:
        count = (run.stop - run.start) // run.period
        first = span(items[run.start]).start
        for blocks, chained in self._wiring.alike(first, self._block_size(items, run), count):
            repeat = Run(run.start + blocks.start * run.period, run.start + blocks.stop * run.period, run.period)
            if _numbered(items[repeat.start : repeat.stop]) or (
                (chained or len(blocks) >= _LEAST_BRANCHES) and self._saved(items, repeat) >= _LEAST_SAVED
            ):
                yield repeat

    def _sections(self, items: Sequence[Item], parent: Box) -> tuple[Item, ...]:
        """Repeats and the opening inputs are landmarks, which stay in sight while what lies between them is boxed."""
        if len(items) <= MAX_CHILDREN:
            return tuple(items)
        inputs = list(takewhile(self._is_source, items[:_MAX_SECTIONS]))
        result = inputs[:]
        for repeats, group in groupby(items[len(inputs) :], lambda i: isinstance(i, Box) and i.kind == "repeat"):
            stretch = list(group)
            result += stretch if repeats or len(stretch) < _LEAST_SECTION else self._cut(stretch, parent)
        return tuple(result if len(result) <= MAX_CHILDREN else self._cut(items, parent))

    def _is_source(self, item: Item) -> bool:
        return isinstance(item, int) and not self._steps[item].reads

    def _cut(self, items: Sequence[Item], parent: Box) -> list[Box]:
        """Sections of about equal length, cut at the best seams."""
        length = max(len(items) // _MAX_SECTIONS, MAX_CHILDREN // 3)
        cuts = [0]
        while len(items) - cuts[-1] > length * 3 // 2:
            aim = cuts[-1] + length
            near = range(aim - length // 2, min(aim + length, len(items) - _LEAST_SECTION))
            cuts.append(min(near, key=lambda i: (*self._seam(items[i]), abs(i - aim))))
        parts = (self._sections(items[start:stop], parent) for start, stop in pairwise([*cuts, len(items)]))
        return [around("section", part, parent.scope) for part in parts]


def _unwrapped(item: Item) -> Item:
    """A scope that holds one repeat and nothing else needs no box around that repeat's."""
    return item.children[0] if isinstance(item, Box) and item.kind == "scope" and len(item.children) == 1 else item


def _numbered(items: Sequence[Item]) -> bool:
    """Whether all are scopes whose names differ only in their digits."""
    stems = {re.sub(r"\d+", "", "/".join(i.scope)) if isinstance(i, Box) and i.kind == "scope" else None for i in items}
    return len(stems) == 1 and None not in stems
