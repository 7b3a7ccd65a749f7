"""Following the batch through a graph, by the operators' factors."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ffcli.errors import Error, within
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import integer_shape
from ffcli.ops.source import Input
from ffcli.parallel.splits import Split, Splits


@dataclass(frozen=True)
class Batch:
    """The number of samples, and where they go."""

    size: int
    #: For each node that can work on a share of the samples, the split that does so.
    splits: Mapping[str, Split]
    #: For each tensor that has the samples along one dimension, outermost there, that dimension.
    axes: Mapping[str, int]
    #: The nodes that read samples but cannot be split along them, and so need the whole batch.
    gathering: tuple[Node, ...]
    #: The tensors whose size grows with the batch.
    scaled: frozenset[str]


def trace_batch(graph: Graph, splits: Mapping[str, Splits]) -> Batch:
    """The batch is the first size of the largest input that is read, or its second in a sequence-first model.

    Such a model has a product, as in a recurrent layer or attention, that cannot be split along the first size.
    """
    read = {name for node in graph.nodes for name in node.operands}
    sources = (node.outputs[0] for node in graph.nodes if isinstance(node.op, Input))
    inputs = {tensor.name: integer_shape(tensor.shape) for tensor in sources if tensor.name in read}
    largest = max((shape for shape in inputs.values() if shape), key=math.prod, default=(1,))
    if not largest[0]:
        raise Error("the batch is empty, so there is nothing to plan", hint="an input's first size is the batch")
    first = _follow(graph, splits, inputs, largest[0], (0,))
    if len(largest) < 2 or not largest[1] or not any(_multiplies(graph, node) for node in first.gathering):
        return first
    second = _follow(graph, splits, inputs, largest[1], (1, 0))
    pooling = (node for node in graph.nodes if (split := second.splits.get(node.name)) and "sum" in split.outputs)
    return first if any(_multiplies(graph, node) for node in (*second.gathering, *pooling)) else second


def _multiplies(graph: Graph, node: Node) -> bool:
    with within(str(node)):
        return bool(node.op.macs(node.outputs[0].shape, *(tensor.shape for tensor in graph.operand_types(node))))


def _follow(
    graph: Graph,
    splits: Mapping[str, Splits],
    inputs: Mapping[str, Sequence[int] | None],
    size: int,
    places: Sequence[int],
) -> Batch:
    """An input has the samples in the first of `places` at which its shape has `size`."""
    axes: dict[str, int] = {}
    for name, shape in inputs.items():
        for place in places:
            if shape and place < len(shape) and shape[place] == size > 1:
                axes.setdefault(name, place)
    chosen: dict[str, Split] = {}
    gathering: list[Node] = []
    lost: set[str] = set()  # tensors that have the samples, but not along a known dimension

    def options(node: Node) -> list[Split]:
        every = splits[node.name]
        divisible = (s for s in every.allowed.values() if isinstance(s.size, int) and s.size % size == 0)
        return [split for split in divisible if every.contiguous({split.name: size})]

    def take(node: Node, split: Split) -> None:
        chosen[node.name] = split
        axes.update(
            (t.name, role) for t, role in zip(node.outputs, split.outputs, strict=True) if isinstance(role, int)
        )

    tasks = [node for node in graph.nodes if node.operands]
    for node in tasks:
        known = {index: axes[name] for index, name in enumerate(node.operands) if name in axes}
        if known:
            fitting = (s for s in options(node) if all(s.inputs[index] == axis for index, axis in known.items()))
        elif not lost.isdisjoint(node.operands):
            fitting = (s for s in options(node) if s.outputs[0] == 0 and node.outputs[0].shape[0] == size)
        else:
            continue
        if split := next(fitting, None):
            take(node, split)
        else:
            gathering += [node] * bool(known)
            lost.update(tensor.name for tensor in node.outputs)

    # What is made from no input, such as a mask, has the batch too if its reader lines it up with one.
    wanted: dict[str, int] = {}
    for node in reversed(tasks):
        asked = {index: wanted[t.name] for index, t in enumerate(node.outputs) if t.name in wanted}
        if asked and node.name not in chosen:
            fitting = (s for s in options(node) if all(s.outputs[index] == axis for index, axis in asked.items()))
            if split := next(fitting, None):
                take(node, split)
        if node.name in chosen:
            roles = zip(node.operands, chosen[node.name].inputs, strict=True)
            wanted.update((name, role) for name, role in roles if isinstance(role, int))
    return Batch(size, chosen, axes, tuple(gathering), frozenset({*axes, *wanted, *lost}))
