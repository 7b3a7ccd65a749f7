"""Transitive reduction and closure."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from ffcli.errors import Error
from ffcli.sp.dag import Dag
from ffcli.sp.digraph import Digraph

#: The most edges that a closure may have. A chain of 3,200 nodes has more.
MAX_CLOSURE_EDGES = 5_000_000

# How many nodes one sweep tests reachability for, which bounds the memory that it needs per node.
_BATCH = 4096


def transitive_reduction(dag: Dag) -> Dag:
    """The DAG without the edges that other paths imply."""
    return Dag(dag.nodes, dag.named_edges(reduced(dag.digraph).succ), dag.cost_of())


def transitive_closure(dag: Dag) -> Dag:
    """The DAG with an edge wherever it has a path."""
    graph = reduced(dag.digraph)
    reach: list[set[int]] = [set() for _ in dag.nodes]
    edges = 0
    for node in reversed(range(graph.size)):
        reach[node].update(graph.succ[node], *(reach[target] for target in graph.succ[node]))
        edges += len(reach[node])
        if edges > MAX_CLOSURE_EDGES:
            raise Error(f"the transitive closure has more than {MAX_CLOSURE_EDGES:,} edges, the limit")
    return Dag(dag.nodes, dag.named_edges(reach), dag.cost_of())


def shortest_edges(graph: Digraph) -> Digraph:
    """Each node's edges to its shallowest successors, depth being the longest path from a source.

    No other path implies one of these. In a series-parallel graph other paths imply all the rest.
    """
    depth = graph.depths()
    succ = list(graph.succ)
    for node, targets in enumerate(succ):
        if len(targets) > 1:
            least = min([depth[target] for target in targets])
            succ[node] = tuple([target for target in targets if depth[target] == least])
    return graph if succ == list(graph.succ) else Digraph.of(succ)


def reduced(graph: Digraph) -> Digraph:
    """The transitive reduction. Linear while few long edges pass over any one node, as in models."""
    doubtful: dict[int, list[int]] = defaultdict(list)
    for node, sure in enumerate(shortest_edges(graph).succ):
        if len(sure) < len(graph.succ[node]):
            for target in set(graph.succ[node]).difference(sure):
                doubtful[target].append(node)
    targets = sorted(doubtful)
    succ = list(graph.succ)
    for start in range(0, len(targets), _BATCH):
        batch = {target: doubtful[target] for target in targets[start : start + _BATCH]}
        for node, needed in _needed_edges(succ, batch):
            succ[node] = needed
    return Digraph.of(succ) if targets else graph


def _needed_edges(
    succ: Sequence[tuple[int, ...]], sources: Mapping[int, Sequence[int]]
) -> Iterator[tuple[int, tuple[int, ...]]]:
    """Sweep back with a bit for each target in `sources`, dropping edges to those reached another way."""
    bit = {target: 1 << place for place, target in enumerate(reversed(list(sources)))}
    reach: dict[int, int] = {}
    for node in range(max(sources), min(nodes[0] for nodes in sources.values()) - 1, -1):
        direct = indirect = 0
        for target in succ[node]:
            direct |= bit.get(target, 0)
            indirect |= reach.get(target, 0)
        reach[node] = direct | indirect
        if direct & indirect:
            yield node, tuple([target for target in succ[node] if not bit.get(target, 0) & indirect])
