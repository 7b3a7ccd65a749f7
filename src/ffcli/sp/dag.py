"""A plain directed acyclic graph with a cost on each node, checked once when it is made."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from heapq import heappop, heappush
from typing import TypeAlias

from ffcli.errors import Error
from ffcli.sp.digraph import Digraph
from ffcli.text import quote

Node: TypeAlias = str | int

#: The greatest cost of one node. Any total of such costs is still a finite float.
MAX_COST = 1e200


@dataclass(frozen=True, init=False)
class Dag:
    """Nodes, edges and costs. A node that `costs` leaves out costs 1, and a repeated edge counts once.

    `order` is the topological order that stays closest to `nodes`, and `digraph` numbers the nodes by it.
    `edges` follow that order too, so two DAGs are equal whichever way their edges were listed.
    """

    nodes: tuple[Node, ...]
    costs: tuple[float, ...]
    order: tuple[Node, ...] = field(repr=False, compare=False)
    digraph: Digraph = field(repr=False)

    def __init__(
        self,
        nodes: Iterable[Node],
        edges: Iterable[tuple[Node, Node]] = (),
        costs: Mapping[Node, float] | None = None,
    ) -> None:
        listed = tuple(nodes)
        index = _index(listed)
        succ = _successors(index, edges)
        order = _topological_order(succ, listed)
        rank = [0] * len(order)
        for place, node in enumerate(order):
            rank[node] = place
        digraph = Digraph.of(tuple(tuple(sorted({rank[v] for v in succ[u]})) for u in order))
        object.__setattr__(self, "nodes", listed)
        object.__setattr__(self, "costs", _costs(index, costs or {}))
        object.__setattr__(self, "order", tuple(listed[node] for node in order))
        object.__setattr__(self, "digraph", Digraph(tuple(digraph.pred), digraph.succ))

    @property
    def edges(self) -> tuple[tuple[Node, Node], ...]:
        """Each edge, as its source and its target."""
        return self.named_edges(self.digraph.succ)

    def named_edges(self, succ: Iterable[Iterable[int]]) -> tuple[tuple[Node, Node], ...]:
        """The edges of adjacency lists that are numbered like `digraph`."""
        return tuple((self.order[u], self.order[v]) for u, targets in enumerate(succ) for v in targets)

    def cost_of(self) -> dict[Node, float]:
        """Each node's cost."""
        return dict(zip(self.nodes, self.costs, strict=True))

    def __repr__(self) -> str:
        return f"Dag({self.nodes!r}, {self.edges!r}, {self.cost_of()!r})"


def _is_node(value: object) -> bool:
    return isinstance(value, str | int) and not isinstance(value, bool)


def _index(nodes: Sequence[Node]) -> dict[Node, int]:
    index: dict[Node, int] = {}
    for place, node in enumerate(nodes):
        if not _is_node(node):
            raise Error(f"a node's id must be a string or an integer, found {quote(node)}")
        if index.setdefault(node, place) != place:
            raise Error(f"node {quote(node)} is listed twice")
    return index


def _successors(index: Mapping[Node, int], edges: Iterable[tuple[Node, Node]]) -> list[list[int]]:
    succ: list[list[int]] = [[] for _ in index]
    for source, target in edges:
        for end in (source, target):
            if not (_is_node(end) and end in index):
                raise _missing(end, index).within(f"edge {quote(source)} -> {quote(target)}")
        succ[index[source]].append(index[target])
    return succ


def _missing(name: object, nodes: Iterable[Node]) -> Error:
    alike = [node for node in nodes if str(node).strip().lower() == str(name).strip().lower()]
    guess = f"; did you mean {quote(alike[0])}?" if alike else ""
    return Error(f"there is no node {quote(name)}{guess}")


def _costs(index: Mapping[Node, int], given: Mapping[Node, float]) -> tuple[float, ...]:
    costs: list[float] = [1] * len(index)
    for node, cost in given.items():
        if node not in index:
            raise _missing(node, index).within("costs")
        if isinstance(cost, bool) or not isinstance(cost, int | float):
            expected = "a number"
        elif cost < 0:
            expected = "zero or more, not negative"
        elif not cost <= MAX_COST:
            expected = f"finite (at most {MAX_COST:g})"
        else:
            costs[index[node]] = cost
            continue
        raise Error(f"node {quote(node)}: the cost must be {expected}, found {quote(cost)}")
    return tuple(costs)


def _topological_order(succ: Sequence[Sequence[int]], names: Sequence[Node]) -> list[int]:
    waiting = [0] * len(succ)
    for targets in succ:
        for target in targets:
            waiting[target] += 1
    ready = [node for node, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heappop(ready))
        for target in succ[order[-1]]:
            waiting[target] -= 1
            if not waiting[target]:
                heappush(ready, target)
    if len(order) < len(succ):
        words = [quote(names[node]) for node in _cycle(succ, waiting)]
        if len(words) > 12:
            words[6:-5] = [f"({len(words) - 11} more)"]
        raise Error(f"the graph has a cycle: {' -> '.join(words)}")
    return order


def _cycle(succ: Sequence[Sequence[int]], waiting: Sequence[int]) -> list[int]:
    """A closed walk among the nodes still waiting, each of which waits for another of them."""
    blocker = {v: u for u, targets in enumerate(succ) if waiting[u] for v in targets}
    node = min(blocker)
    seen: dict[int, int] = {}
    while node not in seen:
        seen[node] = len(seen)
        node = blocker[node]
    return [node, *reversed(list(seen)[seen[node] :])]
