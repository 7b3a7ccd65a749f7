"""A redistribution on a mesh as a sequence of collectives, each along one mesh axis.

The gradient of copies is partial sums and the gradient of partial sums is copies, so the backward
pass of a redistribution is the same steps in reverse, with those two roles exchanged.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from typing import NamedTuple, TypeAlias

from ffcli.ir.graph import Graph, Mesh, Node
from ffcli.ir.tensor import Parallel, Role
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.redistribution import spread

#: A tensor's role along each mesh axis that it is spread over. Axes that slice one dimension are outermost first.
Placement: TypeAlias = tuple[tuple[str, Role], ...]

#: The collective for each change of role, with those that shrink a piece ahead of those that grow it.
#: None is a tensor that is on the axis's first device alone. Changes that are not listed move no data.
_KINDS = {
    ("sum", "slice"): "reduce_scatter",
    (None, "slice"): "scatter",
    ("sum", None): "reduce",
    ("sum", "copy"): "all_reduce",
    ("slice", "slice"): "all_to_all",
    (None, "copy"): "broadcast",
    ("slice", None): "gather",
    ("slice", "copy"): "all_gather",
}


class Step(NamedTuple):
    """One change of role along one mesh axis. `others` is the placement along the rest."""

    axis: str
    before: Role | None
    after: Role | None
    others: Placement

    @property
    def kind(self) -> str | None:
        """The collective, or None where each device can make its new piece from its old one."""
        before, after = ("slice" if isinstance(role, int) else role for role in (self.before, self.after))
        return _KINDS.get((before, after))

    def share(self, sizes: Mapping[str, int]) -> int:
        """The whole tensor, over the larger of what one device holds before and after."""
        return slices(self.others, sizes) * (sizes[self.axis] if self.kind == "all_to_all" else 1)


class Redistribution(NamedTuple):
    """A run of parallel operators, from the tensor that enters it to one that is used."""

    source: str
    result: str
    nodes: tuple[Node, ...]
    #: What an input or weight is stored as; for another tensor, the placement that it was made in.
    have: Placement
    want: Placement

    @property
    def steps(self) -> tuple[Step, ...]:
        return steps(self.have, self.want)


def ordered(roles: Iterable[tuple[str, Role]]) -> Placement:
    """The canonical order: by role; within one, slices as given, and sums and copies by name."""
    return tuple(sorted(roles, key=lambda pair: (0, pair[1], "") if isinstance(pair[1], int) else (1, *pair[::-1])))


def placement_of(parallel: Parallel | None) -> Placement:
    return ordered((axis, role) for role in parallel.roles for axis in parallel.axes(role)) if parallel else ()


def parallel_of(placement: Placement, rank: int, mesh: Mesh) -> Parallel:
    sizes = dict(mesh)
    parts = ((role, sizes[axis], (axis,)) for axis, role in placement)
    return spread(rank, parts, mesh) or Parallel((1,) * rank)


def slices(placement: Placement, sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[axis] for axis, role in placement if isinstance(role, int))


@lru_cache(maxsize=1 << 12)
def steps(have: Placement, want: Placement) -> tuple[Step, ...]:
    """Steps from one placement to another. Each slices or joins only the innermost axis of a dimension."""
    now, goal = dict(have), dict(want)
    found = []
    while pending := [axis for axis in now | goal if not _settled(axis, now, goal)]:
        leaving = [axis for axis in pending if _can_leave(axis, now)]
        direct = [_step(axis, now, goal.get(axis)) for axis in leaving if _can_enter(axis, now, goal)]
        sliced = (axis for axis in leaving if isinstance(now.get(axis), int))
        step = min(direct, key=_urgency) if direct else _step(next(sliced), now, "copy")
        found.append(step)
        now = dict(step.others) | ({} if step.after is None else {step.axis: step.after})
    return tuple(found)


def adjoint(forward: Iterable[Step]) -> tuple[Step, ...]:
    """The steps that carry the gradient back."""
    return tuple(
        Step(axis, _dual(after), _dual(before), tuple((name, _dual(role) or 0) for name, role in others))
        for axis, before, after, others in reversed(list(forward))
    )


def redistributions(graph: Graph) -> Iterator[Redistribution]:
    """Each run of parallel operators in a graph with a mesh, once for each tensor of it that is used."""
    runs: dict[str, Redistribution] = {}
    outputs = set(graph.outputs)
    for node in graph.nodes:
        if not isinstance(node.op, ParallelOp):
            continue
        source, result = node.inputs[0], node.outputs[0]
        made = placement_of(graph.tensors[source].type.parallel)
        run = runs.get(source) or Redistribution(source, source, (), made, made)
        want = placement_of(result.type.parallel)
        stored = not graph.producers[run.source].operands and node.op.raises and run.have == run.want
        run = runs[result.name] = Redistribution(
            run.source, result.name, (*run.nodes, node), want if stored else run.have, want
        )
        if result.name in outputs or any(not isinstance(n.op, ParallelOp) for n in graph.consumers[result.name]):
            yield run


def _dual(role: Role | None) -> Role | None:
    return "sum" if role == "copy" else "copy" if role == "sum" else role


def _outer(axis: str, roles: Mapping[str, Role]) -> list[str]:
    """The axes that slice the same dimension, outside this one."""
    same = [other for other, role in roles.items() if role == roles[axis]]
    return same[: same.index(axis)]


def _settled(axis: str, now: Mapping[str, Role], goal: Mapping[str, Role]) -> bool:
    if now.get(axis) != goal.get(axis):
        return False
    return not isinstance(now[axis], int) or _outer(axis, now) == _outer(axis, goal)


def _can_leave(axis: str, now: Mapping[str, Role]) -> bool:
    role = now.get(axis)
    return not isinstance(role, int) or [other for other in now if now[other] == role][-1] == axis


def _can_enter(axis: str, now: Mapping[str, Role], goal: Mapping[str, Role]) -> bool:
    role = goal.get(axis)
    return not isinstance(role, int) or [other for other in now if now[other] == role] == _outer(axis, goal)


def _step(axis: str, now: Mapping[str, Role], after: Role | None) -> Step:
    return Step(axis, now.get(axis), after, tuple(pair for pair in now.items() if pair[0] != axis))


def _urgency(step: Step) -> int:
    if step.kind is None:
        return len(_KINDS) if isinstance(step.before, int) else -1
    return list(_KINDS.values()).index(step.kind)
