"""Which nodes of two graphs correspond, and how those differ.

Graph edit distance is NP-hard, so this is a heuristic that is exact for the usual cases. Nodes are paired by name
first. Pairs then spread along edges: the producers of a pair's first operands are a likely pair, and so are its
like consumers. Spreading back from the outputs pairs all of a renamed copy. The surest pairs are made first: equal
operators with equal histories, then equal operators, then the same kind with other attributes. What edits have
cut off from every pair is found as runs of equal operators in the two orders, as a text diff would.

Exporters number their nodes, so one insertion gives each later name to another node. So the pairing is also made
without the names that end in a number, and whichever finds fewer differences is kept.
"""

from __future__ import annotations

import heapq
import itertools
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from ffcli.analysis.breakdown import operator_name
from ffcli.analysis.measures import node_macs
from ffcli.builder.origins import fresh_symbols
from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr, substitute, symbol
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.tensor import TensorType, spell_shape

#: How many unpaired nodes of each graph are lined up at a time, which takes quadratic time.
_WINDOW = 1000
#: Attributes that hold only names, or what follows from the others.
_IGNORED = ("size_names", "captures", "inner_macs")
#: How sure a pair is.
_SAME_HISTORY, _SAME_OPERATOR, _SAME_KIND = range(3)


class Change(NamedTuple):
    """What differs in a pair of nodes: an attribute, or their op, inputs, shape, macs, output or stage."""

    what: str
    old: Any
    new: Any


class Changed(NamedTuple):
    old: Node
    new: Node
    changes: tuple[Change, ...]


@dataclass(frozen=True)
class Difference:
    """What turns `old` into `new`. It is false if they are the same but for names."""

    old: Graph
    new: Graph
    added: tuple[Node, ...]
    removed: tuple[Node, ...]
    changed: tuple[Changed, ...]
    #: The new name of each paired node that has one.
    renamed: Mapping[str, str]

    def __len__(self) -> int:
        return len(self.added) + len(self.removed) + len(self.changed)


def difference(old: Graph, new: Graph) -> Difference:
    """The nodes that are only in `new`, only in `old`, and in both but unlike."""
    numbers: dict[Hashable, int] = {}
    sides = _Side(old, _renamed_symbols(old, new), numbers), _Side(new, {}, numbers)
    names = [name for name in sides[0].nodes if name in sides[1].nodes]
    by_name = _Pairing(*sides, names).difference()
    # If both have the same weights and inputs, then even names such as `w1` and `w2` mean something.
    sources = [{node.name for node in graph.nodes if not node.inputs} for graph in (old, new)]
    meant = [name for name in names if not name[-1].isdigit() or (sources[0] == sources[1] and name in sources[0])]
    if not by_name or len(meant) == len(names):
        return by_name
    return min(by_name, _Pairing(*sides, meant).difference(), key=len)


def _renamed_symbols(old: Graph, new: Graph) -> dict[str, Dim]:
    """The new name of each symbol that only `old` has, from its place in the inputs."""
    ours, theirs = (
        {n.name: n.outputs[0].type.shape or () for n in g.nodes if n.op.name == "input"} for g in (old, new)
    )
    pairs = [(ours[name], theirs[name]) for name in ours if name in theirs] or zip(
        ours.values(), theirs.values(), strict=False
    )
    found: dict[str, Dim] = {}
    for before, after in (sizes for a, b in pairs if len(a) == len(b) for sizes in zip(a, b, strict=True)):
        lost = str(before) in old.symbols and str(before) not in new.symbols
        if lost and str(after) in new.symbols and str(after) not in old.symbols and after not in found.values():
            found.setdefault(str(before), after)
    return found


