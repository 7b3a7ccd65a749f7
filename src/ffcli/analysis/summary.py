"""Counting a model's parameters, multiply-accumulates and bytes. What cannot be counted is never taken as zero."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from ffcli.analysis.branches import branches_of, is_if, macs_range
from ffcli.analysis.measures import node_macs, tensor_bytes
from ffcli.analysis.peak import Moment, is_alias, peak_moments
from ffcli.analysis.stored import owners, size_arithmetic
from ffcli.errors import Error
from ffcli.ir.dim import Dim, exact_quotient, maximum, minimum, symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import Tensor
from ffcli.ops.experts import Experts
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
    #: All the parameters but those of the experts that a token is not sent to.
    active_parameters: Amount = Amount()


class Gap(NamedTuple):
    """Why a node's share of a total is unknown."""

    node: Node
    measure: str
    cause: str


class Peak(NamedTuple):
    """The most of `activation_bytes` that is live at once."""

    #: Where it may fall, the likeliest first. There are several if that depends on the symbols' values.
    moments: Sequence[Moment]
    complete: bool

    @property
    def value(self) -> int | str | None:
        """As JSON has it. The maximum is only spelt out, since it may be past the limits on a size's formula."""
        if not self.complete:
            return None
        sizes = [moment.bytes for moment in self.moments] or [0]
        if len(sizes) > 1:
            return f"max({', '.join(map(str, sizes))})"
        return sizes[0] if isinstance(sizes[0], int) else str(sizes[0])

    @property
    def node(self) -> Node | None:
        """Where it falls, if that is known."""
        return self.moments[0].node if len(self.moments) == 1 and self.complete else None


@dataclass(frozen=True)
class Summary:
    graph: Graph
    #: By the name of the node. A weight counts once, at the first node that uses it.
    counts: Mapping[str, Counts]
    gaps: tuple[Gap, ...]
    #: The bytes of each activation that has memory of its own, where they are known.
    activations: Mapping[str, Dim]
    #: For each If, the bytes that may be the peak of one of its branches.
    branch_peaks: Mapping[str, Sequence[Dim]]

    @cached_property
    def total(self) -> Counts:
        return add_up(self.counts.values())

    @cached_property
    def peak(self) -> Peak:
        return Peak(peak_moments(self.graph, self.activations, self.branch_peaks), self.total.activation_bytes.complete)

    @cached_property
    def macs_range(self) -> tuple[Dim, Dim] | None:
        """The least and the most MACs, where they are unknown only because a branch is undecided."""
        return None if self.total.macs.complete else macs_range(self.graph)

    def of(self, nodes: Iterable[Node]) -> Counts:
        return add_up(self.counts[node.name] for node in nodes)


def summarize(graph: Graph) -> Summary:
    """Each node's counts, and the cause of each that is unknown."""
    owner = owners(graph)
    dataless = size_arithmetic(graph).union(owner)
    shares: dict[str, list[Counts]] = {node.name: [] for node in graph.nodes}
    gaps: list[Gap] = []
    explained: set[str] = set()
    activations: dict[str, Dim] = {}
    branch_peaks: dict[str, list[Dim]] = {}
    for node in graph.nodes:
        if not isinstance(node.op, Weight):
            macs = _attempt(node, "macs", gaps, node_macs, graph, node)
            made = Amount() if node.name in dataless else _activations(node, gaps, explained, activations)
            if is_if(node.op) and made.complete:
                made = _attempt(node, "activation_bytes", gaps, _branch_bytes, graph, node, made.known, branch_peaks)
            shares[node.name].append(Counts(macs=macs, activation_bytes=made))
        elif not (node.op.statistic or _used_as_statistic(graph, node)):
            user = owner[node.name]
            active = _attempt(user, "active_parameters", gaps, _active_parameters, graph, node.op, user)
            shares[user.name].append(_weight(node, node.op, gaps)._replace(active_parameters=active))
    counts = {name: add_up(parts) for name, parts in shares.items()}
    return Summary(graph, counts, tuple(gaps), activations, branch_peaks)


def add_up(parts: Iterable[Counts]) -> Counts:
    """The sum of each measure. Layers repeat, so equal parts are counted and not added one by one."""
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


def _active_parameters(graph: Graph, weight: Weight, user: Node) -> Dim:
    """How many of a weight's parameters one token goes through."""
    if isinstance(user.op, Experts):
        chosen = graph.tensors[user.inputs[1]].shape[-1]
        return weight.parameters // user.op.experts * minimum(chosen, user.op.experts)
    if user.op.family == "foreign" and user.op.title in ("MoE", "QMoE") and weight.shape:
        return weight.parameters // weight.shape[0] * int(vars(user.op)["attributes"].get("k", 1))
    if (product := _grouped_product(graph, user)) and weight.shape:
        return weight.parameters // weight.shape[0] * _rows_per_token(graph, product)
    return weight.parameters


def _grouped_product(graph: Graph, user: Node) -> Node | None:
    """The grouped product that a node is, or that it picks the biases for."""
    candidates = [user]
    if user.op.name == "take":
        sums = [reader for reader in graph.consumers[user.outputs[0].name] if reader.op.name == "add"]
        candidates = [graph.producers[name] for reader in sums for name in reader.inputs]
    return next((node for node in candidates if node.op.name == "grouped_matmul"), None)


def _rows_per_token(graph: Graph, product: Node) -> Dim:
    """The first product of a mixture picks a row from the tokens for each expert that each has chosen."""
    for other in graph.consumers[product.inputs[-1]]:
        if (picking := graph.producers[other.inputs[0]]).op.name == "take":
            rows, tokens = picking.outputs[0].shape[0], graph.tensors[picking.inputs[0]].shape[0]
            if (chosen := exact_quotient(rows, tokens)) is not None:
                return chosen
    raise Error("a grouped product does not say how many of its matrices a token goes through")


def _output_bytes(node: Node, activations: dict[str, Dim]) -> Dim:
    for tensor in node.outputs:
        activations[tensor.name] = tensor_bytes(tensor)
    return sum(activations[tensor.name] for tensor in node.outputs)


def _activations(node: Node, gaps: list[Gap], explained: set[str], activations: dict[str, Dim]) -> Amount:
    """The bytes that a node makes. Where sizes are lost, only the first node is blamed, not all that follow it."""
    follows = not explained.isdisjoint(node.inputs)
    made = Amount()
    if not (is_alias(node) or isinstance(node.op, Input)):
        made = _attempt(node, "activation_bytes", [] if follows else gaps, _output_bytes, node, activations)
    if follows or not made.complete:
        explained.update(tensor.name for tensor in node.outputs if None in (tensor.type.shape, tensor.type.dtype))
    return made


def _branch_bytes(graph: Graph, node: Node, outputs: Dim, peaks: dict[str, list[Dim]]) -> Dim:
    """The activations of the larger branch of an If, whose own `outputs` are among them. Records the peaks too."""
    totals = [outputs]
    for branch in map(summarize, branches_of(graph, node).values()):
        total = branch.total.activation_bytes
        if not total.complete or not symbols([total.known]).issubset(graph.symbols):
            raise Error("the size of a tensor in one of its branches is not known")
        totals.append(total.known)
        peaks.setdefault(node.name, []).extend(moment.bytes for moment in branch.peak.moments)
    return maximum(*totals) if len(totals) > 1 else outputs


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
