"""Finding the blocks of a model that repeat back to back. Tables, pictures and the planner all ask here.

The input is a listing: nodes in some order, each with a *kind* (equal for two nodes that do the same) and the
earlier outputs that it reads. Names play no part, so an export with no scopes folds as a built-in model does.

A repeat is a stretch of the listing that divides into blocks of one length, such that

1. the blocks have the same kinds in the same order, and
2. they are wired alike. Each operand, in every block, comes from the same place in the block itself, or from the
   same place in the block before (the hidden state), or is the same tensor from outside (a mask), or is a tensor
   from outside that is that block's alone (a cache, or a U-Net's skip connection).

The first is the search for tandem repeats in a string (Main and Lorentz, 1984), which `periodic_runs` does in about
n log n comparisons. The second is checked block against block, in the runs that this leaves.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Literal, NamedTuple

from ffcli.ir.graph import Node

#: Like nodes may be wired in a longer pattern than they are listed in. It is sought up to this multiple.
_MAX_MULTIPLE = 8


class Read(NamedTuple):
    """Output number `port` of the node at position `source` in a listing."""

    source: int
    port: int = 0


class Repeat(NamedTuple):
    """The positions from `start` up to `stop`, in blocks of `period` positions each."""

    start: int
    stop: int
    period: int

    @property
    def copies(self) -> int:
        """The number of whole blocks."""
        return (self.stop - self.start) // self.period

    def blocks(self, first: int, stop: int) -> Repeat:
        """The part that has the blocks from `first` up to `stop`."""
        return Repeat(self.start + first * self.period, self.start + stop * self.period, self.period)


def periodic_runs(tokens: Sequence[Hashable], longest_period: int | None = None) -> Iterator[Repeat]:
    """The longest stretches, of two periods or more, in which each token equals the one a period later.

    They come shortest period first, and may overlap or end in part of a period. A run of period p holds two
    neighbouring multiples of p, so only those are compared: n/p pairs for each p. A pair within a run that is
    already known is passed over.
    """
    numbers: dict[Hashable, int] = {}
    text = [numbers.setdefault(token, len(numbers)) for token in tokens]
    size = len(text)
    if len(numbers) == size:
        return
    known_until = [0] * size
    for period in range(1, min(size // 2, longest_period or size) + 1):
        anchor = 0
        while anchor + period < size:
            if known_until[anchor] > anchor + period:
                anchor = (known_until[anchor] - 1) // period * period
            elif text[anchor] != text[anchor + period]:
                anchor += period
            else:
                start, stop = _extent(text, anchor, period)
                if stop - start >= 2 * period:
                    known_until[start:stop] = [max(known, stop) for known in known_until[start:stop]]
                    yield Repeat(start, stop, period)
                anchor = (stop - 1) // period * period


def _extent(text: list[int], anchor: int, period: int) -> tuple[int, int]:
    twin = anchor + period
    behind = _agreement(anchor, lambda i, j: text[anchor - j : anchor - i] == text[twin - j : twin - i])
    ahead = _agreement(len(text) - twin, lambda i, j: text[anchor + i : anchor + j] == text[twin + i : twin + j])
    return anchor - behind, twin + ahead


def _agreement(most: int, agree: Callable[[int, int], bool]) -> int:
    """How far two sequences agree, by comparing slices that grow while they do and shrink when they do not."""
    length, stride = 0, 1
    while stride:
        if length + stride <= most and agree(length, length + stride):
            length, stride = length + stride, stride * 2
        else:
            stride //= 2
    return length


class _Operand(NamedTuple):
    """Where a block gets one operand. A `private` one is from outside, and no like node of another block reads it."""

    origin: Literal["own", "previous", "private", "shared"]
    #: The position of its maker, counted from the start of the block.
    offset: int
    read: Read


class Listing:
    """Nodes in an order, reduced to what repeats depend on: the kind of each, and what it reads."""

    def __init__(self, kinds: Sequence[Hashable], reads: Sequence[Sequence[Read]]) -> None:
        numbers: dict[Hashable, int] = {}
        self.kinds = [numbers.setdefault(kind, len(numbers)) for kind in kinds]
        self.reads = reads

    @classmethod
    def of_nodes(
        cls, nodes: Sequence[Node], kinds: Sequence[Hashable], tensors: Container[str] | None = None
    ) -> Listing:
        """Only the edges of `tensors` count, if it is given."""
        made: dict[str, Read] = {}
        for position, node in enumerate(nodes):
            for port, tensor in enumerate(node.outputs):
                made[tensor.name] = Read(position, port)
        reads = []
        for node in nodes:
            names = [name for name in node.inputs if name and (tensors is None or name in tensors)]
            # What none of the nodes makes is an output of one that lies far before them all.
            reads.append([made.setdefault(name, Read(-len(nodes) - 1, len(made))) for name in names])
        return cls(kinds, reads)

    @cached_property
    def last_reader(self) -> dict[Read, int]:
        """The position of the last node that reads each tensor."""
        return {read: position for position, reads in enumerate(self.reads) for read in reads}

    @cached_property
    def widths(self) -> list[int]:
        """For each position and for the end, how many tensors are made before it and read at or after it."""
        changes = [0] * (len(self.kinds) + 1)
        for (source, _), reader in self.last_reader.items():
            if 0 <= source < reader:
                changes[source + 1] += 1
                changes[reader + 1] -= 1
        return list(accumulate(changes))

    @cached_property
    def _readers(self) -> dict[tuple[Read, int], range]:
        """For a tensor and a kind, the positions from its first reader of that kind to its last."""
        readers: dict[tuple[Read, int], range] = {}
        for position, (kind, reads) in enumerate(zip(self.kinds, self.reads, strict=True)):
            for read in reads:
                earlier = readers.get((read, kind))
                readers[read, kind] = range(earlier.start if earlier else position, position + 1)
        return readers

    def repeats(
        self,
        bounds: Sequence[int] | None = None,
        tokens: Sequence[Hashable] | None = None,
        *,
        longest_period: int | None = None,
        start_cost: Callable[[int], float] | None = None,
        refine: Callable[[Repeat], Iterable[Repeat]] | None = None,
    ) -> list[Repeat]:
        """Repeats that do not overlap, in order. Where several are possible, the one that hides most nodes wins.

        A block is made of whole *units*, and the result counts in units. By default each node is one. Otherwise
        unit i has the positions from `bounds[i]` up to `bounds[i + 1]`, and like units must have equal `tokens`.

        Where a run has room to shift, its blocks start at the position with the least `start_cost`, which by default
        is its width. `refine` gives the parts of a repeat that the caller has a use for.
        """
        if bounds is None:
            bounds, tokens = range(len(self.kinds) + 1), self.kinds
        elif tokens is None:
            tokens = [tuple(self.kinds[start:stop]) for start, stop in pairwise(bounds)]
        search = _Search(self, bounds, start_cost or (lambda position: self.widths[position]), refine)
        taken = bytearray(len(tokens))
        found: list[Repeat] = []
        for run in sorted(periodic_runs(tokens, longest_period), key=search.hidden_nodes, reverse=True):
            for free in list(re.compile(b"\0+").finditer(taken, run.start, run.stop)):
                for repeat in search.best_within(Repeat(*free.span(), run.period), longest_period):
                    taken[repeat.start : repeat.stop] = b"\1" * (repeat.stop - repeat.start)
                    found.append(repeat)
        return sorted(found)

    def wired_alike(self, run: Repeat) -> Iterator[range]:
        """The stretches of two or more blocks that are wired alike, by block number. `run` counts in nodes."""
        blocks = (self._operands(range(start, start + run.period)) for start in range(*run))
        first = 0
        for number, (before, block) in enumerate(pairwise(blocks), 1):
            if not _continues(before, block, number - first, run.period):
                if number - first > 1:
                    yield range(first, number)
                first = number
        if run.copies - first > 1:
            yield range(first, run.copies)

    def origins(self, block: range) -> set[str]:
        """Where a block's operands come from: some of "own", "previous", "shared" and "private"."""
        return {operand.origin for operand in self._operands(block)}

    def _operands(self, block: range) -> list[_Operand]:
        operands = []
        for position in block:
            for read in self.reads[position]:
                offset = read.source - block.start
                if -len(block) <= offset < len(block):
                    operands.append(_Operand("own" if offset >= 0 else "previous", offset, read))
                else:
                    readers = self._readers[read, self.kinds[position]]
                    is_private = readers[0] in block and readers[-1] in block
                    operands.append(_Operand("private" if is_private else "shared", offset, read))
        return operands


