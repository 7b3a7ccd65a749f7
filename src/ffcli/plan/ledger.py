"""Everything that a program pays for under given layouts, each entry charged to one of its nodes."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ffcli.lazy import Array, np
from ffcli.parallel.collectives import Placement
from ffcli.plan.entries import Compute, Entry, Keep, Move, Setting, Store, gathers
from ffcli.plan.program import Data, Layouts, Program


class Copy(NamedTuple):
    """A tensor in one placement. The nodes that read it so share one redistribution."""

    name: str
    placement: Placement
    #: A source is fetched anew in each block, and this is that block. It is None for the rest.
    block: int | None = None


@dataclass
class Holding:
    """A copy, with the places of the node that makes it and of those that read it."""

    data: Data
    placement: Placement
    maker: int
    readers: list[int] = field(default_factory=list)


def copy_read(program: Program, name: str, placement: Placement, place: int) -> Copy:
    return Copy(name, placement, None if name in program.computed else program.blocks[place])


class Ledger:
    """Equal entries are listed once, so that a repeated block is priced once."""

    def __init__(self, program: Program, layouts: Layouts) -> None:
        self.program, self.layouts = program, layouts
        self._numbers: dict[Entry, int] = {}
        self._charges: list[tuple[int, int]] = []
        #: Computed tensors, and weights as they are stored.
        self.activations: dict[Copy, Holding] = {}
        self.weights: dict[str, Holding] = {}
        #: For each copy that a redistribution makes: the place of its first reader, and the move.
        self.moves: dict[Copy, tuple[int, Move]] = {}
        self._storage: dict[Copy, Copy] = {}
        self._kept: set[tuple[Copy, bool]] = set()

        for place in range(len(program.nodes)):
            self._add_node(place)
        for name, placement in layouts.left.items():  # the loss needs these
            maker = self.activations[Copy(name, layouts.made[name])].maker
            self._keep(self._read(name, placement, maker, saved=False), maker)
        for place, move in self.moves.values():
            self._charge(place, move)

        self.entries = list(self._numbers)
        self.places, self.kinds = np.array(self._charges).T
        self._holdings = [holding for holding in self.activations.values() if holding.readers]
        pairs = [(i, holding.maker, place) for i, holding in enumerate(self._holdings) for place in holding.readers]
        self._reads = np.array(pairs, dtype=int).reshape(-1, 3).T
        self._by_block = self.counts(np.array(program.blocks))

    def costs(self, on: Setting) -> Array:
        """A row for each entry, and a column for each field of `Cost`."""
        return np.array([entry.cost(on) for entry in self.entries], dtype=float)

    def counts(self, groups: Array, chosen: Array = None) -> Array:
        """How often each group of nodes is charged each entry, counting only `chosen` nodes if that is given."""
        rows, width = int(groups.max()) + 1, len(self.entries)
        weights = None if chosen is None else chosen[self.places]
        flat = np.bincount(groups[self.places] * width + self.kinds, weights, rows * width)
        return flat.reshape(rows, width).astype(float)

    def by_block(self, costs: Array) -> Array:
        return self._by_block @ costs

    def crossing(self, groups: Array) -> list[Holding]:
        """The activations that are made in one group of nodes and read in another."""
        numbers, makers, readers = self._reads
        return [self._holdings[i] for i in np.unique(numbers[groups[makers] != groups[readers]])]

    def charges(self) -> Iterator[tuple[int, Entry]]:
        return ((place, self.entries[kind]) for place, kind in self._charges)

    def _charge(self, place: int, entry: Entry) -> None:
        self._charges.append((place, self._numbers.setdefault(entry, len(self._numbers))))

    def _add_node(self, place: int) -> None:
        node, task, read = self.program.nodes[place], self.program.tasks[place], self.layouts.read[place]
        operands = [
            self._read(name, placement, place, saved=index in task.saved) if name else None
            for index, (name, placement) in enumerate(zip(self.program.operands[place], read, strict=True))
        ]
        outputs = [Copy(tensor.name, self.layouts.made[tensor.name]) for tensor in node.outputs]
        self._charge(place, Compute(task, read, tuple(copy.placement for copy in outputs)))
        for copy in outputs:
            data = self.program.data[copy.name]
            self.activations[copy] = Holding(data, copy.placement, place)
            if task.op.view and operands[0] and (task.operands[0].weight or task.operands[0].bytes == data.bytes):
                self._storage[copy] = self._storage.get(operands[0], operands[0])
        for index in task.saved:
            self._keep(operands[index], place)
        if task.keeps_output:
            self._keep(outputs[0], place)

    def _read(self, name: str, want: Placement, place: int, *, saved: bool) -> Copy:
        """Note that a node reads a tensor in a placement, and return the copy that it would save."""
        data, have = self.program.data[name], self.layouts.made.get(name, want)
        original = Copy(name, have)
        if name in self.program.weights:
            if name not in self.weights:
                self.weights[name] = Holding(data, have, place)
                self._charge(place, Store(data, have))
            self.weights[name].readers.append(place)
        if have == want:
            self._note_reader(original, place)
            return original
        copy = copy_read(self.program, name, want, place)
        if copy not in self.moves:
            self.moves[copy] = place, Move(data, have, want, False)
            if original in self.activations:
                self._note_reader(original, place)
                self.activations[copy] = Holding(data, want, place)
        self._note_reader(copy, place)
        if saved and gathers(have, want):
            self.moves[copy] = self.moves[copy][0], Move(data, have, want, True)
            return original
        return copy

    def _note_reader(self, copy: Copy, place: int) -> None:
        if holding := self.activations.get(copy):
            holding.readers.append(place)
            if self.program.blocks[holding.maker] != self.program.blocks[place]:
                self._keep(copy, place, checkpoint=True)

    def _keep(self, copy: Copy | None, place: int, *, checkpoint: bool = False) -> None:
        if copy is None:
            return
        copy = self._storage.get(copy, copy)
        if copy.name not in self.program.weights and (copy, checkpoint) not in self._kept:
            self._kept.add((copy, checkpoint))
            self._charge(place, Keep(self.program.data[copy.name], copy.placement, checkpoint))
