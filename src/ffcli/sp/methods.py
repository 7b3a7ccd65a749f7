"""Choose a method, run it, and measure the tree against the graph."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from decimal import Decimal
from math import lcm

from ffcli.errors import Error, unknown
from ffcli.sp.barriers import added_barriers
from ffcli.sp.dag import Dag, Node
from ffcli.sp.digraph import Digraph
from ffcli.sp.duplicate import duplicated_tree
from ffcli.sp.exact import exact_tree
from ffcli.sp.result import METHODS, Barrier, Comparison, Decomposition, Method, Witness
from ffcli.sp.synchronize import synchronized_tree
from ffcli.sp.transitive import reduced
from ffcli.sp.tree import (
    Composition,
    Parallel,
    Series,
    Tree,
    compose,
    critical_path,
    fold,
    leaves,
    map_leaves,
    to_nary,
)
from ffcli.sp.witness import find_witness
from ffcli.text import quote


def decompose(dag: Dag, method: Method | None = None, *, sources: Iterable[Node] | None = None) -> Decomposition:
    """A series-parallel tree for the DAG, by default from the first method that applies.

    `sources` are the nodes that `sources-first` puts ahead of the rest, and must include their own
    predecessors. Without them the default skips that method, and asking for it takes the nodes that have no
    predecessor. `synchronize` and `duplicate` give the exact tree, and say so, where there is one.
    """
    if method is not None and method not in METHODS:
        raise unknown("method", method, METHODS)
    graph = dag.digraph
    early = _source_numbers(dag, sources)
    if not dag.nodes:
        return Decomposition("exact", None, Comparison(0, 0), Comparison(0, 0))
    if method != "sources-first" and (tree := exact_tree(graph)) is not None:
        return _measured(dag, "exact", tree)
    if method == "exact":
        raise _not_series_parallel(dag, range(graph.size), "")
    if method == "sources-first" or (method is None and sources is not None):
        halves = [half for half in (sorted(early), [v for v in range(graph.size) if v not in early]) if half]
        trees = [_exact_part(graph, half) for half in halves]
        if None not in trees:
            return _measured(dag, "sources-first", compose("series", [t for t in trees if t is not None]))
        if method:
            raise _not_series_parallel(dag, halves[trees.index(None)], ", even with its sources put first")
    graph = reduced(graph)
    witness = Witness(*(dag.order[node] for node in find_witness(graph)))
    if method == "duplicate":
        return _measured(dag, method, duplicated_tree(graph), witness)
    return _measured(dag, "synchronize", synchronized_tree(graph, _whole_costs(dag)[0], early), witness)


def _source_numbers(dag: Dag, sources: Iterable[Node] | None) -> frozenset[int]:
    pred = dag.digraph.pred
    if sources is None:
        return frozenset(node for node, before in enumerate(pred) if not before)
    wanted = set(sources)
    if strangers := wanted.difference(dag.nodes):
        raise Error(f"sources: there is no node {min(map(quote, strangers))}")
    found = frozenset(node for node, name in enumerate(dag.order) if name in wanted)
    for node in sorted(found):
        if others := [dag.order[u] for u in pred[node] if u not in found]:
            raise Error(f"sources: {quote(dag.order[node])} needs {quote(others[0])}, which is not a source")
    return found


def _exact_part(graph: Digraph, part: Sequence[int]) -> Tree[int] | None:
    tree = exact_tree(graph.induced(part))
    return None if tree is None else map_leaves(tree, part.__getitem__)


def _not_series_parallel(dag: Dag, part: Sequence[int], proviso: str) -> Error:
    witness = Witness(*(dag.order[part[node]] for node in find_witness(reduced(dag.digraph.induced(part)))))
    return Error(
        f"the graph is not series-parallel{proviso}; witness: [{', '.join(map(quote, witness))}]",
        details=[str(witness)],
        hint="the method synchronize adds orderings, and duplicate repeats nodes",
    )


def _whole_costs(dag: Dag) -> tuple[list[int], int]:
    """Costs as multiples of `1 / scale`, and that scale. Sums of these are exact, in whatever order."""
    ratios = {cost: Decimal(str(cost)).as_integer_ratio() for cost in set(dag.costs)}
    scale = lcm(*(below for _, below in ratios.values()))
    whole = {cost: above * (scale // below) for cost, (above, below) in ratios.items()}
    cost_of = dag.cost_of()
    return [whole[cost_of[name]] for name in dag.order], scale


def _measured(dag: Dag, method: Method, tree: Tree[int], witness: Witness | None = None) -> Decomposition:
    cost, scale = _whole_costs(dag)
    tree = to_nary(tree)

    def compare(*totals: float) -> Comparison:
        return Comparison(*(total if scale == 1 else total / scale for total in totals))

    length = longest = max(dag.digraph.finishes(cost))
    barriers = []
    if method in ("sources-first", "synchronize"):
        length = int(critical_path(tree, cost.__getitem__))
        for sides in added_barriers(tree, dag.digraph):
            barriers.append(Barrier(*(tuple(dag.order[node] for node in side) for side in sides)))
    work = sum(cost[node] for node in leaves(tree)) if method == "duplicate" else sum(cost)
    named = _named(tree, dag.order)
    return Decomposition(method, named, compare(longest, length), compare(sum(cost), work), witness, (*barriers,))


def _named(tree: Tree[int], names: Sequence[Node]) -> Tree[Node]:
    """Put names on the leaves, and parallel children in the order of their first nodes."""

    def branch(node: Composition[int], below: list[tuple[int, Tree[Node]]]) -> tuple[int, Tree[Node]]:
        if node.kind == "parallel":
            below.sort(key=lambda child: child[0])
        return below[0][0], (Series if node.kind == "series" else Parallel)(*[child for _, child in below])

    return fold(tree, lambda leaf: (leaf, names[leaf]), branch)[1]