def _continues(before: Sequence[_Operand], block: Sequence[_Operand], number: int, period: int) -> bool:
    """Whether block `number` of a stretch reads as the one before it does, down to which reads are of one tensor."""
    if len(before) != len(block):
        return False
    counterparts: dict[Read, Read] = {}
    for old, new in zip(before, block, strict=True):
        if counterparts.setdefault(new.read, old.read) != old.read:
            return False
        # The first block has no block before it, so whatever is not its own comes from outside.
        first_from_outside = number == 1 and old.origin != "own"
        if new.origin == "shared":
            alike = old.read == new.read and (first_from_outside or old.origin == "shared")
        elif new.origin == "private":
            skips_a_block = -number * period <= new.offset < 0
            alike = not skips_a_block and (old.origin == "private" or (first_from_outside and old.origin != "shared"))
        elif new.origin == "previous" and number == 1:
            alike = first_from_outside
        else:
            alike = (old.origin, old.offset, old.read.port) == (new.origin, new.offset, new.read.port)
        if not alike:
            return False
    return True


class _Search(NamedTuple):
    """The arguments of one call of `Listing.repeats`. Its runs and repeats count in units."""

    listing: Listing
    bounds: Sequence[int]
    start_cost: Callable[[int], float]
    refine: Callable[[Repeat], Iterable[Repeat]] | None

    def hidden_nodes(self, run: Repeat) -> int:
        return (run.copies - 1) * (self.bounds[run.start + run.period] - self.bounds[run.start])

    def best_within(self, run: Repeat, longest_period: int | None) -> list[Repeat]:
        """The repeats within a run of like tokens, at the multiple of its period that hides the most."""
        best: list[Repeat] = []
        most = 0
        for period in range(run.period, (longest_period or run.period * _MAX_MULTIPLE) + 1, run.period):
            longer = run._replace(period=period)
            if longer.copies < 2 or self.hidden_nodes(longer) <= most:
                break
            repeats = list(self._wired(self._aligned(longer)))
            if (hidden := sum(map(self.hidden_nodes, repeats))) > most:
                best, most = repeats, hidden
        return best

    def _aligned(self, run: Repeat) -> Repeat:
        """A whole number of periods, starting where a block would."""
        spare = (run.stop - run.start) % run.period
        start = min(range(run.start + spare, run.start - 1, -1), key=lambda unit: self.start_cost(self.bounds[unit]))
        return Repeat(start, start + run.copies * run.period, run.period)

    def _wired(self, run: Repeat) -> Iterator[Repeat]:
        start, second, stop = (self.bounds[unit] for unit in (run.start, run.start + run.period, run.stop))
        for blocks in self.listing.wired_alike(Repeat(start, stop, second - start)):
            repeat = run.blocks(blocks.start, blocks.stop)
            yield from self.refine(repeat) if self.refine else [repeat]
