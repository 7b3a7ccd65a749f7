"""A series-parallel decomposition for the terminal: the tree, and then how it differs from the graph."""

from __future__ import annotations

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from typing import Any

from rich.cells import cell_len
from rich.console import Console, ConsoleOptions
from rich.segment import Segment
from rich.style import Style

from ffcli import sp
from ffcli.analysis.stored import stored_nodes
from ffcli.analysis.structure import has_work, sources, to_dag
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import spell_shape
from ffcli.render.terminal import Columns, wrapped
from ffcli.sp.tree import pruned
from ffcli.text import counted, listing, printable

#: A subtree below this depth is printed later as a part of its own, so indentation does not grow with the graph.
MAX_DEPTH = 10
#: The fewest columns that a leaf gets, however deep it is.
_LEAST_ROOM = 20

_DIM, _BOLD, _NOTE = Style(dim=True), Style(bold=True), Style(color="yellow")
_KINDS = {"series": Style(color="blue", bold=True), "parallel": Style(color="green", bold=True)}

_VERDICTS = {
    "exact": "the graph is series-parallel, and the tree orders two nodes exactly when it does.",
    "sources-first": "the tree is exact, but for putting the graph's sources ahead of everything else.",
    "synchronize": "the graph is not series-parallel, so the tree adds orderings.",
    "duplicate": "the graph is not series-parallel, so the tree repeats nodes.",
}


class SpTree:
    """What rich draws for the decomposition of a model or a plain DAG."""

    def __init__(self, graph: Graph | sp.Dag, result: sp.Decomposition, binary: sp.Associativity | None = None) -> None:
        self._graph = graph
        self._result = result
        # In an exact tree each layer's weights add two levels, which would bury the model's own structure.
        self._beside = _first_readers(graph) if isinstance(graph, Graph) and not binary else {}
        self._details = _details(graph, self._beside)
        self._notes = _notes(graph, result)
        self._roots: list[sp.Tree[sp.Node]] = []
        if result.tree is not None:
            tree: Any = pruned(result.tree, lambda leaf: None if leaf in self._beside else leaf)
            self._roots = [sp.to_binary(tree, binary) if binary else tree]

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[Segment | Columns]:
        parts = list(self._roots)
        for number, part in enumerate(parts, 1):  # drawing a part appends those below it
            if number > 1:
                yield Segment(f"part {number}: ", _BOLD)
            yield from self._part(part, parts, options.max_width)
            yield Segment.line()
        for paragraph in self._explanation():
            for line in textwrap.wrap(printable(paragraph), min(options.max_width, 120), break_on_hyphens=False):
                yield from (Segment(line), Segment.line())
        yield Segment.line()
        rows = [_compared("critical path", self._result.critical_path), _compared("work", self._result.work)]
        yield Columns(["measure", "graph", "tree", "ratio"], rows, right=["graph", "tree", "ratio"])

    def _part(self, root: sp.Tree[sp.Node], parts: list[sp.Tree[sp.Node]], width: int) -> Iterator[Segment]:
        stack = [(root, 0, "", "")]
        while stack:
            tree, depth, guide, below = stack.pop()
            yield Segment(guide, _DIM)
            if not isinstance(tree, sp.Composition):
                yield from self._leaf(tree, below, width)
            elif depth == MAX_DEPTH:
                parts.append(tree)
                yield Segment(f"see part {len(parts)}", _BOLD)
            else:
                yield Segment(tree.kind, _KINDS[tree.kind])
                *others, last = tree.children
                stack.append((last, depth + 1, below + "└─ ", below + "   "))
                stack += [(child, depth + 1, below + "├─ ", below + "│  ") for child in reversed(others)]
            yield Segment.line()

    def _leaf(self, name: sp.Node, guide: str, width: int) -> Iterator[Segment]:
        """A node's name, details and note. What does not fit goes on further lines, which start with `guide`."""
        texts = [(str(name), None), (self._details.get(name), _DIM), (self._notes.get(name), _NOTE)]
        room, used = max(width - len(guide), _LEAST_ROOM), 0
        for text, style in texts:
            for part in wrapped(printable(text), room - 2) if text else ():
                if used and used + 2 + cell_len(part) > room:
                    yield from (Segment.line(), Segment(guide, _DIM))
                    used, part = 0, f"  {part}"
                elif used:
                    part = f"  {part}"
                yield Segment(part, style)
                used += cell_len(part)

    def _explanation(self) -> Iterator[str]:
        result = self._result
        yield "The graph is empty." if result.tree is None else f"Method {result.method}: {_VERDICTS[result.method]}"
        if result.witness:
            yield f"Witness: {result.witness}."
        if result.method == "synchronize":
            barriers = counted(len(result.added_orderings), "barrier")
            yield f'Added: {barriers}. Nodes that wait at one are marked "waits for".'
        if self._beside:
            yield 'Weights and constants follow a "+" at their first reader; --format json has every node.'
        if isinstance(self._graph, Graph):
            yield (
                "A node costs its multiply-accumulates, or else its elements; sources are free."
                if has_work(self._graph)
                else "Each node costs 1, since not every size is known (--dim gives a symbol its value)."
            )


