"""A graph for the terminal: every tensor's shape, grouped by scope, with its pieces where it is parallel."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from itertools import groupby

from rich.console import Group, RenderableType

from ffcli.analysis.breakdown import operator_name
from ffcli.analysis.scopes import Line, Scope, outline, relative, scope_tree
from ffcli.analysis.stored import in_reading_order
from ffcli.ir.graph import Graph, Node, TaskAxis, mesh_size
from ffcli.ir.tensor import Parallel, Role, Tensor
from ffcli.render.terminal import Columns, Facts, Heading, paragraph
from ffcli.text import listing

_HEADERS = ("tensor", "op", "stage", "shape", "inputs")
_STYLES = ("", "cyan", "", "green", "dim")
_MOST_VALUES = 6

_PIECES = "8/2 is a size of 8 in 2 slices, and sum and copy count partial sums and copies"
_MAPPING = (
    "A mapping says which pieces share a device. Each entry is an axis of the node's tasks, as in "
    "{}: (inputs) -> outputs, where a number is the dimension that is sliced along it."
)


def graph_table(graph: Graph, *, fold: bool = True) -> RenderableType:
    dtypes = Counter(tensor.type.dtype for tensor in graph.tensors.values() if tensor.type.dtype)
    usual = dtypes.most_common(1)[0][0] if dtypes else None
    parts: list[RenderableType] = [paragraph(graph.name, "bold"), Facts(list(_facts(graph, usual)))]
    if graph.nodes:
        parts += ["", Columns(_HEADERS, _rows(graph, usual, fold), right=("stage",), styles=_STYLES)]
    if legend := list(_legend(graph)):
        parts += ["", *(paragraph(text, "dim") for text in legend)]
    return Group(*parts)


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
        "unknown shapes": listing((tensor.name for tensor in tensors if tensor.type.lacks_shape), 6),
        "declared shapes": listing((tensor.name for tensor in tensors if tensor.declared), 6),
    }
    return ((name, text) for name, text in facts.items() if text)


def _legend(graph: Graph) -> Iterator[str]:
    if any(tensor.declared for tensor in graph.tensors.values()):
        yield "A declared shape is the file's own claim, which no rule could check."
    if any(tensor.type.parallel for tensor in graph.tensors.values()):
        yield _PIECES + ("; @ names the mesh axes that they lie along." if graph.mesh else ".")
    if any(node.mapping for node in graph.nodes):
        yield _MAPPING.format("@mesh_axis" if graph.mesh else "degree")


def _rows(graph: Graph, usual: str | None, fold: bool) -> Iterator[Sequence[str] | Heading]:
    def likeness(node: Node) -> Hashable:
        return node.op, node.mapping, tuple((tensor.type, tensor.declared) for tensor in node.outputs)

    staged = any(node.stage for node in graph.nodes)
    above = None  # the tensor in the last row
    folded: list[Line] = []  # those whose first block is still being listed
    for line in outline(scope_tree(in_reading_order(graph)), likeness if fold else None):
        while folded and folded[-1].level >= line.level:
            yield from _repeats(folded.pop(), staged)
            above = None
        if isinstance(line.member, Scope):
            yield Heading(_indent(line) + line.label, "bold")
            folded += [line] * bool(line.repeats)
        else:
            yield from _node_rows(line, line.member, above, usual, staged)
        above = line.member.outputs[-1].name if isinstance(line.member, Node) and line.member.outputs else None
    for line in reversed(folded):
        yield from _repeats(line, staged)


def _indent(line: Line) -> str:
    return "  " * min(line.level, 16)


def _repeats(line: Line, staged: bool) -> Iterator[Heading]:
    for stages, group in groupby(line.repeats, lambda scope: sorted({node.stage for node in scope.nodes()})):
        first, *rest = (scope.label for scope in group)
        where = f", on stage{'s' * (len(stages) > 1)} {listing(map(str, stages))}" * staged
        span = f"{first}..{rest[-1]}" if rest else first
        yield Heading(f"{_indent(line)}{span}: {len(rest) + 1} more like {line.label}{where}", "bold yellow")


def _node_rows(
    line: Line, node: Node, above: str | None, usual: str | None, staged: bool
) -> Iterator[Sequence[str] | Heading]:
    """A row for each output, of which the first tells of the node as well, and one for the mapping."""
    op, stage = _operator(node), str(node.stage) * staged
    inputs = listing((_input(name, node) for name in node.inputs), 8)
    for tensor in node.outputs:
        name = relative(tensor.name, node.scope)
        stem, _, last = tensor.name.rpartition(".")
        if node.op.family == "parallel" and node.inputs == (above,) and f"{above}.".startswith(f"{stem}."):
            name, inputs = f"  .{last}", ""  # it carries on from the row above
        yield _indent(line) + name, op, stage, _type(tensor, usual), inputs
        op = stage = inputs = ""
    if node.mapping:
        yield Heading(f"{_indent(line)}  mapping {'; '.join(map(_task_axis, node.mapping))}", "magenta")


def _input(name: str, node: Node) -> str:
    """Its own weights, such as `fc.bias`, are just above the node, so `.bias` is enough."""
    own = name.removeprefix(node.name)
    return own if own.startswith(".") and own != name else relative(name, node.scope) or "-"


def _operator(node: Node) -> str:
    return operator_name(node.op) + (f"+{node.op.fused}" if node.op.fused else "")


def _type(tensor: Tensor, usual: str | None) -> str:
    shape, dtype, parallel, value = tensor.type[:4]
    words = ["unknown"] * tensor.type.lacks_shape
    if shape is not None:
        sizes = (_sliced(str(size), parallel, axis) for axis, size in enumerate(shape))
        words.append(f"[{', '.join(sizes)}]")
    if dtype != usual and (dtype or shape is not None):
        words.append(dtype or "of unknown type")
    if parallel:
        roles: tuple[Role, ...] = ("sum", "copy")
        words += [f"{role} {_degree(parallel, role)}" for role in roles if parallel.degree(role) > 1]
    if value and len(value) <= _MOST_VALUES and any(element is not None for element in value):
        words.append("= " + _elements(value))
    return " ".join(words + ["(declared)"] * tensor.declared)


def _elements(value: Iterable[object]) -> str:
    return ", ".join("?" if x is None else f"{x:g}" if isinstance(x, float) else str(x) for x in value)


def _sliced(size: str, parallel: Parallel | None, axis: int) -> str:
    if parallel is None or parallel.shard[axis] == 1:
        return size
    return f"{size if size.isidentifier() or size.isdigit() else f'({size})'}/{_degree(parallel, axis)}"


def _degree(parallel: Parallel, role: Role) -> str:
    return str(parallel.degree(role)) + "".join(f"@{axis}" for axis in parallel.axes(role))


def _task_axis(axis: TaskAxis) -> str:
    name = "".join(f"@{name}" for name in axis.mesh_axes) or axis.degree
    return f"{name}: ({', '.join(map(str, axis.inputs))}) -> {', '.join(map(str, axis.outputs))}"
