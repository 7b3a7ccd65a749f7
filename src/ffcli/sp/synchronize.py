"""Make a graph series-parallel by adding orderings inside its knots."""

from __future__ import annotations

from collections.abc import Sequence, Set
from itertools import groupby

from ffcli.sp.digraph import Digraph
from ffcli.sp.split import outline
from ffcli.sp.tree import Tree, compose


def synchronized_tree(graph: Digraph, cost: Sequence[int], sources: Set[int]) -> Tree[int]:
    depth = graph.finishes([1] * graph.size).__getitem__

    def untie(knot: list[int]) -> Tree[int]:
        return compose(
            "series", [compose("parallel", [*g]) for _, g in groupby(sorted(knot, key=depth), depth)]
        )

    return outline(graph, untie)
