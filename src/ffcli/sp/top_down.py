"""Splitting a graph from the top down, as far as its own structure allows.

A graph that is not connected is a parallel composition of its components. One with a series cut, a prefix that wholly
precedes the rest, is a series composition. What is left are the *prime* parts, as modular decomposition calls them:
connected, with no series cut. They are the parts that are not series-parallel.

Splitting a whole part at each level of nesting would be quadratic. So series-parallel blocks are merged first, and
small pieces are peeled off the outside at a cost that depends only on them.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import chain, islice, pairwise
from typing import NamedTuple

from ffcli.sp.digraph import Digraph
from ffcli.sp.exact import Block, merge_blocks, quotient
from ffcli.sp.recursion import Recursive, each, run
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
    """The top level of the graph's tree. A prime part, like a single node, comes back in one piece."""
    pieces = components(graph)
    if len(pieces) > 1:
        return "parallel", pieces
    return "series", [range(*ends) for ends in pairwise([0, *series_cuts(graph), graph.size])]


# The most nodes in a peeled piece.
_SMALL = 48


def top_down_tree(graph: Digraph, tree_of_prime: Callable[[list[int]], Tree[int]]) -> Tree[int]:
    """The tree of a transitively reduced graph, with `tree_of_prime(nodes)` in the place of each prime part."""

    def build(graph: Digraph, blocks: Sequence[Block], part: Sequence[int]) -> Recursive[Tree[int]]:
        if len(part) == 1:
            return blocks[part[0]].tree
        graph, blocks = graph.induced(part), [blocks[i] for i in part]
        core = _Core(graph)
        peels = list(iter(core.peel, None))
        rest = sorted(core.nodes)
        kind, pieces = split(graph.induced(rest))
        if len(pieces) == 1 and len(rest) > 1:
            tree = tree_of_prime(sorted(node for i in rest for node in leaves(blocks[i].tree)))
        else:
            tree = compose(kind, (yield each(build(graph, blocks, [rest[i] for i in p]) for p in pieces)))
        for kind, nodes, leads in reversed(peels):
            piece = yield build(graph, blocks, nodes)
            tree = compose(kind, (piece, tree) if leads else (tree, piece))
        return tree

    blocks = merge_blocks(graph)
    return run(build(quotient(graph, blocks), blocks, range(len(blocks))))


class _Peel(NamedTuple):
    """Nodes that join the core as `kind`, ahead of it or not."""

    kind: Kind
    nodes: Sequence[int]
    leads: bool = True


class _End:
    """A graph seen from its sources, or from its sinks: the `outermost` nodes wait for nothing."""

    def __init__(self, outward: Sequence[Sequence[int]], inward: Sequence[Sequence[int]], leads: bool) -> None:
        self.inward, self.leads = inward, leads
        self.waiting = list(map(len, outward))
        self.outermost = {node for node, count in enumerate(self.waiting) if not count}


class _Core:
    """What remains of a graph while small pieces are taken off it."""

    def __init__(self, graph: Digraph) -> None:
        self.graph, self.nodes = graph, set(range(graph.size))
        self.top, self.bottom = _End(graph.pred, graph.succ, True), _End(graph.succ, graph.pred, False)

    def peel(self) -> _Peel | None:
        if len(self.nodes) <= 2 * _SMALL:
            return None
        ends = [end for end in (self.top, self.bottom) if len(end.outermost) <= _SMALL]
        lone = (_Peel("series", [*end.outermost], end.leads) for end in ends if len(end.outermost) == 1)
        for found in chain(lone, map(self._component, ends[:1]), map(self._stage, ends)):
            if found:
                self._remove(found.nodes)
                return found
        return None

    def _remove(self, nodes: Sequence[int]) -> None:
        self.nodes.difference_update(nodes)
        for end in (self.top, self.bottom):
            end.outermost.difference_update(nodes)
            for node in nodes:
                for other in self.nodes.intersection(end.inward[node]):
                    end.waiting[other] -= 1
                    if not end.waiting[other]:
                        end.outermost.add(other)

    def _component(self, end: _End) -> _Peel | None:
        """A small connected component."""
        for start in sorted(end.outermost):
            seen, pending = {start}, [start]
            while pending and len(seen) <= _SMALL:
                node = pending.pop()
                fresh = self.nodes.intersection(self.graph.pred[node] + self.graph.succ[node]) - seen
                seen |= fresh
                pending += fresh
            if not pending:
                return _Peel("parallel", sorted(seen))
        return None

    def _stage(self, end: _End) -> _Peel | None:
        """A small series child. The first nodes from that end, with those that they free, show any such cut."""
        reached, freed = sorted(end.outermost), Counter[int]()
        for node in islice(reached, _SMALL):
            following = self.nodes.intersection(end.inward[node])
            freed.update(following)
            reached += sorted(other for other in following if freed[other] == end.waiting[other])
        first, near = set(reached[:_SMALL]), sorted(reached)
        sides = [near[:at] if end.leads else near[at:] for at in series_cuts(self.graph.induced(near))]
        nodes = min(filter(first.issuperset, sides), key=len, default=None)
        return None if nodes is None else _Peel("series", nodes, end.leads)
