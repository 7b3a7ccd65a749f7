"""Following the batch, or the sequence, through a graph by the operators' factors.

An input's axis is one factor of the first operator that reads it, that factor is an axis of the operator's output, and
so on. The result says, for each node, which of its splits divides the samples (or the positions) among devices.
"""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from ffcli.errors import Error, unknown
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import axis_index, integer_shape
from ffcli.ops.attention import Attending
from ffcli.ops.source import Input
from ffcli.parallel.splits import Split, Splits
from ffcli.text import quote

_BATCH_NAME = re.compile(r"(?i)b|bs|bsz|n|.*batch.*")
#: How many inputs the fallback tries for the batch, along each of their first two axes.
_MAX_TRIED = 8
#: In `batch_axes`, the key that stands for every input.
EVERY_INPUT = "*"


@dataclass(frozen=True)
class TracedAxis:
    """Where one axis of the model's inputs goes."""

    size: int
    #: The axis of each input that it starts from.
    inputs: Mapping[str, int] = field(default_factory=dict)
    #: For each node that can work on a part of it, the split that does so.
    splits: Mapping[str, Split] = field(default_factory=dict)
    #: For each tensor that has it along one dimension, outermost there, that dimension.
    axes: Mapping[str, int] = field(default_factory=dict)
    #: The nodes that read it but cannot be split along it, and so need all of it.
    gathering: tuple[Node, ...] = ()
    #: The tensors whose size grows with it.
    scaled: frozenset[str] = frozenset()


class AxisTracer:
    """Finds and follows axes in one graph. `splits` has the splits of each node that has operands."""

    def __init__(self, graph: Graph, splits: Mapping[str, Splits], macs: Mapping[str, int]) -> None:
        self._graph, self._splits, self._macs = graph, splits, macs
        self._nodes = [node for node in graph.nodes if node.name in splits]
        self._shapes: dict[str, tuple[int, ...]] = {}
        for node in graph.nodes:
            tensor = node.outputs[0]
            if isinstance(node.op, Input) and graph.consumers[tensor.name] and (shape := integer_shape(tensor.shape)):
                self._shapes[tensor.name] = shape

    def batch(self, given: Mapping[str, int] | None) -> TracedAxis:
        """The samples: along the axes that the user gives, or else along the size that the model calls its batch."""
        start = self._named_batch() if given is None else self._checked(given)
        if not start:
            return self._guessed_batch() if given is None else TracedAxis(1)
        sizes = {self._shapes[name][axis] for name, axis in start.items()}
        if len(sizes) > 1:
            found = ", ".join(f"{self._shapes[name][axis]} in {quote(name)}" for name, axis in start.items())
            raise Error(f"the batch has several sizes: {found}", hint="name its axes with --batch-axis INPUT=AXIS")
        return self._follow_batch(sizes.pop(), start)

    def sequence(self, batch: TracedAxis) -> TracedAxis:
        """The positions: the axis of an input that becomes the queries of most attention. With none, its size is 1."""
        attention = [node for node in self._nodes if isinstance(node.op, Attending)]
        lengths = {node.outputs[0].shape[-2] for node in attention}
        best, best_reach = TracedAxis(1), 0
        for name in self._largest_inputs():
            for axis, size in enumerate(self._shapes[name]):
                if size > 1 and size in lengths and batch.inputs.get(name) != axis:
                    traced = self._follow(size, {name: axis}, may_gather=True)
                    reach = sum(traced.axes.get(node.outputs[0].name) == _query_axis(node) for node in attention)
                    if reach == len(attention):
                        return traced
                    if reach > best_reach:
                        best, best_reach = traced, reach
        return best

    def _named_batch(self) -> dict[str, int]:
        found: dict[str, dict[str, int]] = {}
        for name, symbols in self._graph.axis_names.items():
            for axis, symbol in enumerate(symbols if name in self._shapes else ()):
                if symbol and _BATCH_NAME.fullmatch(symbol) and ("batch" in symbol.lower() or axis == 0):
                    found.setdefault(symbol, {}).setdefault(name, axis)
        return found[max(found, key=len)] if found else {}

    def _checked(self, given: Mapping[str, int]) -> dict[str, int]:
        start = {}
        for name, axis in given.items():
            if name == EVERY_INPUT:
                fitting = (other for other, shape in self._shapes.items() if -len(shape) <= axis < len(shape))
                start.update({other: axis for other in fitting if other not in given})
                if not start and len(given) == 1:
                    raise Error(f"no input has an axis {axis} for the batch")
            elif name in self._shapes:
                start[name] = axis
            else:
                raise unknown("input", name, self._shapes).within("the batch's axes")
        return {name: axis_index(axis, len(self._shapes[name])) for name, axis in start.items()}

    def _guessed_batch(self) -> TracedAxis:
        """The first size of the largest input, unless samples would then mix and along another size they would not.

        They would mix where that input is a mask, a stacked cache or a sequence-first tensor.
        """
        inputs = self._largest_inputs()
        size = self._shapes[inputs[0]][0] if inputs else 1
        usual = self._follow_batch(size, {name: 0 for name, shape in self._shapes.items() if shape[0] == size})
        if self._keeps_samples_apart(usual):
            return usual
        mixing = [node for node in usual.gathering if self._macs[node.name]]
        for axis in (0, 1) if mixing else (0,):
            for name in inputs:
                shape = self._shapes[name]
                if axis < len(shape) and shape[axis] > 1:
                    other = self._follow_batch(shape[axis], {name: axis})
                    if self._keeps_samples_apart(other):
                        return other
        runs_along_a_sequence = any(node.op.family != "matrix" for node in mixing)
        if runs_along_a_sequence and any(1 in shape[:2] for shape in self._shapes.values()):
            return TracedAxis(1)  # one sample, which leaves no trace to follow
        return usual

    def _largest_inputs(self) -> list[str]:
        return sorted(self._shapes, key=lambda name: -math.prod(self._shapes[name]))[:_MAX_TRIED]

    def _keeps_samples_apart(self, batch: TracedAxis) -> bool:
        """Whether the products divide along it, but for a hundredth of the work, such as that of rotary angles."""
        gathering = {node.name for node in batch.gathering}
        from_inputs, from_products = set(self._shapes), set[str]()
        total = undivided = 0
        for node in self._nodes:
            if from_inputs.isdisjoint(node.operands):
                continue
            outputs = [tensor.name for tensor in node.outputs]
            from_inputs.update(outputs)
            if self._macs[node.name] or not from_products.isdisjoint(node.operands):
                if node.name in gathering:
                    return False
                from_products.update(outputs)
            split = batch.splits.get(node.name)
            total += self._macs[node.name]
            if split is None or "sum" in split.outputs:
                undivided += self._macs[node.name]
        return 100 * undivided <= total

    def _follow_batch(self, size: int, start: Mapping[str, int]) -> TracedAxis:
        if not size:
            raise Error("the batch is empty, so there is nothing to plan", hint="an input's first size is the batch")
        return TracedAxis(1, start) if size == 1 else self._follow(size, start, may_gather=False)

    def _follow(self, size: int, start: Mapping[str, int], *, may_gather: bool) -> TracedAxis:
        """From the inputs in `start`, and from any others that turn out to line up with them."""
        sweep = _Sweep(self._nodes, self._splits, size, start, may_gather)
        others = {name: axis for name, axis in sweep.wanted.items() if name in self._shapes and name not in start}
        if others:
            start = {**start, **others}
            sweep = _Sweep(self._nodes, self._splits, size, start, may_gather)
        scaled = frozenset({*sweep.axes, *sweep.wanted, *sweep.lost})
        return TracedAxis(size, start, sweep.chosen, sweep.axes, tuple(sweep.gathering), scaled)


