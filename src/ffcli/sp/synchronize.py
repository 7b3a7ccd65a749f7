"""Making a graph series-parallel by adding orderings, while keeping its critical path short.

The problem: given a prime part (see `ffcli.sp.top_down`) with a cost on each node, find a series-parallel tree that
has each node once and implies every edge, and whose longest path is as short as can be. Any prefix of a topological
order is a legal place to force a series cut, and the search is over where to cut.

A greedy pass forces the most promising cut and goes on with both sides. That gives a series of stages. Where
neighbouring stages take longer than their nodes must, they are joined and cut again with lookahead: several cuts are
each finished greedily, and the best is kept. Rounds look further and further, until nothing is lost or the effort is
spent. Effort is counted in nodes visited, so results never vary.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence, Set
from itertools import accumulate, chain, islice
from typing import NamedTuple, TypeAlias

from ffcli.sp.digraph import Digraph
from ffcli.sp.exact import exact_tree
from ffcli.sp.recursion import Recursive, each, run
from ffcli.sp.top_down import split, top_down_tree
from ffcli.sp.tree import Kind, Tree, compose, critical_path, map_leaves

_Part: TypeAlias = tuple[int, ...]

# For each round: how many cuts to try in a prime part, and how many stages to join.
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
_TEST_AFTER, _EVEN_CUT_AFTER = 4, 24


class _Candidate(NamedTuple):
    """A tree for `part`: its children joined as `kind`, or else a finished `tree`."""

    part: _Part
    length: int
    kind: Kind = "series"
    children: Sequence[_Candidate] = ()
    tree: Tree[int] = 0


def synchronized_tree(graph: Digraph, cost: Sequence[int], sources: Set[int]) -> Tree[int]:
    """The tree of a transitively reduced graph. `sources` lead their prime part where that costs nothing."""

    def tree_of_prime(prime: list[int]) -> Tree[int]:
        inner, own = graph.induced(prime), [cost[node] for node in prime]
        search = _Search(inner, own, len(prime) * _EFFORT_PER_NODE + len(prime) * _EFFORT // graph.size)
        stages = _sources_apart(inner, own, [node in sources for node in prime])
        trees = [run(_tree(search.solve(stage))) for stage in stages if stage]
        return map_leaves(compose("series", trees), prime.__getitem__)

    return top_down_tree(graph, tree_of_prime)


def _sources_apart(graph: Digraph, cost: Sequence[int], is_source: Sequence[bool]) -> tuple[_Part, _Part]:
    """The sources that nothing is delayed by waiting for, and the rest. Weights then tangle no layers."""
    finish = graph.finishes(cost)
    moment = min(finish)
    leads = [source and time == moment for source, time in zip(is_source, finish, strict=True)]
    if moment and not all(lead or before for lead, before in zip(leads, graph.pred, strict=True)):
        leads = [False] * graph.size
    nodes = range(graph.size)
    return tuple(v for v in nodes if leads[v]), tuple(v for v in nodes if not leads[v])


def _tree(candidate: _Candidate) -> Recursive[Tree[int]]:
    return (
        compose(candidate.kind, (yield each(map(_tree, candidate.children)))) if candidate.children else candidate.tree
    )


def _joined(part: _Part, kind: Kind, children: Sequence[_Candidate]) -> _Candidate:
    lengths = [child.length for child in children]
    return _Candidate(part, sum(lengths) if kind == "series" else max(lengths), kind, children)


def _stages(candidate: _Candidate) -> list[_Candidate]:
    stages, pending = [], [candidate]
    while pending:
        top = pending.pop()
        if top.kind == "series" and top.children:
            pending += reversed(top.children)
        else:
            stages.append(top)
    return stages


def _select(part: _Part, pieces: Iterable[Sequence[int]]) -> list[_Part]:
    return [tuple([part[i] for i in piece]) for piece in pieces]


class _Search:
    """The best candidate known for each part of one prime part."""

    def __init__(self, graph: Digraph, cost: Sequence[int], effort: int) -> None:
        self.graph, self.cost, self.effort = graph, cost, effort
        self.best: dict[_Part, _Candidate] = {
            (node,): _Candidate((node,), own, tree=node) for node, own in enumerate(cost)
        }
        self.bounds: dict[_Part, int] = {(node,): own for node, own in enumerate(cost)}
        self.cut: set[_Part] = set()
        self.tried: dict[_Part, int] = {}

    def solve(self, part: _Part) -> _Candidate:
        effort = self.effort
        candidate = run(self._greedy(part))
        self.effort = effort
        for breadth, width in _ROUNDS:
            candidate = run(self._refine(candidate, breadth, width))
        return candidate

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

    def _is_good_enough(self, candidate: _Candidate) -> bool:
        if self.effort <= 0 or not candidate.children:
            return True
        return (candidate.length - self._bound(candidate.part)) * _NEGLIGIBLE <= candidate.length

    def _greedy(self, part: _Part, uneven: int = 0) -> Recursive[_Candidate]:
        if part in self.best:
            return self.best[part]
        graph, cost = self._visit(part)
        streak = uneven if len(part) > _SMALL else 0
        if streak >= _TEST_AFTER and (tree := exact_tree(graph)) is not None:
            length = int(critical_path(tree, cost.__getitem__))
            return _Candidate(part, length, tree=map_leaves(tree, part.__getitem__))
        kind, pieces = split(graph)
        least = len(part) // _EVEN
        if len(pieces) == 1 or (streak >= _EVEN_CUT_AFTER and _rest(pieces) < least):
            self.cut.add(part)
            cuts = ranked_cuts(graph, cost, least if streak >= _EVEN_CUT_AFTER else 1)
            kind, pieces = "series", next(cuts).sides
        uneven = uneven + 1 if _rest(pieces) < least else 0
        children = []
        for piece in _select(part, pieces):
            children.append(self.best.get(piece) or (yield self._greedy(piece, uneven)))
        candidate = _joined(part, kind, children)
        self.best[part] = self._or_layers(candidate, graph, cost) if part in self.cut else candidate
        return self.best[part]

    def _or_layers(self, candidate: _Candidate, graph: Digraph, cost: Sequence[int]) -> _Candidate:
        """A barrier after each layer of equal depth, where that beats the candidate, as it can in a wide graph."""
        layers = graph.layers()
        if sum([max([cost[node] for node in layer]) for layer in layers]) >= candidate.length:
            return candidate
        stages = [
            _joined(layer, "parallel", [self.best[node,] for node in layer])
            for layer in _select(candidate.part, layers)
        ]
        return _joined(candidate.part, "series", stages)

    def _look_ahead(self, part: _Part, breadth: int) -> Recursive[_Candidate]:
        """Choose each cut by how its two sides turn out when they are finished greedily."""
        candidate: _Candidate = yield self._greedy(part)
        if self.tried.get(part, 0) >= breadth or self._is_good_enough(candidate):
            return candidate
        self.tried[part] = breadth
        if part in self.cut:
            for bound, sides in islice(ranked_cuts(*self._visit(part)), breadth):
                if bound < candidate.length and self.effort > 0:
                    rival = _joined(part, "series", (yield each(map(self._greedy, _select(part, sides)))))
                    candidate = min(candidate, rival, key=lambda found: found.length)
        self.best[part] = yield self._deepen(candidate, lambda child: self._look_ahead(child.part, breadth))
        return self.best[part]

    def _deepen(
        self, candidate: _Candidate, improve: Callable[[_Candidate], Recursive[_Candidate]]
    ) -> Recursive[_Candidate]:
        """Improve the children whose length counts."""
        children = list(candidate.children)
        floor = self._bound(candidate.part) if candidate.kind == "parallel" else 0
        for i in sorted(range(len(children)), key=lambda i: -children[i].length):
            if children[i].length > floor and children[i].children:
                children[i] = min(children[i], (yield improve(children[i])), key=lambda found: found.length)
            if candidate.kind == "parallel":
                floor = max(floor, children[i].length)
        return _joined(candidate.part, candidate.kind, children)

    def _refine(self, candidate: _Candidate, breadth: int, width: int) -> Recursive[_Candidate]:
        """One round: slide a window of `width` stages along every series that counts."""
        if self._is_good_enough(candidate):
            return candidate
        if candidate.kind == "series":
            done: list[_Candidate] = []
            pending = _stages(candidate)[::-1]
            while pending:
                window = [pending.pop()]
                while pending and len(window) < width and sum(len(s.part) for s in (*window, pending[-1])) <= _SMALL:
                    window.append(pending.pop())
                window = yield self._recut(window, breadth)
                keep = len(window) // 2 if pending else 0
                done += window[: len(window) - keep]
                pending += window[::-1][:keep]
            candidate = _joined(candidate.part, "series", done)
        refined: _Candidate = yield self._deepen(candidate, lambda child: self._refine(child, breadth, width))
        return refined

    def _recut(self, window: list[_Candidate], breadth: int) -> Recursive[list[_Candidate]]:
        if len(window) == 1:
            return window
        old = _joined(tuple(sorted(chain.from_iterable(stage.part for stage in window))), "series", window)
        if self._is_good_enough(old):
            return window
        new = yield self._look_ahead(old.part, breadth)
        return _stages(new) if new.length < old.length else window


def _rest(pieces: Sequence[Sequence[int]]) -> int:
    """How many nodes lie outside the largest piece."""
    return sum(map(len, pieces)) - max(map(len, pieces))


class Cut(NamedTuple):
    """No tree with this cut is shorter than `bound`, the sum of its two sides' critical paths."""

    bound: int
    sides: tuple[list[int], list[int]]


