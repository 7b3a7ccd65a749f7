"""What each node costs, as numbers that a picture can be shaded by."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Literal, NamedTuple, TypeAlias, get_args

from ffcli.analysis.summary import Summary, summarize
from ffcli.errors import Error, unknown
from ffcli.ir.dim import Dim, product, substitute, symbols
from ffcli.ir.dtype import BITS
from ffcli.ir.graph import Graph, Node
from ffcli.parallel.collectives import redistributions
from ffcli.render.picture.leaves import Leaf, Remarks
from ffcli.text import listing
from ffcli.units import spell_bytes, spell_count, spell_seconds

Metric: TypeAlias = Literal["macs", "parameters", "memory", "time"]

#: Formulas have no order, so for shading each symbol without a value is given this one, and the picture says so.
ASSUMED_SIZE = 128


class Measure(NamedTuple):
    meaning: str
    unit: str
    noun: str
    #: By the node's name, with None for what is not known.
    values: dict[str, float | None]
    #: The symbols that were given `ASSUMED_SIZE`.
    assumed: tuple[str, ...] = ()

    def total(self, leaves: Iterable[Leaf]) -> float | None:
        values = [self.values[name] for leaf in leaves for name in leaf.nodes]
        return None if None in values else sum(filter(None, values))

    def amount(self, value: float) -> str:
        return spell_bytes(value) if self.unit == "B" else spell_seconds(value) if self.unit else spell_count(value)

    def spell(self, value: float | None) -> str:
        return f"{'unknown' if value is None else self.amount(value)} {self.noun}".rstrip()

    @property
    def proviso(self) -> str:
        return f"with {listing(self.assumed, 4)} taken as {ASSUMED_SIZE}" if self.assumed else ""


class Measures:
    """The measures of one graph, each worked out when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Metric, Measure] = {}

    @property
    def available(self) -> list[Metric]:
        return [metric for metric in get_args(Metric) if metric != "time" or self._graph.plan is not None]

    @cached_property
    def summary(self) -> Summary:
        return summarize(self._graph)

    def of(self, metric: Metric) -> Measure:
        """One measure, for every node."""
        if metric not in self._known:
            self._known[metric] = self._measure(metric)
        return self._known[metric]

    @cached_property
    def remarks(self) -> Remarks:
        """The collectives that each redistribution is."""
        collectives = {}
        for run in redistributions(self._graph) if self._graph.mesh else ():
            words = [f"{step.kind.replace('_', '-')} over {step.axis}" for step in run.steps if step.kind]
            collectives[run.result] = ", ".join(words)
        return Remarks(collectives, {})

    def plan_figures(self) -> dict[str, Any] | None:
        """A plan's breakdowns and choices. Its file may have been edited, so only what has the expected form counts."""
        if self._graph.plan is None:
            return None
        figures = {}
        for key in ("time", "memory", "choices"):
            if isinstance(part := self._graph.plan.get(key), Mapping):
                kinds = (int, float, str) if key == "choices" else (int, float)
                figures[key] = [(name, value) for name, value in part.items() if isinstance(value, kinds)]
        return figures

    def _measure(self, metric: Metric) -> Measure:
        match metric:
            case "macs":
                macs = {name: counts.macs.value for name, counts in self.summary.counts.items()}
                return _evaluated("multiply-accumulates", "", "MACs", macs)
            case "parameters":
                sizes = {name: counts.parameters.value for name, counts in self.summary.counts.items()}
                return _evaluated("parameters", "", "parameters", sizes)
            case "memory":
                held = {node.name: _bytes(self._graph, node) for node in self._graph.nodes}
                return _evaluated("bytes of weights and outputs, per device", "B", "", held)
            case "time":
                return Measure("estimated device time in a step", "s", "", dict(_seconds(self._graph)))
        raise unknown("measure", metric, get_args(Metric))


def _evaluated(meaning: str, unit: str, noun: str, exact: Mapping[str, Dim | None]) -> Measure:
    formulas = {size for size in exact.values() if size is not None}
    assumed = dict.fromkeys(sorted(symbols(formulas)), ASSUMED_SIZE)
    numbers = {size: _number(substitute(size, assumed)) for size in formulas}
    values = {name: None if size is None else numbers[size] for name, size in exact.items()}
    return Measure(meaning, unit, noun, values, tuple(assumed))


def _number(size: Dim) -> float | None:
    return float(size) if isinstance(size, int) and 0 <= size < 1e300 else None


def _seconds(graph: Graph) -> dict[str, float]:
    if graph.plan is None:
        raise Error("only a plan has times", hint="`ffcli parallelize MODEL --machine M` makes one")
    from ffcli.plan.pricing import node_seconds

    return dict.fromkeys((node.name for node in graph.nodes), 0.0) | dict(node_seconds(graph))


def _bytes(graph: Graph, node: Node) -> Dim | None:
    """One device's share of a node's outputs. A view has no memory of its own."""
    if node.op.view or _is_stored_elsewhere(graph, node):
        return 0
    total: Dim = 0
    for tensor in (tensor.type for tensor in node.outputs):
        if tensor.shape is None or not (bits := BITS.get(tensor.dtype or "")):
            return None
        total += product(tensor.shape) * bits // (8 * product(tensor.degrees.shard))
    return total


def _is_stored_elsewhere(graph: Graph, node: Node) -> bool:
    """A tensor that is only spread further is held as the last of those operators leaves it."""
    readers = graph.consumers[node.outputs[0].name] if node.op.family in ("source", "parallel") else ()
    return bool(readers) and all(getattr(reader.op, "raises", False) for reader in readers)
