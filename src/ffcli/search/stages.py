"""Assigning nodes to stages: consecutive stretches for a pipeline, or independent branches."""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ffcli import sp
from ffcli.step.model import Model


def pipeline_stages(model: Model, seconds: Sequence[float], count: int) -> list[int] | None:
    """The stage of each node, given each node's time. None if there are too few nodes.

    A transformer's layers are dealt out evenly where they divide, as trainers do by default. Otherwise the slowest
    stage is as fast as it can be. Stages end where blocks do; failing that at other narrow cuts, and then anywhere.
    """
    if model.is_transformer and len(model.layers) % count == 0:
        starts = [model.bounds[block] for block in model.layers[:: len(model.layers) // count]]
        ends = [0, *starts[1:], len(model.nodes)]
    else:
        everywhere = list(range(len(model.nodes) + 1))
        node_ids = next(
            (node_ids for node_ids in (model.bounds, model.cuts, everywhere) if len(node_ids) > count), None
        )
        if node_ids is None:
            return None
        elapsed = [0.0, *itertools.accumulate(seconds)]
        ends = [node_ids[index] for index in balanced([elapsed[node_id] for node_id in node_ids], count)]
    stages = []
    for stage, (start, stop) in enumerate(itertools.pairwise(ends)):
        stages += [stage] * (stop - start)
    return stages


def balanced(elapsed: Sequence[float], count: int) -> list[int]:
    """`count + 1` indices into rising totals, with the largest gap least, and otherwise evenly spread."""
    last = len(elapsed) - 1

    def earliest(limit: float) -> list[int]:
        """The earliest that each stage can start, for the stages from it on to keep within the limit."""
        starts = [last]
        for _ in range(count):
            starts.append(bisect.bisect_left(elapsed, elapsed[starts[-1]] - limit))
        return starts[::-1]

    low, limit = 0.0, elapsed[-1]
    for _ in range(24):
        middle = (low + limit) / 2
        low, limit = (low, middle) if earliest(middle)[0] == 0 else (middle, limit)
    starts, ends = earliest(limit), [0]
    for stage in range(1, count):
        first = min(max(starts[stage], ends[-1] + 1), last - count + stage)
        reach = bisect.bisect_right(elapsed, elapsed[ends[-1]] + limit * (1 + 1e-9)) - 1
        even = elapsed[ends[-1]] + (elapsed[-1] - elapsed[ends[-1]]) / (count - stage + 1)
        options = range(first, max(first, min(reach, last - count + stage)) + 1)
        ends.append(min(options, key=lambda index: abs(elapsed[index] - even)))
    return [*ends, last]


class Fork(NamedTuple):
    """Branches that do not depend on each other, and the nodes that come before them all, by their ids."""

    before: frozenset[int]
    branches: list[list[int]]


def heaviest_fork(model: Model, seconds: Sequence[float]) -> Fork | None:
    """The parallel composition at the top of the SP tree, if there is one with a fair share of the work."""
    edges = []
    for node_id, operands in enumerate(model.operands):
        edges += [(model.makers[name][0], node_id) for name in operands if name in model.makers]
    tree: Any = sp.decompose(sp.Dag(range(len(seconds)), edges, dict(enumerate(seconds)))).tree
    parts: Sequence[Any] = tree.children if isinstance(tree, sp.Series) else (tree,)
    weights = [sum(seconds[node_id] for node_id in sp.leaves(part)) * isinstance(part, sp.Parallel) for part in parts]
    if max(weights) <= sum(seconds) / 4:
        return None
    index = weights.index(max(weights))
    before = frozenset(node_id for part in parts[:index] for node_id in sp.leaves(part))
    return Fork(before, [sp.leaves(branch) for branch in parts[index].children])


def branch_stages(fork: Fork, seconds: Sequence[float], count: int) -> list[int] | None:
    """Branches dealt into `count` stages, longest first, between a stage for what precedes and one for the rest."""
    if len(fork.branches) < count:
        return None
    first = int(bool(fork.before))
    stages = [0 if node_id in fork.before else first + count for node_id in range(len(seconds))]
    loads = [(0.0, 0, stage) for stage in range(first, first + count)]
    for branch in sorted(fork.branches, key=lambda node_ids: -sum(seconds[node_id] for node_id in node_ids)):
        load, nodes, stage = loads[0]
        heapq.heapreplace(loads, (load + sum(seconds[node_id] for node_id in branch), nodes + len(branch), stage))
        for node_id in branch:
            stages[node_id] = stage
    return stages
