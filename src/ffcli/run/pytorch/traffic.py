"""The collectives that ran, beside those that a plan priced."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from ffcli.run.pytorch.interpreter.program import Program

#: What a number is taken to need where no plan has priced it.
_UNPRICED_BYTES = 2


class Call(NamedTuple):
    """One collective, as one process called it."""

    kind: str
    axes: tuple[str, ...]
    #: The larger of what the device holds before and after; for an all-to-all, what it sends.
    elements: int
    sent_bytes: int


class Tally(NamedTuple):
    calls: int
    bytes: int


class Traffic(NamedTuple):
    """One kind of collective along one axis, on one device in one step."""

    #: The device's place along the pipeline axis.
    pipeline: int
    kind: str
    #: Several that act as one are joined by ` x `.
    axis: str
    #: None for a graph with no plan.
    priced: Tally | None
    #: Its bytes are in the types that were priced.
    ran: Tally
    sent_bytes: int

    @property
    def agrees(self) -> bool:
        return self.priced is None or self.priced.bytes == self.ran.bytes


def compare_traffic(program: Program, calls: Sequence[Sequence[Call]]) -> list[Traffic]:
    """Rows for the calls of each process. Devices that did the same share theirs, as those of one stage should."""
    hosts = program.choices.pipeline
    width = program.devices // hosts
    rows = (row for host in range(hosts) for row in _rows(program, host, calls[host * width : (host + 1) * width]))
    return list(dict.fromkeys(rows))


class _Sum:
    def __init__(self) -> None:
        self.calls, self.elements, self.bytes = 0, 0.0, 0.0

    def add(self, calls: int, elements: float, size: float) -> None:
        self.calls += calls
        self.elements += calls * elements
        self.bytes += calls * size


def _rows(program: Program, host: int, calls: Sequence[Sequence[Call]]) -> Iterator[Traffic]:
    is_priced = program.step is not None and not program.lacks_adapters
    priced: dict[tuple[tuple[str, ...], str], _Sum] = defaultdict(_Sum)
    for message in program.step.messages() if program.step and is_priced else ():
        if program.host(message.stage) == host:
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
            price = Tally(expected.calls, round(expected.bytes)) if is_priced else None
            yield Traffic(
                host, kind, " x ".join(axes), price, Tally(own.calls, round(elements * element_bytes)), round(sent)
            )
