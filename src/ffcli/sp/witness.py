"""Find the four nodes that prove a graph is not series-parallel: an N."""

from __future__ import annotations

from ffcli.sp.digraph import Digraph
from ffcli.sp.top_down import components, top_down_tree
from ffcli.sp.tree import Tree


def find_witness(graph: Digraph) -> list[int]:
    """`[a, b, c, d]` with only the paths a to c, a to d and b to d, in a reduced graph that is not SP."""
    primes = []

    def note(prime: list[int]) -> Tree[int]:
        primes.append(prime)
        return prime[0]

    top_down_tree(graph, note)
    return _witness_in(graph, min(primes, key=len))


def _witness_in(graph: Digraph, prime: list[int]) -> list[int]:
    """An N inside a prime part, in linear time.

    Let d be the last node that joins separate components of the prefix before it. Any a and b from two
    components are unordered, so it only remains to find a c that follows a but neither b nor d.
    """
    graph = graph.induced(prime)
    d = _last_join(graph)
    prefix = graph.induced(range(d))
    side = {node: i for i, members in enumerate(components(prefix)) for node in members}
    before_d = graph.ancestors(d)
    if len(before_d) < d:
        a, c = next((a, c) for a in sorted(before_d) for c in prefix.succ[a] if c not in before_d)
        b = next(b for b in graph.pred[d] if side[b] != side[a])
    else:
        # The whole prefix precedes d, yet it is no series cut: a source of the rest misses a sink of it.
        sinks = {node for node in range(d) if not prefix.succ[node]}
        c = next(c for c in range(d, graph.size) if graph.pred[c][-1] < d and not sinks <= {*graph.pred[c]})
        missed = sorted(sinks.difference(graph.pred[c]))
        a = next((a for a in graph.pred[c] if side[a] != side[missed[0]]), graph.pred[c][0])
        b = next(b for b in missed if side[b] != side[a])
    return [prime[node] for node in (a, b, c, d)]


def _last_join(graph: Digraph) -> int:
    leader = list(range(graph.size))
    last = 0
    for node, sources in enumerate(graph.pred):
        joined = 0
        for other in sources:
            while leader[other] != other:
                leader[other] = other = leader[leader[other]]
            joined += other != node
            leader[other] = node
        if joined > 1:
            last = node
    return last
