"""Choosing a method of decomposition, running it, and measuring the tree against the graph."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from itertools import pairwise
from math import lcm
from typing import Literal, NamedTuple, TypeAlias, get_args

from ffcli.errors import Error, unknown
from ffcli.sp.dag import Dag, Node
from ffcli.sp.digraph import Digraph
from ffcli.sp.duplicate import duplicated_tree
from ffcli.sp.exact import exact_tree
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

Method: TypeAlias = Literal["exact", "sources-first", "synchronize", "duplicate"]
METHODS: tuple[Method, ...] = get_args(Method)


class Comparison(NamedTuple):
    """One measure, of the graph and of its tree."""

    graph: float
    tree: float


class Witness(NamedTuple):
    """An N, which no SP graph has: paths a to c, a to d and b to d, and no other path among the four."""

    a: Node
    b: Node
    c: Node
    d: Node

    def __str__(self) -> str:
        a, b, c, d = map(quote, self)
        return f"paths lead from {a} to {c}, from {a} to {d} and from {b} to {d}, and no other joins these"


class Barrier(NamedTuple):
    """Added orderings: every node in `after` waits for every node in `before`."""

    before: tuple[Node, ...]
    after: tuple[Node, ...]


@dataclass(frozen=True)
class Decomposition:
    """A tree (`None` for an empty graph), the method that made it, and how it differs from the graph."""

    method: Method
    tree: Tree[Node] | None
    critical_path: Comparison
    work: Comparison
    witness: Witness | None = None
    added_orderings: tuple[Barrier, ...] = ()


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