def _details(graph: Graph | sp.Dag, beside: Mapping[sp.Node, Node]) -> dict[sp.Node, str]:
    if isinstance(graph, sp.Dag):
        plain = all(cost == 1 for cost in graph.costs)
        return {} if plain else {name: f"cost {_number(cost)}" for name, cost in graph.cost_of().items()}
    read: dict[str, list[str]] = {}
    for node in graph.nodes:
        if (reader := beside.get(node.name)) and node.op.family == "source":
            own = node.name.startswith(f"{reader.name}.")
            read.setdefault(reader.name, []).append(node.name.removeprefix(reader.name * own))
    return {node.name: _describe(node, read.get(node.name, ())) for node in graph.nodes}


def _describe(node: Node, stored: Sequence[str]) -> str:
    types = [tensor.type for tensor in node.outputs]
    shapes = (spell_shape(t.shape) + (f" in {t.parallel}" if t.parallel else "") for t in types)
    return f"{node.op.name} {listing(shapes, 3)}" + (f"  + {', '.join(stored)}" if stored else "")


def _first_readers(graph: Graph) -> dict[sp.Node, Node]:
    """For each weight or constant, and each step of its chain, the first node that computes with it."""
    early, stored = set(sources(graph)), stored_nodes(graph)
    owner: dict[sp.Node, Node] = {}
    places = {node.name: place for place, node in enumerate(graph.nodes)}
    for node in reversed(graph.nodes):
        if node.name in early and node.name in stored:
            readers = (owner.get(user.name, user) for t in node.outputs for user in graph.consumers[t.name])
            if first := min(readers, key=lambda reader: places[reader.name], default=None):
                owner[node.name] = first
    return owner


def _notes(graph: Graph | sp.Dag, result: sp.Decomposition) -> dict[sp.Node, str]:
    """What the method did to each node that it changed."""
    if result.method == "duplicate" and result.tree is not None:
        counts: Counter[sp.Node] = Counter(sp.leaves(result.tree))
        return {name: f"runs {count:,} times" for name, count in counts.items() if count > 1}
    if result.method != "synchronize":
        return {}
    needs: dict[sp.Node, set[sp.Node]] = defaultdict(set)
    for source, target in (graph if isinstance(graph, sp.Dag) else to_dag(graph)).edges:
        needs[target].add(source)
    notes = {}
    for before, after in result.added_orderings:
        everyone = set(before)
        for name in after:
            shown = [str(other)[:80] for other in islice(filterfalse(needs[name].__contains__, before), 3)]
            more = len(before) - len(needs[name] & everyone) - len(shown)
            notes[name] = f"waits for {', '.join(shown)}" + f" and {more:,} more" * (more > 0)
    return notes


def _compared(what: str, measure: sp.Comparison) -> list[str]:
    ratio = f"{measure.tree / measure.graph:.3f}" if measure.graph else ""
    return [what, _number(measure.graph), _number(measure.tree), ratio]


def _number(value: float) -> str:
    return f"{value:,}" if isinstance(value, int) and value < 10**18 else f"{value:,.10g}"
