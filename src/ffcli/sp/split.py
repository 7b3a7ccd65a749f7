"""Split a graph from the top down, as far as its own structure allows.

What is left are the *knots*: connected parts with no series cut. They are the parts that are not SP.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import pairwise

from ffcli.sp.digraph import Digraph
from ffcli.sp.exact import Block, merge_blocks, quotient
from ffcli.sp.recursion import Call, each, run
from ffcli.sp.tree import Kind, Tree, compose, leaves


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


def outline(graph: Digraph, untie: Callable[[list[int]], Tree[int]]) -> Tree[int]:
    """The tree of a transitively reduced graph, with `untie(nodes)` in the place of each knot."""
    blocks = merge_blocks(graph)
    return run(_outline(quotient(graph, blocks), blocks, untie))


def _outline(graph: Digraph, blocks: Sequence[Block], untie: Callable[[list[int]], Tree[int]]) -> Call[Tree[int]]:
    if len(blocks) == 1:
        return blocks[0].tree
    layers, core = _peel(graph)
    inner = graph.induced(core)
    kind, pieces = split(inner)
    if len(pieces) == 1 and len(core) > 1:
        tree = untie(sorted(node for i in core for node in leaves(blocks[i].tree)))
    else:
        calls = (_outline(inner.induced(piece), [blocks[core[i]] for i in piece], untie) for piece in pieces)
        tree = compose(kind, (yield each(calls)))
    for kind, node, leads in reversed(layers):
        tree = compose(kind, (blocks[node].tree, tree) if leads else (tree, blocks[node].tree))
    return tree


def _peel(graph: Digraph) -> tuple[list[tuple[Kind, int, bool]], list[int]]:
    """Take off lone sources, lone sinks and isolated nodes while there are any.

    Each costs only its own edges, so a knot under deep nesting is reached in linear time. Returns what was
    taken (how it joins the rest, the node, and whether it goes first) and the nodes that remain.
    """
    above, below = list(map(len, graph.pred)), list(map(len, graph.succ))
    left = set(range(graph.size))
    sources, sinks = ({node for node in left if not degree[node]} for degree in (above, below))
    isolated = sorted(sources & sinks)
    layers: list[tuple[Kind, int, bool]] = []
    while len(left) > 1 and (isolated or len(sources) == 1 or len(sinks) == 1):
        leads = len(sources) == 1
        kind: Kind = "parallel" if isolated else "series"
        node = isolated.pop() if isolated else (sources if leads else sinks).pop()
        layers.append((kind, node, leads))
        for group in (left, sources, sinks):
            group.discard(node)
        for neighbours, degree, ends in ((graph.succ, above, sources), (graph.pred, below, sinks)):
            for other in left.intersection(neighbours[node]):
                degree[other] -= 1
                if not degree[other]:
                    ends.add(other)
                    if not above[other] and not below[other]:
                        isolated.append(other)
    return layers, sorted(left)
