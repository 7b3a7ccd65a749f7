"""What a run of a plan on PyTorch found: the comparisons, and the collectives that ran beside those priced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ffcli.errors import Error
from ffcli.ir.graph import Graph
from ffcli.run.compare import Comparison
from ffcli.run.pytorch.interpreter.program import Program
from ffcli.text import listing, quote

#: Both runs are in float64, but add in different orders, and the backward pass of a deep model magnifies that.
TOLERANCE = 1e-7
#: What a number is taken to need where no plan has priced it.
_UNPRICED_BYTES = 2


class CollectiveCall(NamedTuple):
    """One collective, as one process called it."""

    kind: str
    axes: tuple[str, ...]
    #: The larger of what the device holds before and after; for an all-to-all, what it sends.
    elements: int
    sent_bytes: int


class Volume(NamedTuple):
    """A number of collectives, and their size in all."""

    calls: int
    bytes: int


class Traffic(NamedTuple):
    """One kind of collective along one axis, on one device in one step."""

    #: The device's pipeline rank.
    pipeline: int
    kind: str
    #: Several that act as one are joined by ` x `.
    axis: str
    #: None for a graph with no plan.
    priced: Volume | None
    #: Its bytes are in the types that were priced.
    ran: Volume
    sent_bytes: int

    @property
    def agrees(self) -> bool:
        """Whether the bytes that ran are those that were priced."""
        return self.priced is None or self.priced.bytes == self.ran.bytes


@dataclass(frozen=True)
class TorchVerdict:
    """The result of `verify --backend torch`."""

    graph: Graph
    seed: int
    #: gloo or nccl.
    transport: str
    outputs: tuple[Comparison, ...]
    #: The last weight first, as the backward pass meets them.
    gradients: tuple[Comparison, ...]
    traffic: tuple[Traffic, ...]
    #: Weights whose gradient has no finite element, so that agreement shows little.
    blank: tuple[str, ...]
    #: The values chosen for the symbols that had none.
    dims: Mapping[str, int] = field(default_factory=dict)
    #: Where the run departs from the plan.
    notes: tuple[str, ...] = ()

    @property
    def failure(self) -> Comparison | None:
        """The first output or gradient that differs."""
        return next((found for found in (*self.outputs, *self.gradients) if found.difference), None)

    @property
    def ok(self) -> bool:
        """Whether every output and gradient agrees."""
        return self.failure is None

    @property
    def traffic_agrees(self) -> bool | None:
        """None where nothing was priced."""
        return (
            None
            if self.graph.plan is None or any(row.priced is None for row in self.traffic)
            else all(row.agrees for row in self.traffic)
        )

    def check(self) -> None:
        """Raise an `Error` that names the first output or gradient that differs, if one does."""
        if (failure := self.failure) is None:
            return
        what = "output" if failure in self.outputs else "the gradient of"
        details = [str(failure.difference)]
        if others := [quote(c.tensor) for c in self.gradients if c.difference and c is not failure]:
            details.append(f"gradients that differ after it: {listing(others, 6)}")
        cause = f"{what} {quote(failure.tensor)} differs from a single process's"
        raise Error(cause, details=details, hint="--backend numpy checks each node, and names the first that is wrong")


def compare_traffic(program: Program, calls: Sequence[Sequence[CollectiveCall]]) -> list[Traffic]:
    """Rows for the calls of each process. Devices that did the same share theirs, as those of one stage should."""
    degree = program.choices.pipeline
    width = program.devices // degree
    rows = (
        row
        for pipeline_rank in range(degree)
        for row in _rows(program, pipeline_rank, calls[pipeline_rank * width : (pipeline_rank + 1) * width])
    )
    return list(dict.fromkeys(rows))


class _Sum:
    def __init__(self) -> None:
        self.calls, self.elements, self.bytes = 0, 0.0, 0.0

    def add(self, calls: int, elements: float, size: float) -> None:
        self.calls += calls
        self.elements += calls * elements
        self.bytes += calls * size


def _rows(program: Program, pipeline_rank: int, calls: Sequence[Sequence[CollectiveCall]]) -> Iterator[Traffic]:
    is_priced = program.step is not None and not program.lacks_adapters
    priced: dict[tuple[tuple[str, ...], str], _Sum] = defaultdict(_Sum)
    for message in program.step.messages() if program.step and is_priced else ():
        if program.pipeline_rank(message.stage) == pipeline_rank:
            priced[message.axes, message.kind].add(message.times, message.elements, message.bytes)
    ran: list[dict[tuple[tuple[str, ...], str], _Sum]] = [defaultdict(_Sum) for _ in calls]
    for sums, made in zip(ran, calls, strict=True):
        for call in made:
            sums[call.axes, call.kind].add(1, call.elements, call.sent_bytes)

    for key in sorted({*priced, *(key for sums in ran for key in sums)}):
        (axes, kind), expected = key, priced[key]
        element_bytes = expected.bytes / expected.elements if expected.elements else _UNPRICED_BYTES
        for own in (sums[key] for sums in ran):
            # Routing is priced as even, so what devices send for their experts is compared in the mean.
            alike = [sums[key] for sums in ran] if kind == "all_to_all" else [own]
            elements, sent = (sum(getattr(x, part) for x in alike) / len(alike) for part in ("elements", "bytes"))
            price = Volume(expected.calls, round(expected.bytes)) if is_priced else None
            yield Traffic(
                pipeline_rank,
                kind,
                " x ".join(axes),
                price,
                Volume(own.calls, round(elements * element_bytes)),
                round(sent),
            )
