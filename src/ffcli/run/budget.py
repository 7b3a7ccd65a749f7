"""What a run would take, estimated from shapes so that one too large is refused before it starts."""

from __future__ import annotations

import math
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

from ffcli.analysis.measures import node_macs
from ffcli.errors import CannotRun, Error
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType, spell_shape
from ffcli.ops.attention import Attending
from ffcli.run.schedule import schedule
from ffcli.text import quote
from ffcli.units import spell_bytes

#: Past these, a check in NumPy takes many minutes and shows nothing that a smaller model would not.
MAX_MACS = 2 * 10**12
MAX_ELEMENTS = 5 * 10**9
MAX_TASKS = 5 * 10**6

_BYTES = 8
#: The multiply-accumulates that take as long as making one element of a tensor, and as starting one node.
_MACS_PER_ELEMENT, _MACS_PER_NODE = 100, 10**6
#: Arrays the size of a result that a reference, and then the comparison, hold at one time.
_TEMPORARIES = 6
_ADVICE = (
    "check a smaller model: --set changes a configuration (fewer layers, narrower ones), and --dim a symbolic size"
)


def check_budget(graphs: Sequence[Graph]) -> None:
    """Refuse graphs that cannot be run side by side."""
    need, have = sum(map(peak_bytes, graphs)), memory_bytes()
    if need > have:
        largest = max((t for graph in graphs for t in graph.tensors.values()), key=lambda t: elements(t.type))
        raise CannotRun(
            f"the run needs about {spell_bytes(need)} of memory, but this machine has {spell_bytes(have)}",
            details=[f"the largest tensor is {quote(largest.name)}, {spell_shape(largest.type.shape)}"],
            hint=_ADVICE,
        )
    nodes = [(graph, turn.node) for graph in graphs for turn in schedule(graph, graph.outputs)]
    for noun, limit, total in (
        ("multiply-accumulates", MAX_MACS, sum(_macs(graph, node) for graph, node in nodes)),
        ("tensor elements", MAX_ELEMENTS, sum(elements(t.type) for _, node in nodes for t in node.outputs)),
        ("pieces", MAX_TASKS, sum(node.outputs[0].type.degrees.pieces for _, node in nodes)),
    ):
        if total > limit:
            raise CannotRun(f"the run's {total:.3g} {noun} are past the limit of {limit:.3g}", hint=_ADVICE)


def effort(graphs: Sequence[Graph]) -> int:
    """A measure of the time that the graphs take to run, in multiply-accumulates."""
    total = 0
    for graph in graphs:
        for node, _ in schedule(graph, graph.outputs):
            made = sum(elements(tensor.type) for tensor in node.outputs) + _scores(graph, node)
            total += _macs(graph, node) + made * _MACS_PER_ELEMENT + _MACS_PER_NODE
    return max(total, 1)


def peak_bytes(graph: Graph) -> int:
    """The most memory that a run holds at once. A size that depends on data counts as 1."""
    live = peak = 0
    for node, freed in schedule(graph, graph.outputs):
        live += sum(elements(tensor.type) for tensor in node.outputs)
        peak = max(peak, live + _scratch(graph, node))
        live -= sum(elements(graph.tensors[name].type) for name in freed)
    return peak * _BYTES


def memory_bytes() -> int:
    """The machine's memory, or this process's share where a container or `ulimit` gives it less."""
    limits = [2**40]
    with suppress(AttributeError, ImportError, ValueError):  # these are POSIX's
        import resource

        limits += [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE"), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for path in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(OSError, ValueError):
            limits.append(int(Path(path).read_text()))
    return min(limit for limit in limits if limit > 0)


def elements(tensor: TensorType) -> int:
    """A tensor's number of elements. A size that depends on data counts as 1."""
    return _known(tensor.shape or ())


def _known(sizes: Iterable[object]) -> int:
    return math.prod(size for size in sizes if isinstance(size, int))


def _scratch(graph: Graph, node: Node) -> int:
    """The elements that a node needs while it runs, beside its operands and results."""
    ins, outs = graph.operand_types(node), [tensor.type for tensor in node.outputs]
    own = sum(map(elements, outs)) * (_TEMPORARIES if node.operands else 1)
    if scores := _scores(graph, node):
        blocks = 1 if vars(node.op)["dropout"] or node.op.name != "attention" else _known(ins[0].dims[-2:-1]) // 256
        own += _TEMPORARIES * scores // max(blocks, 1)
    summands = sum(2 * elements(t) * t.degrees.sum for t in ins if t.degrees.sum > 1)
    # Raising operators hand out views of one array, but every other task makes its own.
    views = node.op.name in ("replicate", "repartition")
    return own + summands + sum(elements(t) * t.degrees.sum * t.degrees.copy for t in outs if t.parallel and not views)


def _scores(graph: Graph, node: Node) -> int:
    types = graph.operand_types(node)
    if not isinstance(node.op, Attending) or any(tensor.shape is None for tensor in types[:3]):
        return 0
    return _known(node.op.scores(*(tensor.shape or () for tensor in types))[:1])


def _macs(graph: Graph, node: Node) -> int:
    output = node.outputs[0].type
    try:
        macs = _known([node_macs(graph, node)])
    except Error:  # they are not known, as for an `If` whose branches differ
        macs = 0
    return macs * (1 + output.degrees.copy if output.parallel else 1)
