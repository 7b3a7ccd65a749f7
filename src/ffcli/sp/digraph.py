"""The form that the algorithms work on: adjacency lists over nodes numbered in topological order."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple


class Digraph(NamedTuple):
    """Nodes are `0 .. size - 1`, every edge goes to a higher number, and neighbours are sorted."""

    pred: Sequence[tuple[int, ...]]
    succ: Sequence[tuple[int, ...]]

    @classmethod
    def of(cls, succ: Sequence[tuple[int, ...]]) -> Digraph:
        """The graph with these successors for each node."""
        pred: list[list[int]] = [[] for _ in succ]
        for node, targets in enumerate(succ):
            for target in targets:
                pred[target].append(node)
        return cls(list(map(tuple, pred)), succ)

    @property
    def size(self) -> int:
        """The number of nodes."""
        return len(self.succ)

    def induced(self, part: Sequence[int]) -> Digraph:
        """The subgraph on the sorted nodes `part`, in which node `i` stands for `part[i]`.

        It orders them as the whole graph does if no path leaves `part` and comes back.
        """
        place = {node: i for i, node in enumerate(part)}
        return Digraph.of([tuple([place[v] for v in self.succ[u] if v in place]) for u in part])

    def finishes(self, cost: Sequence[int]) -> list[int]:
        """For each node, the cost of the longest path that ends with it."""
        return _longest_paths(self.pred, range(self.size), cost)

    def tails(self, cost: Sequence[int]) -> list[int]:
        """For each node, the cost of the longest path that starts with it."""
        return _longest_paths(self.succ, reversed(range(self.size)), cost)

    def depths(self) -> list[int]:
        """For each node, how many nodes the longest path that ends with it has."""
        return self.finishes([1] * self.size)

    def layers(self) -> list[list[int]]:
        """The nodes of each depth."""
        depths = self.depths()
        layers: list[list[int]] = [[] for _ in range(max(depths))]
        for node, depth in enumerate(depths):
            layers[depth - 1].append(node)
        return layers

    def ancestors(self, node: int) -> set[int]:
        """The nodes from which a path leads to this one."""
        found: set[int] = set()
        pending = [node]
        while pending:
            fresh = [source for source in self.pred[pending.pop()] if source not in found]
            found.update(fresh)
            pending += fresh
        return found


def _longest_paths(behind: Sequence[Sequence[int]], order: Iterable[int], cost: Sequence[int]) -> list[int]:
    """Each node's cost plus the greatest such total among the nodes `behind` it, which `order` has first."""
    total = list(cost)
    for node in order:
        longest = 0
        for other in behind[node]:
            if total[other] > longest:
                longest = total[other]
        total[node] += longest
    return total
