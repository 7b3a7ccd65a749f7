"""Following the batch through a graph, by the operators' factors."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from ffcli.errors import Error, within
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import integer_shape
from ffcli.ops.source import Input
from ffcli.parallel.splits import Split, Splits

#: How many inputs are tried for the batch, along each axis.
_MAX_TRIED = 8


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
    """The batch is the first size of the largest input that is read, if the model's products divide along it.

    They do not where that input is a mask, a stacked cache or a sequence-first tensor. Then the batch is the first
    size of another input, or else a second size, along which they do.
    """
    read = {name for node in graph.nodes for name in node.operands}
    sources = (node.outputs[0] for node in graph.nodes if isinstance(node.op, Input))
    inputs = {t.name: shape for t in sources if t.name in read and (shape := integer_shape(t.shape))}
    size = max(inputs.values(), key=math.prod, default=(1,))[0]
    if not size:
        raise Error("the batch is empty, so there is nothing to plan", hint="an input's first size is the batch")
    usual = _follow(graph, splits, size, {name: 0 for name, shape in inputs.items() if shape[0] == size > 1})
    products = _Products(graph, splits)
    if products.divide_along(usual):
        return usual
    largest = sorted(inputs, key=lambda name: (-math.prod(inputs[name]), name))
    mixing = products.among(usual.gathering)
    for axis in (0, 1) if mixing else (0,):
        for name in [name for name in largest if axis < len(inputs[name]) and inputs[name][axis] > 1][:_MAX_TRIED]:
            if products.divide_along(other := _follow(graph, splits, inputs[name][axis], {name: axis})):
                return other
    if any(_runs_along_a_sequence(graph, node) for node in mixing) and any(1 in s[:2] for s in inputs.values()):
        return _follow(graph, splits, 1, {})  # one sample, which leaves no trace to follow
    return usual


def _runs_along_a_sequence(graph: Graph, product: Node) -> bool:
    """Whether it is attention or a recurrent layer, with a rule that would let it split a batch."""
    return product.op.family != "matrix" and product.op.factors(*graph.operand_types(product)) is not None


class _Products:
    """The nodes that multiply something which comes of an input."""

    def __init__(self, graph: Graph, splits: Mapping[str, Splits]) -> None:
        self._macs: dict[str, int] = {}
        self._later: set[str] = set()  # the tensors that come of those nodes
        fed = {node.outputs[0].name for node in graph.nodes if isinstance(node.op, Input)}
        macs: dict[int, int] = {}  # nodes that are alike share their splits
        for node in graph.nodes:
            if fed.isdisjoint(node.operands):
                continue
            fed.update(tensor.name for tensor in node.outputs)
            if (kind := id(splits[node.name])) not in macs:
                macs[kind] = macs_of(graph, node)
            if macs[kind]:
                self._macs[node.name] = macs[kind]
            if macs[kind] or not self._later.isdisjoint(node.operands):
                self._later.update(tensor.name for tensor in node.outputs)

    def among(self, nodes: Iterable[Node]) -> list[Node]:
        return [node for node in nodes if node.name in self._macs]

    def divide_along(self, batch: Batch) -> bool:
        """Whether samples stay apart. A hundredth of the work may be for all of them, as rotary angles are."""
        if any(node.outputs[0].name in self._later for node in batch.gathering):
            return False
        shares = ((batch.splits.get(name), macs) for name, macs in self._macs.items())
        undivided = sum(macs for split, macs in shares if split is None or "sum" in split.outputs)
        return 100 * undivided <= sum(self._macs.values())


def macs_of(graph: Graph, node: Node) -> int:
    with within(str(node)):
        macs = node.op.macs(node.outputs[0].shape, *(tensor.shape for tensor in graph.operand_types(node)))
    assert isinstance(macs, int)  # a program has no symbols
    return macs


def _follow(graph: Graph, splits: Mapping[str, Splits], size: int, start: Mapping[str, int]) -> Batch:
    """From the inputs in `start`, each along its axis, and from any others that turn out to line up with them."""
    batch, wanted = _sweep(graph, splits, size, start)
    others = {x: axis for x, axis in wanted.items() if x not in start and isinstance(graph.producers[x].op, Input)}
    return _sweep(graph, splits, size, {**start, **others})[0] if others else batch


def _sweep(
    graph: Graph, splits: Mapping[str, Splits], size: int, start: Mapping[str, int]
) -> tuple[Batch, dict[str, int]]:
    """Forward and then back. The second result has the axis along which readers want each tensor."""
    axes = dict(start)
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

    # Any other tensor, such as a mask, has the batch too if its reader lines it up with one.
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
    return Batch(size, chosen, axes, tuple(gathering), frozenset({*axes, *wanted, *lost})), wanted