def _query_axis(node: Node) -> int:
    return len(node.outputs[0].shape) - 2


class _Sweep:
    """One pass forward from the inputs, and one back for tensors, such as masks, that readers line up with them.

    With `may_gather`, a node may split its first operand along the axis and take the rest whole, as attention does
    with its queries and keys. It may not add up over the axis.
    """

    def __init__(
        self, nodes: Sequence[Node], splits: Mapping[str, Splits], size: int, start: Mapping[str, int], may_gather: bool
    ) -> None:
        self._splits, self._size, self._may_gather = splits, size, may_gather
        self._options: dict[int, list[Split]] = {}
        self.axes = dict(start)
        self.chosen: dict[str, Split] = {}
        self.gathering: list[Node] = []
        #: Tensors that have the axis, but not along a known dimension.
        self.lost: set[str] = set()
        #: The dimension along which readers split each tensor.
        self.wanted: dict[str, int] = {}
        for node in nodes:
            self._forward(node)
        for node in reversed(nodes):
            self._backward(node)

    def _forward(self, node: Node) -> None:
        known = {index: self.axes[name] for index, name in enumerate(node.operands) if name in self.axes}
        if not known and self.lost.isdisjoint(node.operands):
            return
        split = next(self._fitting(node, known), None)
        if split:
            self._take(node, split)
            return
        if known:
            self.gathering.append(node)
        self.lost.update(tensor.name for tensor in node.outputs)

    def _fitting(self, node: Node, known: Mapping[int, int]) -> Iterator[Split]:
        options = self._dividing(node)
        if not known:  # pick the trace up again where the output has a dimension of the right size
            shape = node.outputs[0].shape
            for split in options:
                role = split.outputs[0]
                if isinstance(role, int) and shape[role] == self._size and (role == 0) != self._may_gather:
                    yield split
            return
        for split in options:
            if all(split.inputs[index] == axis for index, axis in known.items()):
                yield split
        if self._may_gather and 0 in known:
            yield from (split for split in options if split.inputs[0] == known[0])

    def _backward(self, node: Node) -> None:
        if node.name not in self.chosen:
            asked = {i: self.wanted[tensor.name] for i, tensor in enumerate(node.outputs) if tensor.name in self.wanted}
            for split in self._dividing(node) if asked else ():
                if all(split.outputs[index] == axis for index, axis in asked.items()):
                    self._take(node, split)
                    break
            else:
                return
        for name, role in zip(node.operands, self.chosen[node.name].inputs, strict=True):
            if isinstance(role, int):
                self.wanted[name] = role

    def _dividing(self, node: Node) -> list[Split]:
        """The node's splits that could divide an axis of this size into contiguous parts."""
        splits = self._splits[node.name]
        if id(splits) not in self._options:  # nodes that are alike share one object
            self._options[id(splits)] = [
                split
                for split in splits.allowed.values()
                if isinstance(split.size, int)
                and split.size % self._size == 0
                and splits.contiguous({split.name: self._size})
                and not (self._may_gather and "sum" in split.outputs)
            ]
        return self._options[id(splits)]

    def _take(self, node: Node, split: Split) -> None:
        self.chosen[node.name] = split
        for tensor, role in zip(node.outputs, split.outputs, strict=True):
            if isinstance(role, int):
                self.axes[tensor.name] = role
