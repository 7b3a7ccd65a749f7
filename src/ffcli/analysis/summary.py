"""Counting a model's parameters, multiply-accumulates and bytes. What cannot be counted is never taken as zero."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ffcli.analysis.measures import node_macs, tensor_bytes
from ffcli.analysis.stored import owners, size_arithmetic
from ffcli.errors import Error
from ffcli.ir.dim import Dim
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import Tensor
from ffcli.ops.source import Input, Weight


class Amount(NamedTuple):
    """What could be counted, and whether that is all there is."""

    known: Dim = 0
    complete: bool = True

    @property
    def value(self) -> Dim | None:
        return self.known if self.complete else None


class Counts(NamedTuple):
    """The measures of a node, or of several together."""

    parameters: Amount = Amount()
    trainable_parameters: Amount = Amount()
    frozen_parameters: Amount = Amount()
    macs: Amount = Amount()
    weight_bytes: Amount = Amount()
    trainable_weight_bytes: Amount = Amount()
    frozen_weight_bytes: Amount = Amount()
    activation_bytes: Amount = Amount()


class Gap(NamedTuple):
    """Why a node's share of a total is unknown."""

    node: Node
    measure: str
    cause: str


@dataclass(frozen=True)
class Summary:
    graph: Graph
    #: By the name of the node. A weight counts once, at the first node that uses it.
    counts: Mapping[str, Counts]
    gaps: tuple[Gap, ...]

    @cached_property
    def total(self) -> Counts:
        return add_up(self.counts.values())

    def of(self, nodes: Iterable[Node]) -> Counts:
        return add_up(self.counts[node.name] for node in nodes)


def summarize(graph: Graph) -> Summary:
    owner = owners(graph)
    dataless = size_arithmetic(graph).union(owner)
    shares: dict[str, list[Counts]] = {node.name: [] for node in graph.nodes}
    gaps: list[Gap] = []
    explained: set[str] = set()
    for node in graph.nodes:
        if not isinstance(node.op, Weight):
            macs = _attempt(node, "macs", gaps, node_macs, graph, node)
            made = Amount() if node.name in dataless else _activations(node, gaps, explained)
            shares[node.name].append(Counts(macs=macs, activation_bytes=made))
        elif not (node.op.statistic or _used_as_statistic(graph, node)):
            shares[owner[node.name].name].append(_weight(node, node.op, gaps))
    return Summary(graph, {name: add_up(parts) for name, parts in shares.items()}, tuple(gaps))


def add_up(parts: Iterable[Counts]) -> Counts:
    times = Counter(parts)
    if len(times) == times.total() == 1:
        return next(iter(times))
    return Counts(*(_sum(amounts, times.values()) for amounts in zip(*times, strict=True)))


def _sum(amounts: Sequence[Amount], times: Iterable[int]) -> Amount:
    known = sum(amount.known * count for amount, count in zip(amounts, times, strict=True))
    return Amount(known, all(amount.complete for amount in amounts))


def _attempt(node: Node, measure: str, gaps: list[Gap], count: Callable[..., Dim], *arguments: object) -> Amount:
    try:
        return Amount(count(*arguments))
    except Error as error:
        gaps.append(Gap(node, measure, error.cause))
        return Amount(complete=False)


def _weight(node: Node, op: Weight, gaps: list[Gap]) -> Counts:
    count = Amount(op.parameters)
    size = _attempt(node, "weight_bytes", gaps, _stored_bytes, op, node.outputs[0])
    if op.trainable:
        return Counts(parameters=count, trainable_parameters=count, weight_bytes=size, trainable_weight_bytes=size)
    return Counts(parameters=count, frozen_parameters=count, weight_bytes=size, frozen_weight_bytes=size)


def _stored_bytes(op: Weight, tensor: Tensor) -> Dim:
    if op.stored_bytes == "unknown":
        raise Error("it is quantized by a method whose layout is not known")
    return tensor_bytes(tensor) if op.stored_bytes is None else op.stored_bytes


def _bytes(tensors: Sequence[Tensor]) -> Dim:
    return sum(map(tensor_bytes, tensors))


def _activations(node: Node, gaps: list[Gap], explained: set[str]) -> Amount:
    """The bytes that a node makes. Where sizes are lost, only the first node is blamed, not all that follow it."""
    follows = not explained.isdisjoint(node.inputs)
    allocates = not (node.op.view or node.op.family == "parallel" or isinstance(node.op, Input))
    made = _attempt(node, "activation_bytes", [] if follows else gaps, _bytes, node.outputs) if allocates else Amount()
    if follows or not made.complete:
        explained.update(tensor.name for tensor in node.outputs if None in (tensor.type.shape, tensor.type.dtype))
    return made


def _used_as_statistic(graph: Graph, weight: Node) -> bool:
    """Whether it is only ever a running mean or variance, though it was not marked as one."""
    roles = set(_roles(graph, weight.outputs[0].name))
    return bool(roles) and roles <= {"running_mean", "running_var"}


def _roles(graph: Graph, tensor: str) -> Iterator[str]:
    """The operands that a tensor is, looking through operators that only pass it on."""
    pending = [tensor]
    while pending:
        name = pending.pop()
        for node in graph.consumers[name]:
            if node.op.family == "parallel" or node.op.name in ("identity", "cast"):
                pending.append(node.outputs[0].name)
            else:
                yield from (node.op.operand_name(i) for i, operand in enumerate(node.inputs) if operand == name)
