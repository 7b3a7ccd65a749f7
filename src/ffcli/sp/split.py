"""Find the top level of a graph's tree: its components, or else its series cuts."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise

from ffcli.sp.digraph import Digraph
from ffcli.sp.tree import Kind


def components(graph: Digraph) -> list[list[int]]:
    """The connected components, each sorted."""
    seen = [False] * graph.size
    found = []
    for start in range(graph.size):
        if not seen[start]:
            seen[start] = True
            members = [start]
            for node in members:
                for other in graph.pred[node] + graph.succ[node]:
                    if not seen[other]:
                        seen[other] = True
                        members.append(other)
            found.append(sorted(members))
    return found


def series_cuts(graph: Digraph) -> list[int]:
    """The sizes of the prefixes that wholly precede the rest.

    A cut is one where every sink of the prefix has an edge to every source of the rest, so a sweep only
    has to count the sinks, the sources and the edges between them.
    """
    pred, succ = graph
    is_sink, is_source = [False] * graph.size, [not sources for sources in pred]
    sinks, sources, between = 0, sum(is_source), 0
    cuts = []
    for node in range(graph.size - 1):
        is_source[node] = False
        for old in pred[node]:
            if is_sink[old]:
                is_sink[old] = False
                sinks -= 1
                between -= 1 + sum([is_source[v] for v in succ[old]])
        is_sink[node] = True
        sinks, sources = sinks + 1, sources - 1
        for new in succ[node]:
            if pred[new][-1] == node:
                is_source[new] = True
                sources += 1
                between += sum([is_sink[u] for u in pred[new]])
        if between == sinks * sources:
            cuts.append(node + 1)
    return cuts


def split(graph: Digraph) -> tuple[Kind, Sequence[Sequence[int]]]:
    """The top level of the graph's tree. A knot, like a single node, comes back in one piece."""
    pieces = components(graph)
    if len(pieces) > 1:
        return "parallel", pieces
    return "series", [range(*ends) for ends in pairwise([0, *series_cuts(graph), graph.size])]
