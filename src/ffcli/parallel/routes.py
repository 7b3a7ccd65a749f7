"""A redistribution on a mesh as a sequence of collectives.

The mesh axes that `difference` says must change their role do so one group at a time, and each change is one
collective or a local operation: partial sums to slices is a reduce-scatter, and copies to slices needs no traffic.

The gradient of copies is partial sums and the gradient of partial sums is copies, so the backward pass of a
redistribution is the same transitions in reverse, with those two roles exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple

from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import Layout, Role
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.redistribution import difference

#: The collective for each change of role, with those that shrink a shard ahead of those that grow it.
#: None is a tensor that is on the axis's first device alone. Changes that are not listed move no data.
_COLLECTIVES = {
    ("sum", "slice"): "reduce_scatter",
    (None, "slice"): "scatter",
    ("sum", None): "reduce",
    ("sum", "copy"): "all_reduce",
    ("slice", "slice"): "all_to_all",
    (None, "copy"): "broadcast",
    ("slice", None): "gather",
    ("slice", "copy"): "all_gather",
}

#: The name of the `pad` node that makes a weight's rows divide is the weight's, and then this.
PADDED = ".padded"


class Transition(NamedTuple):
    """One change of role along some mesh axes, which act as one group of devices, numbered in mesh order."""

    axes: tuple[str, ...]
    before: Role | None
    after: Role | None
    #: The other mesh axes that slice the tensor meanwhile.
    sliced: tuple[str, ...]

    @property
    def kind(self) -> str | None:
        """The collective, or None where each device can make its new shard from its old one."""
        before = "slice" if isinstance(self.before, int) else self.before
        after = "slice" if isinstance(self.after, int) else self.after
        return _COLLECTIVES.get((before, after))

    def share(self, sizes: Mapping[str, int]) -> int:
        """The whole tensor, over the larger of what one device holds before and after."""
        axes = self.sliced + self.axes if self.kind == "all_to_all" else self.sliced
        return math.prod(sizes[axis] for axis in axes)


@lru_cache(maxsize=1 << 13)
def route(have: Layout, want: Layout, order: tuple[str, ...]) -> tuple[Transition, ...]:
    """The transitions from one layout to another. `order` has the mesh's axes, outermost first."""
    transitions = []
    while have != want:
        possible = list(_possible_transitions(have, want, order))
        transition = min(possible, key=_urgency) if possible else _way_out(have, want)
        transitions.append(transition)
        have = _after(have, transition, order)
    return tuple(transitions)


def adjoint(forward: Iterable[Transition]) -> tuple[Transition, ...]:
    """The transitions that carry the gradient back."""
    backward = [Transition(axes, _dual(after), _dual(before), sliced) for axes, before, after, sliced in forward]
    return tuple(reversed(backward))


def with_role(layout: Layout, axes: Iterable[str], role: Role | None, order: tuple[str, ...]) -> Layout:
    """The layout with some mesh axes in a new role. If that is a dimension, they slice it innermost."""
    axes = tuple(axes)
    roles = {axis: old for axis, old in layout.roles.items() if axis not in axes}
    if role is not None:
        roles.update(dict.fromkeys(axes, role))
    sliced = [(axis, new) for axis, new in roles.items() if isinstance(new, int)]
    others = [(axis, roles[axis]) for axis in order if isinstance(roles.get(axis), str)]
    return Layout.of(len(layout.shard), sliced + others)


def summed(layout: Layout, order: tuple[str, ...]) -> Layout:
    """The layout once its partial sums are added up."""
    return with_role(layout, layout.sum, "copy", order) if layout.sum else layout


class Redistribution(NamedTuple):
    """A run of parallel operators, from the tensor that enters it to one that is used."""

    source: str
    result: str
    nodes: tuple[Node, ...]
    #: What an input or weight is stored as; for another tensor, the layout that it was made in.
    have: Layout
    want: Layout
    transitions: tuple[Transition, ...] = ()


def redistributions(graph: Graph) -> Iterator[Redistribution]:
    """Each run of parallel operators in a graph with a mesh, once for each tensor of it that is used."""
    runs: dict[str, Redistribution] = {}
    outputs, order = set(graph.outputs), tuple(axis.name for axis in graph.mesh)
    for node in graph.nodes:
        if not isinstance(node.op, ParallelOp):
            continue
        source, result = node.inputs[0], node.outputs[0]
        made, want = graph.tensors[source].type.layout, result.type.layout
        run = runs.get(source) or Redistribution(source, source, (), made, made)
        still_being_stored = node.op.raises and run.have == run.want and _is_stored(graph, run.source)
        have = want if still_being_stored else run.have
        run = runs[result.name] = Redistribution(run.source, result.name, (*run.nodes, node), have, want)
        is_read = any(not isinstance(reader.op, ParallelOp) for reader in graph.consumers[result.name])
        if is_read or result.name in outputs:
            yield run._replace(transitions=route(have, want, order))


def is_padded_weight(graph: Graph, node: Node) -> bool:
    """Whether a node pads a weight so that it can be sliced evenly. The weight is then stored with its padding."""
    return node.op.name == "pad" and node.name.endswith(PADDED) and graph.producers[node.inputs[0]].op.name == "weight"


def _is_stored(graph: Graph, tensor: str) -> bool:
    node = graph.producers[tensor]
    return not node.operands or is_padded_weight(graph, node)


def _possible_transitions(have: Layout, want: Layout, order: tuple[str, ...]) -> Iterator[Transition]:
    """The groups of axes that can go straight to their new role, largest first.

    Only the innermost slices of a dimension can be joined, and new slices can only be cut inside the old.
    """
    now, goal = have.roles, want.roles
    changing: dict[tuple[Role | None, Role | None], list[str]] = {}
    for axis in order:
        before, after = now.get(axis), goal.get(axis)
        if before != after:
            changing.setdefault((before, after), []).append(axis)
    for (before, after), axes in changing.items():
        for group in _runs_of(axes):
            if isinstance(before, int) and have.shard[before][-len(group) :] != group:
                continue
            if isinstance(after, int):
                leaving, entering = difference(have, want, after)
                if leaving or entering[: len(group)] != group:
                    continue
            yield _transition(have, group, before, after)


def _runs_of(axes: list[str]) -> Iterator[tuple[str, ...]]:
    for length in range(len(axes), 0, -1):
        for start in range(len(axes) - length + 1):
            yield tuple(axes[start : start + length])


def _way_out(have: Layout, want: Layout) -> Transition:
    """Where axes block each other, as when two dimensions trade theirs, one of them gathers its slices first."""
    dimension = next(index for index in range(len(have.shard)) if difference(have, want, index)[0])
    return _transition(have, have.shard[dimension][-1:], dimension, "copy")


def _transition(have: Layout, axes: tuple[str, ...], before: Role | None, after: Role | None) -> Transition:
    sliced = tuple(axis for slicing in have.shard for axis in slicing if axis not in axes)
    return Transition(axes, before, after, sliced)


def _after(layout: Layout, transition: Transition, order: tuple[str, ...]) -> Layout:
    return with_role(layout, transition.axes, transition.after, order)


def _dual(role: Role | None) -> Role | None:
    return "sum" if role == "copy" else "copy" if role == "sum" else role


def _urgency(transition: Transition) -> int:
    """What shrinks a shard goes first, so that what follows has less to send."""
    if transition.kind is None:
        return len(_COLLECTIVES) if isinstance(transition.before, int) else -1
    return list(_COLLECTIVES.values()).index(transition.kind)
