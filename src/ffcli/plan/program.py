"""What the planner needs to know of a model, whatever the layout."""

from __future__ import annotations

import bisect
import itertools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ffcli.builder.binding import require_bound
from ffcli.errors import Error
from ffcli.ir.dtype import BITS, CONTAINERS, is_float
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import OPERATORS, Op
from ffcli.ir.tensor import MAX_SIZE, integer_shape
from ffcli.ops.source import Weight
from ffcli.parallel.collectives import Placement
from ffcli.parallel.splits import Split, Splits, splits_of
from ffcli.plan.batch import macs_of, trace_batch
from ffcli.plan.blocks import block_bounds, series_cuts
from ffcli.text import quote

#: In mixed precision, every floating-point tensor is held in 16 bits.
FLOAT_BYTES = 2


class Data(NamedTuple):
    """A tensor, as far as its cost goes."""

    shape: tuple[int, ...]
    element_bytes: float
    #: Whether it has a gradient.
    learns: bool
    #: Whether a microbatch has only its share of it.
    scaled: bool
    #: Whether it is a weight, or made from weights alone.
    weight: bool

    @property
    def bytes(self) -> float:
        return math.prod(self.shape) * self.element_bytes


@dataclass(frozen=True, eq=False)
class Task:
    """What nodes that cost the same have in common. A program has one object for each kind."""

    op: Op
    operands: tuple[Data, ...]
    outputs: tuple[Data, ...]
    splits: Splits
    #: The split that divides the batch, if there is one.
    batch: Split | None
    macs: int
    #: The operands that the backward pass needs.
    saved: tuple[int, ...]

    @cached_property
    def learns(self) -> bool:
        return any(output.learns for output in self.outputs)

    @cached_property
    def backward_products(self) -> int:
        """How many products like the forward one the backward pass has: one for each factor with a gradient."""
        learning = [operand for operand in self.operands if operand.learns and self.learns]
        return min(2, len(learning), 1 + any(not operand.weight for operand in learning))

    @cached_property
    def keeps_output(self) -> bool:
        """Whether the backward pass needs the output, as it does for some fused activations too."""
        fused = self.op.fused
        return self.learns and (self.op.saves == "output" or bool(fused and OPERATORS[fused].saves == "output"))


class Layouts(NamedTuple):
    """Where everything is, in a program on a mesh."""

    #: How each computed tensor is made, and how each weight is stored.
    made: Mapping[str, Placement]
    #: How each node reads its operands, in the order of `Program.nodes`.
    read: list[tuple[Placement, ...]]
    #: How each of the model's outputs is left.
    left: Mapping[str, Placement]


_NOTHING = Data((0,), 0, False, False, False)


