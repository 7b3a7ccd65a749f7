"""The numbers on a picture: what each node costs, and for a plan the figures of its step, as the planner has them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, TypeAlias, get_args

from ffcli.analysis.summary import Summary, summarize
from ffcli.errors import Error, unknown
from ffcli.ir.dim import Dim, product, substitute, symbols
from ffcli.ir.dtype import BITS
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.graph import Graph, Node
from ffcli.parallel.routes import redistributions
from ffcli.render.picture.leaves.leaf import Leaf
from ffcli.render.picture.leaves.wording import PlanFacts
from ffcli.text import listing
from ffcli.units import spell_bytes, spell_count, spell_seconds

if TYPE_CHECKING:
    from ffcli.costs.report import PlanReport

Metric: TypeAlias = Literal["macs", "parameters", "memory", "time"]

#: Formulas have no order, so for shading each symbol without a value is given this one, and the picture says so.
ASSUMED_SIZE = 128


class Measure(NamedTuple):
    """One kind of cost, for every node."""

    meaning: str
    unit: str
    noun: str
    #: By the node's name, with None for what is not known.
    values: dict[str, float | None]
    #: The symbols that were given `ASSUMED_SIZE`.
    assumed: tuple[str, ...] = ()
    #: Whether it is what one device has of a plan, so that it does not add up over stages.
    per_device: bool = False

    def total(self, leaves: Iterable[Leaf]) -> float | None:
        """The sum over some leaves, or None if any of it is unknown."""
        values = [self.values.get(name, 0) for leaf in leaves for name in leaf.nodes]
        return None if None in values else sum(filter(None, values))

    def amount(self, value: float) -> str:
        """A value with its unit."""
        return spell_bytes(value) if self.unit == "B" else spell_seconds(value) if self.unit else spell_count(value)

    def spell(self, value: float | None) -> str:
        """A value with its unit or its noun."""
        return f"{'unknown' if value is None else self.amount(value)} {self.noun}".rstrip()

    @property
    def proviso(self) -> str:
        """What was assumed, if anything was."""
        return f"with {listing(self.assumed, 4)} taken as {ASSUMED_SIZE}" if self.assumed else ""


class Measures:
    """The measures of one graph, each worked out when it is first asked for."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._known: dict[Metric, Measure] = {}

    @property
    def available(self) -> list[Metric]:
        """The measures that this graph has."""
        return [metric for metric in get_args(Metric) if metric != "time" or self.report is not None]

    @cached_property
    def summary(self) -> Summary:
        """The exact counts."""
        return summarize(self._graph)

    @cached_property
    def _priced(self) -> PlanReport:
        if self._graph.plan is None:
            raise Error("only a plan has times", hint="`ffcli parallelize MODEL --machine M` makes one")
        from ffcli.costs.report import PlanReport
        from ffcli.search.planner import read_plan

        return PlanReport(self._graph, *read_plan(self._graph))

    @cached_property
    def report(self) -> PlanReport | None:
        """The priced step of a plan. One that was edited so that it cannot be priced is still drawn, as a graph."""
        with suppress(Error):
            return self._priced
        return None

    def of(self, metric: Metric) -> Measure:
        """One measure, for every node."""
        if metric not in self._known:
            self._known[metric] = self._measure(metric)
        return self._known[metric]

    def _measure(self, metric: Metric) -> Measure:
        nothing: dict[str, float | None] = dict.fromkeys((node.name for node in self._graph.nodes), 0.0)
        match metric:
            case "macs":
                macs = {name: counts.macs.value for name, counts in self.summary.counts.items()}
                return _evaluated("multiply-accumulates", "", "MACs", macs)
            case "parameters":
                sizes = {name: counts.parameters.value for name, counts in self.summary.counts.items()}
                return _evaluated("parameters", "", "parameters", sizes)
            case "memory" if self.report is not None:
                meaning = "what one device keeps: weights with their state, and saved activations"
                return Measure(meaning, "B", "", nothing | self._priced.bytes, per_device=True)
            case "memory":
                held = {node.name: _bytes(self._graph, node) for node in self._graph.nodes}
                return _evaluated("bytes of weights and outputs, per device", "B", "", held)
            case "time":
                meaning = "one device's estimated computing time in a step"
                return Measure(meaning, "s", "", nothing | self._priced.seconds, per_device=True)
        raise unknown("measure", metric, get_args(Metric))

    @cached_property
    def remarks(self) -> PlanFacts:
        """The collectives that each redistribution is. A plan also knows their bytes, and the types that it runs in."""
        collectives = {}
        if (report := self.report) is not None:
            for result, sent in report.collectives.items():
                words = [f"{_collective(each.kind, each.axes)} ({spell_bytes(each.bytes)})" for each in sent]
                collectives[result] = ", ".join(words)
            return PlanFacts(collectives, report.dtypes)
        for run in redistributions(self._graph) if self._graph.mesh else ():
            words = [_collective(each.kind, each.axes) for each in run.transitions if each.kind]
            collectives[run.result] = ", ".join(words)
        return PlanFacts(collectives, {})

    def collectives_of(self, node: Node) -> list[tuple[str, str]]:
        """The name of each collective that ends at a node of a plan, with its bytes and its time."""
        report = self.report
        sent = report.collectives.get(node.outputs[0].name, ()) if report else ()
        return [(_collective(s.kind, s.axes), f"{spell_bytes(s.bytes)} in {spell_seconds(s.seconds)}") for s in sent]

    def devices_of(self, stages: Iterable[int | None]) -> str:
        """`devices 8-15` for some stages of a plan, or nothing if it does not say where they run."""
        records, wanted = (self._graph.plan or FrozenMap()).get("stages"), set(stages)
        ranges = set()
        for record in records if isinstance(records, tuple | list) else ():
            match record:
                case {"stage": int(stage), "first_device": int(first), "devices": int(count)} if stage in wanted:
                    ranges.add((first, first + count - 1))
        joined: list[tuple[int, int]] = []
        for first, last in sorted(ranges):
            adjoins = bool(joined) and first <= joined[-1][1] + 1
            joined.append((joined.pop()[0] if adjoins else first, last))
        words = [str(first) if first == last else f"{first}\N{EN DASH}{last}" for first, last in joined]
        is_one = len(joined) == 1 and joined[0][0] == joined[0][1]
        return f"{'device' if is_one else 'devices'} {listing(words, 4)}" if words else ""

    def plan_captions(self) -> Iterator[str]:
        """A plan's step time and peak memory, and the choices that its mesh does not tell."""
        plan = self._graph.plan or FrozenMap()
        if isinstance(choices := plan.get("choices"), Mapping):
            words = {"expert": "experts split {} ways", "interleave": "{} interleaved stages on each device"}
            if told := [text.format(choices[key]) for key, text in words.items() if choices.get(key, 1) != 1]:
                yield ", ".join(told)
        recorded = priced = None
        match plan.get("step_seconds"), plan.get("peak_bytes"):
            case int() | float() as seconds, int() | float() as peak:
                recorded = _step_words(seconds, peak)
        if (report := self.report) is not None:
            priced = _step_words(sum(report.schedule.time()), report.schedule.peak().bytes)
        if priced or recorded:
            yield f"estimated: {priced or recorded}"
        if priced and recorded and priced != recorded:
            yield f"the file, which `ffcli cost` would bring up to date, says {recorded}"

    def plan_figures(self) -> dict[str, Any] | None:
        """What the page shows of a plan as a whole. Its figures come from the same pricing as each node's do."""
        if self._graph.plan is None:
            return None
        figures: dict[str, Any] = {}
        for key in ("choices", "workload"):
            if isinstance(part := self._graph.plan.get(key), Mapping):
                figures[key] = [(name, value) for name, value in part.items() if isinstance(value, int | float | str)]
        if (report := self.report) is not None:
            schedule, ranks = report.schedule, range(report.step.pipeline.degree)
            figures["time"] = list(schedule.time()._asdict().items())
            figures["memory"] = list(schedule.peak().memory._asdict().items())
            figures["peaks"] = [(self.devices_of([rank]), schedule.rank_peak(rank).bytes) for rank in ranks]
            figures["microbatches"] = report.step.microbatches
            figures["stage"] = schedule.peak().stage if len(ranks) > 1 else None
            figures["timeline"] = [span._asdict() | {"memory": span.memory._asdict()} for span in report.timeline]
        return figures


def _step_words(seconds: float, peak_bytes: float) -> str:
    return f"{spell_seconds(seconds)} a step, {spell_bytes(peak_bytes)} on the fullest device"


def _collective(kind: str, axes: Iterable[str]) -> str:
    return f"{kind.replace('_', '-')} over {' x '.join(axes)}"


def _evaluated(meaning: str, unit: str, noun: str, exact: Mapping[str, Dim | None]) -> Measure:
    formulas = {size for size in exact.values() if size is not None}
    assumed = dict.fromkeys(sorted(symbols(formulas)), ASSUMED_SIZE)
    numbers = {size: _number(substitute(size, assumed)) for size in formulas}
    values = {name: None if size is None else numbers[size] for name, size in exact.items()}
    return Measure(meaning, unit, noun, values, tuple(assumed))


def _number(size: Dim) -> float | None:
    return float(size) if isinstance(size, int) and 0 <= size < 1e300 else None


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
