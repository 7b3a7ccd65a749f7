"""A plan as a list of actions for each stage. Every device of a stage takes the same ones, on its own pieces."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from ffcli.ir.graph import Node
from ffcli.parallel.collectives import Placement, ordered
from ffcli.plan.entries import gathers
from ffcli.plan.options import left
from ffcli.run.pytorch.microbatches import Microbatches
from ffcli.run.pytorch.spread import DATA, Spread


class Value(NamedTuple):
    """A tensor in one placement."""

    name: str
    placement: Placement
    #: The dimension along which this is only a microbatch of the tensor.
    axis: int | None = None
    #: A source is fetched anew by each block of each stage, and this says by which.
    fetcher: tuple[int, int] | None = None


class Action(NamedTuple):
    """Take a piece of a source, take a microbatch of a piece, redistribute, or run a node."""

    kind: Literal["cut", "share", "move", "compute"]
    #: None stands for an operand that is left out.
    reads: tuple[Value | None, ...]
    writes: tuple[Value, ...]
    node: Node


class Block(NamedTuple):
    #: Each action, with the values that nothing needs after it.
    actions: Sequence[tuple[Action, tuple[Value, ...]]]
    recomputed: bool


class Stage(NamedTuple):
    #: What it receives and hands on. The last stage hands on the model's outputs.
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    weights: tuple[Value, ...]
    blocks: Sequence[Block]


class _Slot(NamedTuple):
    """When an action is taken. Slots sort in that order."""

    stage: int
    block: int
    recomputed: bool
    place: int


class Script:
    def __init__(self, spread: Spread, microbatches: int) -> None:
        self.spread, self.program = spread, spread.program
        self.microbatches = Microbatches(self.program, microbatches, spread.choices.data)
        #: What a redistribution gathers for a node that saves it: dropped, and gathered again in the backward pass.
        self.regathered: set[Value] = set()
        #: What depends on no weight and is the same for every microbatch, and so is made once a step.
        self.fixed: set[Value] = set()
        self._actions: list[tuple[_Slot, Action]] = []
        self._slots: dict[Value, _Slot] = {}
        self._made = {name: Value(name, spread.made(name)) for name in self.program.weights}
        again = spread.choices.recompute == "full"
        self._recomputed = set(itertools.compress(self.program.blocks, self.program.rerun)) if again else set()

        for place in sorted(range(len(self.program.nodes)), key=spread.stages.__getitem__):
            self._add_node(place)
        self.outputs = tuple(map(self._output, self.program.graph.outputs))
        self.stages = list(self._stages())[::-1]

    def _add_node(self, place: int) -> None:
        program, spread = self.program, self.spread
        node, block = program.nodes[place], program.blocks[place]
        slot = _Slot(spread.stages[place], block, block in self._recomputed, place)
        wanted = zip(node.operands, spread.layouts.read[place], self.microbatches.read(node), strict=True)
        reads = tuple(
            self._read(name, spread.filled(want), axis, slot, saved=i in program.tasks[place].saved) if name else None
            for i, (name, want, axis) in enumerate(wanted)
        )
        made = zip(node.outputs, self.microbatches.made(node), strict=True)
        writes = tuple(Value(tensor.name, spread.made(tensor.name), axis) for tensor, axis in made)
        self._made.update((value.name, value) for value in writes)
        self._add(Action("compute", reads, writes, node), slot)

    def _output(self, name: str) -> Value:
        want = left(self.spread.filled(self.spread.layouts.left.get(name, ())))
        end = _Slot(self.spread.stage_count - 1, len(self.program.bounds), False, len(self.program.nodes))
        slot = self._slots.get(self._made[name], end) if name in self._made else end
        return self._read(name, want, self.microbatches.left(name), slot, saved=False)

    def _read(self, name: str, want: Placement, axis: int | None, slot: _Slot, *, saved: bool) -> Value:
        node = self.program.graph.producers[name]
        result = Value(name, want, axis, None if node.operands else slot[:2])
        if name not in self._made:
            return self._add(Action("cut", (), (result,), node), slot)
        value = self._made[name]
        if value.axis != axis:
            value = self._share(value, result, self._slots.get(value, slot))
        if value.placement == want:
            return value
        if saved and gathers(value.placement, want):
            self.regathered.add(result)
        elif slot.recomputed and name in self.program.weights and value.axis is None:
            # Recomputation stops short of this node's result, so it has no use for a weight that is not saved.
            slot = slot._replace(recomputed=self.program.rerun[slot.place])
        return self._add(Action("move", (value,), (result,), node), slot)

    def _share(self, value: Value, result: Value, slot: _Slot) -> Value:
        """A piece has its part of every microbatch only if no axis but the data axis slices its samples."""
        node = self.program.graph.producers[value.name]
        if [axis for axis, role in value.placement if role == result.axis] not in ([], [DATA]):
            joined = ordered((axis, "copy" if role == result.axis else role) for axis, role in value.placement)
            value = self._add(Action("move", (value,), (result._replace(placement=joined, axis=None),), node), slot)
        return self._add(Action("share", (value,), (result._replace(placement=value.placement),), node), slot)

    def _add(self, action: Action, slot: _Slot) -> Value:
        """Take an action, unless an earlier reader has. Returns its first result."""
        first = action.writes[0]
        if first not in self._slots:
            self._actions.append((slot, action))
            self._slots.update(dict.fromkeys(action.writes, slot))
            if first.axis is None and self.fixed.issuperset(filter(None, action.reads)):
                self.fixed.update(value for value in action.writes if value.name not in self.program.substantial)
        return first

    def _stages(self) -> Iterator[Stage]:
        """From the last to the first, following what is still needed."""
        by_stage: list[list[tuple[_Slot, Action]]] = [[] for _ in range(self.spread.stage_count)]
        for slot, action in sorted(self._actions, key=lambda pair: pair[0]):
            by_stage[slot.stage].append((slot, action))
        outputs, wanted = self.outputs, dict[Value, None]()
        for number, actions in reversed(list(enumerate(by_stage))):
            live, blocks = dict.fromkeys(outputs), []
            for (_, _, recomputed), group in itertools.groupby(reversed(actions), key=lambda pair: pair[0][:3]):
                blocks.append(Block([(action, _step_back(action, live)) for _, action in group][::-1], recomputed))
            inputs = tuple(value for value in live if value in self._slots)
            yield Stage(inputs, outputs, tuple(value for value in live if value not in self._slots), blocks[::-1])
            wanted.update(dict.fromkeys(inputs))
            # A chain hands on all that later stages need. Other stages send only what they make.
            outputs = inputs if self.spread.is_chain else tuple(v for v in wanted if self._slots[v].stage == number - 1)


def _step_back(action: Action, live: dict[Value, None]) -> tuple[Value, ...]:
    """Change `live` to what is needed before an action, and return what is not needed after it."""
    reads = dict.fromkeys(filter(None, action.reads))
    spent = tuple(value for value in (*reads, *action.writes) if value not in live)
    for value in action.writes:
        live.pop(value, None)
    live.update(reads)
    return spent