class _Side:
    """One graph, with each node reduced to numbers that are equal where two nodes are alike."""

    def __init__(self, graph: Graph, symbols: Mapping[str, Dim], numbers: dict[Hashable, int]) -> None:
        self.graph, self.nodes = graph, {node.name: node for node in graph.nodes}
        # Sizes that depend on data are numbered as they come, so their names say nothing.
        self._symbols = {**dict.fromkeys(fresh_symbols(graph), symbol("u")), **symbols}
        self._attributes: dict[int, dict[str, Any]] = {}
        self.ports = {t.name: (node.name, port) for node in graph.nodes for port, t in enumerate(node.outputs)}
        self.operator: dict[str, int] = {}
        self.history: dict[str, int] = {}
        operators: dict[int, int] = {}
        for node in graph.nodes:
            if id(node.op) not in operators:
                operators[id(node.op)] = numbers.setdefault(
                    (node.op.name, repr(self.attributes(node.op))), len(numbers)
                )
            self.operator[node.name] = operators[id(node.op)]
            reads = tuple((self.history[self.ports[x][0]], self.ports[x][1]) if x else None for x in node.inputs)
            self.history[node.name] = numbers.setdefault((self.operator[node.name], reads), len(numbers))

    def attributes(self, op: Op) -> dict[str, Any]:
        """An operator's attributes, with an ONNX operator's own among them, and no names from its subgraphs."""
        if id(op) not in self._attributes:
            found = op.substitute(self._symbols).attrs()
            captures = {name: number for number, name in enumerate(found.get("captures", ()))}
            found |= _without_names(found.pop("attributes", {}), captures)
            self._attributes[id(op)] = {key: value for key, value in sorted(found.items()) if key not in _IGNORED}
        return self._attributes[id(op)]

    def types(self, node: Node) -> list[TensorType]:
        """A node's results: their shapes, types and pieces."""
        found = []
        for shape, dtype, parallel in (tensor.type[:3] for tensor in node.outputs):
            sizes = shape and tuple(substitute(x, self._symbols) if isinstance(x, Expr) else x for x in shape)
            found.append(TensorType(sizes, dtype, parallel))
        return found

    def macs(self, node: Node) -> int | str | None:
        """A node's multiply-accumulates, which may change with its operands alone."""
        try:
            count = substitute(node_macs(self.graph, node), self._symbols)
        except Error:
            return None
        return count if isinstance(count, int) else str(count)

    def producer(self, tensor: str) -> Node:
        return self.graph.producers[tensor]

    def readers(self, node: Node) -> Iterator[tuple[tuple[int, int], Node]]:
        """Each node that reads one of this one's outputs, with that output's place and the operand's."""
        for port, tensor in enumerate(node.outputs):
            for user in self.graph.consumers[tensor.name]:
                yield (port, user.inputs.index(tensor.name)), user


def _without_names(value: Any, numbers: dict[str, int]) -> Any:
    """Attributes with the tensors of any subgraph numbered in order, and its nodes unnamed."""
    if isinstance(value, list):
        return [_without_names(item, numbers) for item in value]
    if not isinstance(value, dict):
        return value
    found = {}
    for key, item in sorted(value.items()):
        if key in ("inputs", "outputs", "captures") and isinstance(item, list):
            found[key] = [numbers.setdefault(str(name), len(numbers)) for name in item]
        elif key != "name" or "opset" not in value:
            found[key] = _without_names(item, numbers)
    return found