def ranked_cuts(graph: Digraph, cost: Sequence[int], least: int = 1) -> Iterator[Cut]:
    """Prefixes by earliest and latest start and finish, and by depth, the most promising first.

    A cut is judged by the time that it loses, over the square root of its smaller side: by loss alone, a wide
    graph would be shaved a few cheap nodes at a time. Cuts with under `least` nodes on a side come last.
    """
    size = graph.size
    finish, tail = graph.finishes(cost), graph.tails(cost)
    longest = max(finish)
    timings = (
        finish,
        [-time for time in tail],
        [time - own for time, own in zip(finish, cost, strict=True)],
        [own - time for time, own in zip(tail, cost, strict=True)],
        graph.depths(),
    )
    orders = [sorted(range(size), key=timing.__getitem__) for timing in timings]
    cuts = []
    for which, (timing, order) in enumerate(zip(timings, orders, strict=True)):
        before = list(accumulate([finish[node] for node in order], max))
        after = list(accumulate([tail[node] for node in reversed(order)], max))
        for at in range(1, size):
            if timing[order[at - 1]] != timing[order[at]]:
                bound, smaller = before[at - 1] + after[size - 1 - at], min(at, size - at)
                loss = (bound - longest) / (longest or 1)
                cuts.append((smaller < least, loss * loss / smaller, -smaller, which, at, bound))
    seen = []
    for *_, which, at, bound in sorted(cuts):
        if (prefix := sorted(orders[which][:at])) not in seen:
            seen.append(prefix)
            yield Cut(bound, (prefix, sorted(orders[which][at:])))
