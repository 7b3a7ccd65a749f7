"""Make a graph series-parallel by repeating nodes. Each copy waits for its own ancestors and nothing else.

A node's *history* is a series that ends with it. Histories form a trie, so those that start alike share that
start. To wait for several nodes, run what their histories share once and the rest side by side. Only a node
that two of those branches need is repeated.
"""

from __future__ import annotations

from collections.abc import Sequence
from heapq import heapify, heappop, heappush
from typing import NamedTuple

from ffcli.errors import Error
from ffcli.sp.digraph import Digraph
from ffcli.sp.tree import Tree, compose

#: The most leaves that duplication may add to a graph's own.
MAX_REPEATS = 250_000


class _TrieNode(NamedTuple):
    """A node of the trie: `tree`, of `size` leaves, runs after the step numbered `parent`."""

    parent: int
    tree: Tree[int]
    size: int


def duplicated_tree(graph: Digraph) -> Tree[int]:
    """The tree of a transitively reduced graph. Copies share memory until its size is known."""
    trie = _Trie(graph.size + MAX_REPEATS)
    history: list[int] = []
    for node, sources in enumerate(graph.pred):
        history.append(trie.extend(trie.join(tuple(history[u] for u in sources)), node, 1))
    last = trie.join(tuple(history[node] for node, targets in enumerate(graph.succ) if not targets))
    steps = []
    while last:
        steps.append(trie.steps[last])
        last = steps[-1].parent
    trie.check(sum(step.size for step in steps))
    return compose("series", [step.tree for step in reversed(steps)])


class _Trie:
    """Steps in the order they were made, so that a parent has a lower number. Step 0 is the empty history."""

    def __init__(self, most_leaves: int) -> None:
        self.most_leaves = most_leaves
        self.steps = [_TrieNode(0, 0, 0)]
        self.joins: dict[tuple[int, ...], int] = {(): 0}
        self.placed = 0

    def extend(self, parent: int, tree: Tree[int], size: int) -> int:
        self.steps.append(_TrieNode(parent, tree, size))
        return len(self.steps) - 1

    def join(self, ends: tuple[int, ...]) -> int:
        """The history that holds all of the histories `ends`."""
        if len(ends) == 1:
            return ends[0]
        if ends not in self.joins:
            self.joins[ends] = self._merge(ends)
        return self.joins[ends]

    def _merge(self, ends: Sequence[int]) -> int:
        following: dict[int, list[Tree[int]]] = {end: [] for end in ends}
        latest = [-end for end in ends]
        heapify(latest)
        size = 0
        while len(latest) > 1:
            number = -heappop(latest)
            step, rest = self.steps[number], following.pop(number)
            size += step.size
            self.placed += step.size == 1
            if step.parent not in following:
                following[step.parent] = []
                heappush(latest, -step.parent)
            branch = compose("series", (step.tree, compose("parallel", rest))) if rest else step.tree
            following[step.parent].append(branch)
        # Both are lower bounds on the final size, and stop a hopeless case long before its end.
        self.check(max(size, self.placed))
        ((shared, branches),) = following.items()
        return self.extend(shared, compose("parallel", branches), size)

    def check(self, leaves: int) -> None:
        if leaves > self.most_leaves:
            raise Error(
                f"duplication would give a tree of at least {leaves:,} leaves; "
                f"the limit is {MAX_REPEATS:,} more than the graph has nodes",
                hint="the method synchronize has each node once",
            )
