"""Make a graph series-parallel by adding orderings inside its knots, and keep its critical path short.

A greedy pass forces the most promising series cut in a knot and goes on with both sides. That gives a series
of slabs. Where neighbouring slabs take longer than their nodes must, they are joined and cut again with
foresight: several cuts are each finished greedily, and the best is kept. Rounds look further and further,
until nothing is lost or the effort is spent. Effort is counted in nodes visited, so results never vary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence, Set
from itertools import chain, islice
from typing import NamedTuple, TypeAlias

from ffcli.sp.cuts import ranked_cuts
from ffcli.sp.digraph import Digraph
from ffcli.sp.exact import exact_tree
from ffcli.sp.outline import outline
from ffcli.sp.recursion import Call, each, run
from ffcli.sp.split import split
from ffcli.sp.tree import Kind, Tree, compose, critical_path, map_leaves

_Part: TypeAlias = tuple[int, ...]

# For each round: how many cuts to try in a knot, and how many slabs to join.
_ROUNDS = ((3, 3), (6, 4), (6, 8), (12, 6), (24, 12))
# The nodes that the rounds may visit: so many for a graph, and so many more for each of its nodes.
_EFFORT, _EFFORT_PER_NODE = 60_000, 8
# A loss of one part in so many is not worth a search.
_NEGLIGIBLE = 10_000
# A larger part is never searched as a whole.
_SMALL = 160
# A split is uneven if it takes off less than one node in so many.
_EVEN = 8
# Uneven splits in a row take quadratic time. After the first number of them a large part is tested for being
# SP, and after the second it is cut evenly.
_SUSPICIOUS, _TOO_MANY = 4, 24


class _Plan(NamedTuple):
    """A tree for `part`: its children joined as `kind`, or else a finished `tree`."""

    part: _Part
    length: int
    kind: Kind = "series"
    children: Sequence[_Plan] = ()
    tree: Tree[int] = 0


def synchronized_tree(graph: Digraph, cost: Sequence[int], sources: Set[int]) -> Tree[int]:
    """The tree of a transitively reduced graph. `sources` lead their knot where that costs nothing."""

    def untie(knot: list[int]) -> Tree[int]:
        inner, own = graph.induced(knot), [cost[node] for node in knot]
        search = _Search(inner, own, len(knot) * _EFFORT_PER_NODE + len(knot) * _EFFORT // graph.size)
        stages = _sources_apart(inner, own, [node in sources for node in knot])
        trees = [run(_tree(search.solve(stage))) for stage in stages if stage]
        return map_leaves(compose("series", trees), knot.__getitem__)

    return outline(graph, untie)


def _sources_apart(graph: Digraph, cost: Sequence[int], is_source: Sequence[bool]) -> tuple[_Part, _Part]:
    """The sources that nothing is delayed by waiting for, and the rest. Weights then tangle no layers."""
    finish = graph.finishes(cost)
    moment = min(finish)
    leads = [source and time == moment for source, time in zip(is_source, finish, strict=True)]
    if moment and not all(lead or before for lead, before in zip(leads, graph.pred, strict=True)):
        leads = [False] * graph.size
    nodes = range(graph.size)
    return tuple(v for v in nodes if leads[v]), tuple(v for v in nodes if not leads[v])


def _tree(plan: _Plan) -> Call[Tree[int]]:
    return compose(plan.kind, (yield each(map(_tree, plan.children)))) if plan.children else plan.tree


def _joined(part: _Part, kind: Kind, children: Sequence[_Plan]) -> _Plan:
    lengths = [child.length for child in children]
    return _Plan(part, sum(lengths) if kind == "series" else max(lengths), kind, children)


def _slabs(plan: _Plan) -> list[_Plan]:
    slabs, pending = [], [plan]
    while pending:
        top = pending.pop()
        if top.kind == "series" and top.children:
            pending += reversed(top.children)
        else:
            slabs.append(top)
    return slabs


def _select(part: _Part, pieces: Iterable[Sequence[int]]) -> list[_Part]:
    return [tuple([part[i] for i in piece]) for piece in pieces]


class _Search:
    """The best plan known for each part of one knot."""

    def __init__(self, graph: Digraph, cost: Sequence[int], effort: int) -> None:
        self.graph, self.cost, self.effort = graph, cost, effort
        self.best: dict[_Part, _Plan] = {(node,): _Plan((node,), own, tree=node) for node, own in enumerate(cost)}
        self.bounds: dict[_Part, int] = {(node,): own for node, own in enumerate(cost)}
        self.cut: set[_Part] = set()
        self.tried: dict[_Part, int] = {}

    def solve(self, part: _Part) -> _Plan:
        effort = self.effort
        plan = run(self._greedy(part))
        self.effort = effort
        for breadth, width in _ROUNDS:
            plan = run(self._refine(plan, breadth, width))
        return plan

    def _visit(self, part: _Part) -> tuple[Digraph, list[int]]:
        self.effort -= len(part)
        return self.graph.induced(part), [self.cost[node] for node in part]

    def _bound(self, part: _Part) -> int:
        """The part's own critical path, which no tree beats."""
        if part not in self.bounds:
            finish: dict[int, int] = {}
            for node in part:
                finish[node] = self.cost[node] + max([0, *[finish.get(u, 0) for u in self.graph.pred[node]]])
            self.bounds[part] = max(finish.values())
        return self.bounds[part]

    def _settled(self, plan: _Plan) -> bool:
        if self.effort <= 0 or not plan.children:
            return True
        return (plan.length - self._bound(plan.part)) * _NEGLIGIBLE <= plan.length

    def _greedy(self, part: _Part, uneven: int = 0) -> Call[_Plan]:
        if part in self.best:
            return self.best[part]
        graph, cost = self._visit(part)
        streak = uneven if len(part) > _SMALL else 0
        if streak >= _SUSPICIOUS and (tree := exact_tree(graph)) is not None:
            length = int(critical_path(tree, cost.__getitem__))
            return _Plan(part, length, tree=map_leaves(tree, part.__getitem__))
        kind, pieces = split(graph)
        least = len(part) // _EVEN
        if len(pieces) == 1 or (streak >= _TOO_MANY and _rest(pieces) < least):
            self.cut.add(part)
            cuts = ranked_cuts(graph, cost, least if streak >= _TOO_MANY else 1)
            kind, pieces = "series", next(cuts).sides
        uneven = uneven + 1 if _rest(pieces) < least else 0
        children = []
        for piece in _select(part, pieces):
            children.append(self.best.get(piece) or (yield self._greedy(piece, uneven)))
        plan = _joined(part, kind, children)
        self.best[part] = self._or_layers(plan, graph, cost) if part in self.cut else plan
        return self.best[part]

    def _or_layers(self, plan: _Plan, graph: Digraph, cost: Sequence[int]) -> _Plan:
        """A barrier after each layer of equal depth, where that beats the plan, as it can in a wide graph."""
        layers = graph.layers()
        if sum([max([cost[node] for node in layer]) for layer in layers]) >= plan.length:
            return plan
        slabs = [
            _joined(layer, "parallel", [self.best[node,] for node in layer]) for layer in _select(plan.part, layers)
        ]
        return _joined(plan.part, "series", slabs)

    def _foresee(self, part: _Part, breadth: int) -> Call[_Plan]:
        """Choose each cut by how its two sides turn out when they are finished greedily."""
        plan: _Plan = yield self._greedy(part)
        if self.tried.get(part, 0) >= breadth or self._settled(plan):
            return plan
        self.tried[part] = breadth
        if part in self.cut:
            for bound, sides in islice(ranked_cuts(*self._visit(part)), breadth):
                if bound < plan.length and self.effort > 0:
                    rival = _joined(part, "series", (yield each(map(self._greedy, _select(part, sides)))))
                    plan = min(plan, rival, key=lambda found: found.length)
        self.best[part] = yield self._deepen(plan, lambda child: self._foresee(child.part, breadth))
        return self.best[part]

    def _deepen(self, plan: _Plan, improve: Callable[[_Plan], Call[_Plan]]) -> Call[_Plan]:
        """Improve the children whose length counts."""
        children = list(plan.children)
        floor = self._bound(plan.part) if plan.kind == "parallel" else 0
        for i in sorted(range(len(children)), key=lambda i: -children[i].length):
            if children[i].length > floor and children[i].children:
                children[i] = min(children[i], (yield improve(children[i])), key=lambda found: found.length)
            if plan.kind == "parallel":
                floor = max(floor, children[i].length)
        return _joined(plan.part, plan.kind, children)

    def _refine(self, plan: _Plan, breadth: int, width: int) -> Call[_Plan]:
        """One round: slide a window of `width` slabs along every series that counts."""
        if self._settled(plan):
            return plan
        if plan.kind == "series":
            done: list[_Plan] = []
            pending = _slabs(plan)[::-1]
            while pending:
                window = [pending.pop()]
                while pending and len(window) < width and sum(len(s.part) for s in (*window, pending[-1])) <= _SMALL:
                    window.append(pending.pop())
                window = yield self._recut(window, breadth)
                keep = len(window) // 2 if pending else 0
                done += window[: len(window) - keep]
                pending += window[::-1][:keep]
            plan = _joined(plan.part, "series", done)
        refined: _Plan = yield self._deepen(plan, lambda child: self._refine(child, breadth, width))
        return refined

    def _recut(self, window: list[_Plan], breadth: int) -> Call[list[_Plan]]:
        if len(window) == 1:
            return window
        old = _joined(tuple(sorted(chain.from_iterable(slab.part for slab in window))), "series", window)
        if self._settled(old):
            return window
        new = yield self._foresee(old.part, breadth)
        return _slabs(new) if new.length < old.length else window


def _rest(pieces: Sequence[Sequence[int]]) -> int:
    """How many nodes lie outside the largest piece."""
    return sum(map(len, pieces)) - max(map(len, pieces))
