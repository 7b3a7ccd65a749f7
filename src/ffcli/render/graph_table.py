"""A graph for the terminal: every tensor's shape, grouped by scope, with its pieces where it is parallel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import groupby
from typing import Any

from rich.console import Console, ConsoleOptions, Group, RenderableType

from ffcli.analysis.breakdown import operator_name
from ffcli.analysis.parts import leaving
from ffcli.analysis.scopes import Line, Scope, outline, relative, scope_tree
from ffcli.analysis.stored import in_reading_order, owners
from ffcli.builder.origins import fresh_symbols
from ffcli.ir.dim import Expr, symbols
from ffcli.ir.graph import Graph, Node, TaskAxis, mesh_size
from ffcli.ir.ratio import Ratio
from ffcli.ir.tensor import Parallel, Role, Tensor
from ffcli.render.abbreviations import Abbreviations
from ffcli.render.terminal import Columns, Facts, Heading, paragraph
from ffcli.text import counted, listing, quote

_HEADERS = ("tensor", "op", "stage", "shape", "inputs")
_STYLES = ("", "cyan", "", "green", "dim")
_MOST_VALUES = 6

_PIECES = "8/2 is a size of 8 in 2 slices, and sum and copy count partial sums and copies"
_MAPPING = (
    "A mapping says which pieces share a device. Each entry is an axis of the node's tasks, as in "
    "{}: (inputs) -> outputs, where a number is the dimension that is sliced along it."
)


@dataclass(frozen=True)
class GraphTable:
    """The table of a graph. Where it is wider than the window, long symbols and formulas are abbreviated."""

    graph: Graph
    #: Whether a run of repeated blocks is listed once.
    fold: bool = True
    #: The nodes to list, by default all.
    nodes: Collection[Node] | None = None
    #: A node to point out.
    marked: Node | None = None
    #: How many levels of scopes are opened, by default all. A closed scope is one row, with what leaves it.
    depth: int | None = None

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> Iterator[RenderableType]:
        graph = self.graph
        types = [tensor.type for tensor in graph.tensors.values() if tensor.type.dtype]
        # An export may have more tensors of sizes than of data.
        dtypes = Counter(t.dtype for t in types if t.value is None) or Counter(t.dtype for t in types)
        usual = dtypes.most_common(1)[0][0] if dtypes else None
        yield paragraph(graph.name, "bold")
        yield Facts(list(_facts(graph, usual)))
        lines, names = list(self._lines()), Abbreviations(graph.symbols)
        table = Columns(_HEADERS, _Rows(self, usual, str).of(lines), right=("stage",), styles=_STYLES)
        if graph.symbols and not table.fits(options.max_width):
            table = replace(table, rows=_Rows(self, usual, names.size).of(lines))
        if graph.nodes:
            yield Group("", table, names)
        if legend := list(_legend(graph, graph.nodes if self.nodes is None else self.nodes)):
            yield Group("", *(paragraph(text, "dim") for text in legend))

    def _lines(self) -> Iterator[Line]:
        def likeness(node: Node) -> Hashable:
            types = tuple((tensor.type, tensor.declared) for tensor in node.outputs)
            return node.op, node.mapping, types, node.error, self.marked and node.name == self.marked.name

        nodes = in_reading_order(self.graph)
        if self.nodes is not None:
            shown = {node.name for node in self.nodes}
            if self.marked is None:  # a scope's weights may be stored outside it
                shown |= {name for name, owner in owners(self.graph).items() if owner.name in shown}
            nodes = [node for node in nodes if node.name in shown]
        return outline(scope_tree(nodes), likeness if self.fold else None)


def _facts(graph: Graph, usual: str | None) -> Iterator[tuple[str, str]]:
    tensors = graph.tensors.values()
    marked = any(tensor.type.dtype != usual for tensor in tensors)
    facts = {
        "nodes": f"{len(graph.nodes):,}",
        "outputs": listing(graph.outputs),
        "dtype": f"{usual}{', where no other is shown' * marked}" if usual else "",
        "symbols": listing(graph.symbols, 40),
        "constraints": "; ".join(map(str, graph.constraints)),
        "mesh": " x ".join(f"{axis.name} {axis.size}" for axis in graph.mesh)
        + f" = {mesh_size(graph.mesh):,} devices" * bool(graph.mesh),
        "faults": listing((node.name for node in graph.nodes if node.error), 6),
        "unknown shapes": listing((tensor.name for tensor in tensors if tensor.type.lacks_shape), 6),
        "declared shapes": listing((tensor.name for tensor in tensors if tensor.declared), 6),
    }
    return ((name, text) for name, text in facts.items() if text)


def _legend(graph: Graph, shown: Iterable[Node]) -> Iterator[str]:
    used = symbols(size for node in shown for tensor in node.outputs for size in tensor.type.shape or ())
    for name, node in fresh_symbols(graph).items():
        if name in used:
            follows_unknown = any(graph.tensors[operand].type.lacks_shape for operand in node.inputs if operand)
            cause = "follows from an unknown shape" if follows_unknown else "depends on the data"
            yield f"{name} {cause}; node {quote(node.name)} ({node.op.title}) makes it."
    if any(tensor.declared for tensor in graph.tensors.values()):
        yield "A declared shape is the file's own claim, which no rule could check."
    if any(tensor.type.parallel for tensor in graph.tensors.values()):
        yield _PIECES + ("; @ names the mesh axes that they lie along." if graph.mesh else ".")
    if any(node.mapping for node in graph.nodes):
        yield _MAPPING.format("@mesh_axis" if graph.mesh else "degree")


class _Rows:
    """The rows for the lines of an outline. `spell` writes a size."""

    def __init__(self, table: GraphTable, usual: str | None, spell: Callable[[Any], str]) -> None:
        self._table, self._usual, self._spell = table, usual, cache(spell)
        self._staged = any(node.stage for node in table.graph.nodes)

    def of(self, lines: Iterable[Line]) -> Iterator[Sequence[str] | Heading]:
        depth = self._table.depth
        if depth is not None and self._table.nodes is not None:
            depth += 1  # the scope that is in focus is open
        above = None  # the tensor in the last row
        folded: list[Line] = []  # those whose first block is still being listed
        closed = None  # the level of the closed scope that the lines are in
        for line in lines:
            if closed is not None and line.level > closed:
                continue
            closed = None
            while folded and folded[-1].level >= line.level:
                yield from _repeats(folded.pop(), self._staged)
                above = None
            if isinstance(line.member, Node):
                yield from self._node(line, line.member, above)
            elif depth is not None and line.level >= depth and not any(node.error for node in line.member.nodes()):
                closed = line.level
                yield from self._closed(line, line.member)
            else:
                yield Heading(_indent(line) + line.label, "bold")
            folded += [line] * bool(line.repeats)
            above = line.member.outputs[-1].name if isinstance(line.member, Node) and line.member.outputs else None
        for line in reversed(folded):
            yield from _repeats(line, self._staged)

    def _closed(self, line: Line, scope: Scope[Node]) -> Iterator[Sequence[str]]:
        """A row for each shape that leaves a scope, but for those of constants and sizes."""
        graph, nodes = self._table.graph, list(scope.nodes())
        made = [graph.tensors[name] for name in leaving(graph, nodes)] or list(nodes[-1].outputs)
        made = [tensor for tensor in made if tensor.type.value is None] or made
        label, count = _indent(line) + line.label, counted(len(nodes), "node")
        for text in dict.fromkeys(_type(tensor, self._usual, self._spell) for tensor in made):
            yield label, count, "", text, ""
            label = count = ""

    def _node(self, line: Line, node: Node, above: str | None) -> Iterator[Sequence[str] | Heading]:
        """A row for each output, of which the first tells of the node as well, and one for the mapping."""
        op, stage = _operator(node), str(node.stage) * self._staged
        inputs = listing((_input(name, node) for name in node.inputs), 8)
        marked = self._table.marked
        mark = "!! " if node.error else ">> " if marked and marked.name == node.name else ""
        for tensor in node.outputs:
            name = relative(tensor.name, node.scope)
            stem, _, last = tensor.name.rpartition(".")
            if node.op.family == "parallel" and node.inputs == (above,) and f"{above}.".startswith(f"{stem}."):
                name, inputs = f"  .{last}", ""  # it carries on from the row above
            yield _indent(line) + mark + name, op, stage, _type(tensor, self._usual, self._spell), inputs
            op = stage = inputs = ""
        if node.error:
            yield Heading(f"{_indent(line)}   {node.error.splitlines()[0]}", "bold red")
        if node.mapping:
            yield Heading(f"{_indent(line)}  mapping {'; '.join(map(_task_axis, node.mapping))}", "magenta")


def _indent(line: Line) -> str:
    return "  " * min(line.level, 16)


def _repeats(line: Line, staged: bool) -> Iterator[Heading]:
    for stages, group in groupby(line.repeats, lambda scope: sorted({node.stage for node in scope.nodes()})):
        first, *rest = (scope.label for scope in group)
        where = f", on stage{'s' * (len(stages) > 1)} {listing(map(str, stages))}" * staged
        span = f"{first}..{rest[-1]}" if rest else first
        yield Heading(f"{_indent(line)}{span}: {len(rest) + 1} more like {line.label}{where}", "bold yellow")


def _input(name: str, node: Node) -> str:
    """Its own weights, such as `fc.bias`, are just above the node, so `.bias` is enough."""
    own = name.removeprefix(node.name)
    return own if own.startswith(".") and own != name else relative(name, node.scope) or "-"


def _operator(node: Node) -> str:
    return operator_name(node.op) + (f"+{node.op.fused}" if node.op.fused else "")


def _type(tensor: Tensor, usual: str | None, spell: Callable[[Any], str]) -> str:
    shape, dtype, parallel, value = tensor.type[:4]
    words = ["unknown"] * tensor.type.lacks_shape
    if shape is not None:
        sizes = (_sliced(spell(size), parallel, axis) for axis, size in enumerate(shape))
        words.append(f"[{', '.join(sizes)}]")
    if dtype != usual and (dtype or shape is not None):
        words.append(dtype or "of unknown type")
    if parallel:
        roles: tuple[Role, ...] = ("sum", "copy")
        words += [f"{role} {_degree(parallel, role)}" for role in roles if parallel.degree(role) > 1]
    if value and len(value) <= _MOST_VALUES and any(element is not None for element in value):
        words.append("= " + _elements(value, spell))
    return " ".join(words + ["(declared)"] * tensor.declared)


def _elements(value: Iterable[object], spell: Callable[[Any], str]) -> str:
    return ", ".join(
        "?" if x is None else f"{x:g}" if isinstance(x, float) else spell(x) if isinstance(x, Expr | Ratio) else str(x)
        for x in value
    )


def _sliced(size: str, parallel: Parallel | None, axis: int) -> str:
    if parallel is None or parallel.shard[axis] == 1:
        return size
    return f"{size if size.isidentifier() or size.isdigit() else f'({size})'}/{_degree(parallel, axis)}"


def _degree(parallel: Parallel, role: Role) -> str:
    return str(parallel.degree(role)) + "".join(f"@{axis}" for axis in parallel.axes(role))


def _task_axis(axis: TaskAxis) -> str:
    name = "".join(f"@{name}" for name in axis.mesh_axes) or axis.degree
    return f"{name}: ({', '.join(map(str, axis.inputs))}) -> {', '.join(map(str, axis.outputs))}"
