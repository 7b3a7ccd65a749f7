"""Recognize series-parallel graphs in linear time, by merging blocks of nodes from the bottom up.

Think of a node as an arc from the junction where its predecessors meet to the one where its successors
start. Arcs between the same junctions merge in parallel. The only arc into a junction and the only arc out
of it merge in series, provided that the junction is a complete bipartite cut. The graph is SP when one arc
is left. The link to two-terminal graphs is from Valdes, "Parsing Flowcharts and Series-Parallel
Graphs" (1978).
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from ffcli.sp.digraph import Digraph
from ffcli.sp.transitive import shortest_edges
from ffcli.sp.tree import Composition, Tree, compose


class Block(NamedTuple):
    """An SP set of nodes that the rest of the graph cannot tell apart, with one source and sink of it."""

    first: int
    last: int
    tree: Tree[int]


def exact_tree(graph: Digraph) -> Tree[int] | None:
    """The tree that orders two nodes just when the graph does, if there is one. The graph is not empty."""
    short = shortest_edges(graph)
    block, *others = merge_blocks(short)
    if others or not (short is graph or _respects(block.tree, graph)):
        return None
    return block.tree


def merge_blocks(graph: Digraph) -> list[Block]:
    """The largest blocks of a transitively reduced graph, in topological order."""
    tails, heads, complete = _junctions(graph)
    arcs = _Arcs(len(complete))
    for node, ends in enumerate(zip(tails, heads, strict=True)):
        arcs.add(*ends, Block(node, node, node))
    pending = list(range(len(complete)))
    while pending:
        middle = pending.pop()
        if complete[middle] and arcs.count_in[middle] == arcs.count_out[middle] == 1:
            tail, head = arcs.tails_in[middle], arcs.heads_out[middle]
            early, late = arcs.remove(tail, middle), arcs.remove(middle, head)
            if arcs.add(tail, head, Block(early.first, late.last, compose("series", (early.tree, late.tree)))):
                pending += (tail, head)
    return sorted(arcs.blocks.values())


def quotient(graph: Digraph, blocks: Sequence[Block]) -> Digraph:
    """The graph with one node for each block."""
    place = {block.first: i for i, block in enumerate(blocks)}
    return Digraph.of([tuple([place[v] for v in graph.succ[block.last] if v in place]) for block in blocks])


class _Arcs:
    """Blocks by their junctions. A junction keeps the sum of its neighbours: the neighbour, if just one."""

    def __init__(self, junctions: int) -> None:
        self.blocks: dict[tuple[int, int], Block] = {}
        self.count_in, self.count_out, self.tails_in, self.heads_out = ([0] * junctions for _ in range(4))

    def add(self, tail: int, head: int, block: Block) -> bool:
        """Tell whether the block merged in parallel with one that was there."""
        twin = self.blocks.get((tail, head))
        if twin is None:
            self._count(tail, head, 1)
        else:
            block = Block(twin.first, twin.last, compose("parallel", (twin.tree, block.tree)))
        self.blocks[tail, head] = block
        return twin is not None

    def remove(self, tail: int, head: int) -> Block:
        self._count(tail, head, -1)
        return self.blocks.pop((tail, head))

    def _count(self, tail: int, head: int, change: int) -> None:
        self.count_out[tail] += change
        self.count_in[head] += change
        self.heads_out[tail] += change * head
        self.tails_in[head] += change * tail


def _junctions(graph: Digraph) -> tuple[list[int], list[int], list[bool]]:
    """The junction before and after each node, and whether each junction is a complete cut."""
    before: dict[tuple[int, ...], int] = {}
    after: dict[tuple[int, ...], int] = {}
    tails = [before.setdefault(sources, len(before)) for sources in graph.pred]
    heads = [after.setdefault(targets, len(before) + len(after)) for targets in graph.succ]
    same = list(range(len(before) + len(after)))
    complete = [False] * len(same)
    for targets, head in after.items():
        if targets:
            tail = tails[targets[0]]
            if all(tails[v] == tail for v in targets) and all(heads[u] == head for u in graph.pred[targets[0]]):
                same[head], complete[tail] = tail, True
    return tails, [same[head] for head in heads], complete


def _respects(tree: Tree[int], graph: Digraph) -> bool:
    """Whether the tree implies every edge: its source comes first whichever way parallels are read."""
    for mirrored in (False, True):
        place = [0] * graph.size
        stack, count = [tree], graph.size
        while stack:
            item = stack.pop()
            if isinstance(item, Composition):
                stack += item.children[::-1] if mirrored and item.kind == "parallel" else item.children
            else:
                place[item] = count = count - 1
        if any(place[u] > place[v] for u, targets in enumerate(graph.succ) for v in targets):
            return False
    return True