class _Pairing:
    """Pairs the nodes of two graphs, starting from those with the given names."""

    def __init__(self, old: _Side, new: _Side, names: Sequence[str]) -> None:
        self._old, self._new = old, new
        self._to_new, self._to_old = {name: name for name in names}, {name: name for name in names}
        self._queue: list[tuple[int, int, int, str, str]] = []
        self._order = itertools.count()
        for name in names if len(names) < min(len(old.nodes), len(new.nodes)) else ():
            self._offer_neighbours(old.nodes[name], new.nodes[name])
        by_name = set(old.graph.outputs) == set(new.graph.outputs)
        for ours, theirs in zip(old.graph.outputs, old.graph.outputs if by_name else new.graph.outputs, strict=False):
            self._offer(old.producer(ours), new.producer(theirs))
        for ours_in, theirs_in in zip(
            *([n for n in s.graph.nodes if n.op.name == "input"] for s in (old, new)), strict=False
        ):
            self._offer(ours_in, theirs_in, forwards=True)
        self._spread()
        while self._line_up():
            self._spread()
        self._pair_leftovers()

    def _offer(self, old: Node, new: Node, forwards: bool = False) -> None:
        """An operand has one producer but a result many readers, so a step forwards is the less sure."""
        if old.name in self._to_new or new.name in self._to_old or operator_name(old.op) != operator_name(new.op):
            return
        if self._old.history[old.name] == self._new.history[new.name]:
            doubt = _SAME_HISTORY
        else:
            doubt = _SAME_OPERATOR if self._old.operator[old.name] == self._new.operator[new.name] else _SAME_KIND
        heapq.heappush(self._queue, (doubt, forwards, next(self._order), old.name, new.name))

    def _offer_neighbours(self, old: Node, new: Node) -> None:
        for ours, theirs in zip(old.inputs, new.inputs, strict=False):
            if ours and theirs:
                self._offer(self._old.producer(ours), self._new.producer(theirs))
        for side_keys in ((self._old.history, self._new.history), (self._old.operator, self._new.operator), None):
            waiting: defaultdict[Hashable, list[Node]] = defaultdict(list)
            for place, user in reversed(list(self._new.readers(new))):
                if user.name not in self._to_old:
                    waiting[place, side_keys[1][user.name] if side_keys else user.op.title].append(user)
            for place, user in self._old.readers(old) if waiting else ():
                alike = waiting[place, side_keys[0][user.name] if side_keys else user.op.title]
                if alike and user.name not in self._to_new:
                    self._offer(user, alike.pop(), forwards=True)

    def _pair(self, old: str, new: str) -> None:
        if old not in self._to_new and new not in self._to_old:
            self._to_new[old], self._to_old[new] = new, old
            self._offer_neighbours(self._old.nodes[old], self._new.nodes[new])

    def _spread(self) -> None:
        while self._queue:
            self._pair(*heapq.heappop(self._queue)[-2:])

    def _unpaired(self) -> tuple[list[Node], list[Node]]:
        ours = [node for node in self._old.graph.nodes if node.name not in self._to_new]
        return ours, [node for node in self._new.graph.nodes if node.name not in self._to_old]

    def _line_up(self) -> bool:
        """Pair the runs of two or more equal operators among the nodes that are left. Returns whether it found any."""
        ours, theirs = ([node.name for node in nodes if node.inputs][:_WINDOW] for nodes in self._unpaired())
        kinds = [self._old.operator[name] for name in ours], [self._new.operator[name] for name in theirs]
        runs = [run for run in SequenceMatcher(None, *kinds, autojunk=False).get_matching_blocks() if run.size > 1]
        for first, second, size in runs:
            for step in range(size):
                self._pair(ours[first + step], theirs[second + step])
        return bool(runs)

    def _pair_leftovers(self) -> None:
        """Pair a node with the one that has taken its place between paired nodes, and then any that nothing reads."""
        for old in self._unpaired()[0]:
            for (port, place), user in self._old.readers(old):
                inputs = self._new.nodes[self._to_new[user.name]].inputs if user.name in self._to_new else ()
                if place < len(inputs) and inputs[place] and old.inputs:
                    new = self._new.producer(inputs[place])
                    if self._new.ports[inputs[place]][1] == port and self._reads_alike(old, new):
                        self._pair(old.name, new.name)
        for ours, theirs in zip(self._old.graph.outputs, self._new.graph.outputs, strict=False):
            old, new = self._old.producer(ours), self._new.producer(theirs)
            if old.inputs and self._reads_alike(old, new):
                self._pair(old.name, new.name)
        self._spread()
        unread: defaultdict[int, list[str]] = defaultdict(list)
        for new in reversed(self._unpaired()[1]):
            if not any(self._new.readers(new)):
                unread[self._new.history[new.name]].append(new.name)
        for old in self._unpaired()[0]:
            if not any(self._old.readers(old)) and (alike := unread[self._old.history[old.name]]):
                self._pair(old.name, alike.pop())
        self._spread()

    def _reads_alike(self, old: Node, new: Node) -> bool:
        return bool(new.inputs) and self._is_same_tensor(old.inputs[0], new.inputs[0])

    def _is_same_tensor(self, old: str, new: str) -> bool:
        if not old or not new:
            return old == new
        name, port = self._old.ports[old]
        return (self._to_new.get(name), port) == self._new.ports[new]

    def difference(self) -> Difference:
        removed, added = self._unpaired()
        outputs = set(self._old.graph.outputs), set(self._new.graph.outputs)
        changed, renamed = [], {}
        for new in (node for node in self._new.graph.nodes if node.name in self._to_old):
            old = self._old.nodes[self._to_old[new.name]]
            if changes := tuple(self._changes(old, new, outputs)):
                changed.append(Changed(old, new, changes))
            if old.name != new.name:
                renamed[old.name] = new.name
        return Difference(self._old.graph, self._new.graph, tuple(added), tuple(removed), tuple(changed), renamed)

    def _changes(self, old: Node, new: Node, outputs: tuple[set[str], set[str]]) -> Iterator[Change]:
        if operator_name(old.op) != operator_name(new.op):
            yield Change("op", operator_name(old.op), operator_name(new.op))
        elif self._old.operator[old.name] != self._new.operator[new.name]:
            ours, theirs = self._old.attributes(old.op), self._new.attributes(new.op)
            for key in dict.fromkeys((*ours, *theirs)):
                repeats_the_type = key in ("shape", "dtype") and not old.inputs
                if ours.get(key) != theirs.get(key) and not repeats_the_type:
                    yield Change(key, ours.get(key), theirs.get(key))
        if len(old.inputs) != len(new.inputs) or not all(map(self._is_same_tensor, old.inputs, new.inputs)):
            yield Change("inputs", list(old.inputs), list(new.inputs))
        before, after = self._old.types(old), self._new.types(new)
        if before != after:
            typed = [t.dtype for t in before] != [t.dtype for t in after]
            yield Change("shape", *("; ".join(_spell(t, typed) for t in types) for types in (before, after)))
        elif (counts := (self._old.macs(old), self._new.macs(new)))[0] != counts[1]:
            yield Change("macs", *counts)
        was, now = ([t.name in names for t in node.outputs] for node, names in zip((old, new), outputs, strict=True))
        if was != now and (any(was) or any(now)):
            yield Change("output", any(was), any(now))
        if old.stage != new.stage:
            yield Change("stage", old.stage, new.stage)


def _spell(tensor: TensorType, typed: bool) -> str:
    return (
        spell_shape(tensor.shape) + f" {tensor.dtype}" * typed + (f" in {tensor.parallel}" if tensor.parallel else "")
    )
