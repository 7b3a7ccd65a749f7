"""The orderings that a tree adds to its graph, in space linear in the number of nodes."""

from __future__ import annotations

from collections import Counter
from itertools import pairwise
from typing import TypeAlias

from ffcli.sp.digraph import Digraph
from ffcli.sp.tree import Composition, Tree, fold

_Ends: TypeAlias = tuple[list[int], list[int]]


def added_barriers(tree: Tree[int], graph: Digraph) -> list[tuple[list[int], list[int]]]:
    """Pairs `(before, after)`: the graph with edges from all of `before` to all of `after` is the tree.

    Each step of a series joins the sinks of one child to the sources of the next. Nothing lies between
    those, so the graph orders such a pair only by an edge. Nodes that have all their edges are left out.
    """
    found = []

    def branch(node: Composition[int], ends: list[_Ends]) -> _Ends:
        if node.kind == "parallel":
            return _union([sources for sources, _ in ends]), _union([sinks for _, sinks in ends])
        for (_, before), (after, _) in pairwise(ends):
            waiting = set(after)
            edges = [waiting.intersection(graph.succ[u]) for u in before]
            if sum(map(len, edges)) < len(before) * len(after):
                count = Counter(v for targets in edges for v in targets)
                early = [u for u, targets in zip(before, edges, strict=True) if len(targets) < len(after)]
                found.append((sorted(early), sorted(v for v in after if count[v] < len(before))))
        return ends[0][0], ends[-1][1]

    fold(tree, lambda leaf: ([leaf], [leaf]), branch)
    return sorted(found)


def _union(groups: list[list[int]]) -> list[int]:
    """Pour the smaller lists into the largest, so that deep nesting does not copy a node again and again."""
    largest = max(groups, key=len)
    for group in groups:
        if group is not largest:
            largest += group
    return largest