class Program:
    """A graph with no parallel operator and no symbol, analysed once."""

    def __init__(self, graph: Graph) -> None:
        require_bound(graph, "planning")
        _require_shapes(graph)
        self.graph = graph
        #: The nodes that compute, in order. The rest are sources, which any device can read as it likes.
        self.nodes = [node for node in graph.nodes if node.operands]
        if not self.nodes:
            raise Error("the model computes nothing, so there is nothing to plan")
        self.weights = {node.outputs[0].name for node in graph.nodes if isinstance(node.op, Weight)}
        self.results = set(graph.outputs)
        self.computed = {tensor.name for node in self.nodes for tensor in node.outputs}
        self.operands = [node.operands for node in self.nodes]
        splits = dict(self._splits())
        self.batch = trace_batch(graph, splits)
        self.data = self._data()
        self.tasks = self._tasks(splits)

        #: Tensors that come of a weight or a product. The rest, such as masks, are not worth splitting,
        #: unless they are all that there is.
        self.substantial = set(self.weights)
        for node, task in zip(self.nodes, self.tasks, strict=True):
            if task.macs or not self.substantial.isdisjoint(node.operands):
                self.substantial.update(tensor.name for tensor in node.outputs)
        self.substantial = self.substantial or set(self.computed)
        trunk = {name for name in self.substantial if not self.data[name].weight}
        self.cuts = series_cuts(self.nodes, trunk)
        self.bounds = block_bounds(self.cuts, [id(task) for task in self.tasks], [t.macs > 0 for t in self.tasks])
        #: The block of each node.
        self.blocks = [bisect.bisect(self.bounds, place) - 1 for place in range(len(self.nodes))]

    @cached_property
    def rerun(self) -> list[bool]:
        """Which nodes full recomputation runs again.

        Not those of the last block, whose backward pass follows its forward pass at once. And, as in PyTorch's
        checkpointing, a block stops as soon as it has made the last tensor that its backward pass needs.
        """
        again = [False] * len(self.nodes)
        for start, end in itertools.pairwise(self.bounds[:-1]):
            tasks = enumerate(self.tasks[start:end], start)
            needs = (place + task.keeps_output for place, task in tasks if task.saved or task.keeps_output)
            stop = max(needs, default=start)
            again[start:stop] = [True] * (stop - start)
        return again

    @cached_property
    def indivisible(self) -> Node | None:
        """A node of the trunk that needs the whole batch at once, and so rules out microbatches."""
        return next((node for node in self.batch.gathering if node.outputs[0].name in self.substantial), None)

    def _splits(self) -> Iterator[tuple[str, Splits]]:
        known: dict[tuple[object, ...], Splits] = {}
        for node in self.nodes:
            operands, outputs = self.graph.operand_types(node), [tensor.type for tensor in node.outputs]
            if (key := (node.op, *operands, *outputs)) not in known:
                known[key] = splits_of(node.op, operands, outputs)
            yield node.name, known[key]

    def _data(self) -> dict[str, Data]:
        data = {"": _NOTHING}
        fed = {name for name, node in self.graph.producers.items() if node.op.name == "input"}
        for node in self.graph.nodes:
            operands = [data[name] for name in node.operands]
            if not fed.isdisjoint(node.operands):
                fed.update(tensor.name for tensor in node.outputs)
            learns = node.op.trainable if isinstance(node.op, Weight) else any(x.learns for x in operands)
            for tensor in node.outputs:
                floating = is_float(tensor.dtype)
                data[tensor.name] = Data(
                    integer_shape(tensor.shape) or (),
                    FLOAT_BYTES if floating else (BITS[tensor.dtype] or 8) / 8,
                    learns and floating and tensor.create_grad,
                    tensor.name in self.batch.scaled,
                    tensor.name not in fed and (tensor.name in self.weights or any(x.weight for x in operands)),
                )
        return data

    def _tasks(self, splits: Mapping[str, Splits]) -> list[Task]:
        kinds: dict[tuple[object, ...], Task] = {}
        needed: set[str] = set()  # by the backward pass
        tasks = []
        for node in reversed(self.nodes):
            operands = tuple(self.data[name] for name in node.operands)
            outputs = tuple(self.data[tensor.name] for tensor in node.outputs)
            batch, ways = self.batch.splits.get(node.name), splits[node.name]
            # To need a view of a weight, such as its transpose, is to need the weight.
            viewed = node.op.view and operands[0].weight and any(tensor.name in needed for tensor in node.outputs)
            if (key := (id(ways), operands, outputs, batch, viewed)) not in kinds:
                macs = macs_of(self.graph, node)
                saved = _saved(node.op, ways, operands) if any(output.learns for output in outputs) else ()
                kinds[key] = Task(node.op, operands, outputs, ways, batch, macs, (0,) if viewed else saved)
            tasks.append(kinds[key])
            needed.update(node.operands[index] for index in kinds[key].saved)
        return tasks[::-1]


def _saved(op: Op, splits: Splits, operands: tuple[Data, ...]) -> tuple[int, ...]:
    """The gradient of an operand that the operator is linear in needs the others, but not that one itself."""
    if op.saves != "operands":
        return ()
    groups = [
        {index for index, role in enumerate(split.inputs) if role == "sum"}
        for split in (*splits.allowed.values(), *splits.barred.values())
        if split.size is None
    ]
    needed: set[int] = set()
    for index in (index for index, operand in enumerate(operands) if operand.learns):
        needed |= set(range(len(operands))).difference(*(group for group in groups if index in group))
    return tuple(sorted(needed))


def _require_shapes(graph: Graph) -> None:
    for node in graph.nodes:
        for tensor in node.outputs:
            if tensor.type.dtype in CONTAINERS:
                cause = f"only tensors can be planned for, but {quote(tensor.name)} is an ONNX {tensor.type.dtype}"
                raise Error(cause).within(str(node))
            if tensor.type.shape is None or tensor.type.dtype is None:
                cause = f"planning needs every shape and type, but those of {quote(tensor.name)} are unknown"
                raise Error(cause, hint="`ffcli infer-shapes` says why").within(str(node))
            if math.prod(integer_shape(tensor.shape) or ()) > MAX_SIZE:
                raise Error(f"{quote(tensor.name)} is past the planner's limit of 2^63 elements").within(str(node))
