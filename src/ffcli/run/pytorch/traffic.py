"""The collectives that ran, beside those that a plan priced."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from ffcli.plan.pricing import Plan
from ffcli.run.pytorch.spread import Spread


class Call(NamedTuple):
    """One collective, as one process called it."""

    kind: str
    axis: str
    #: The larger of what the device holds before and after, with floating-point numbers at their priced width.
    bytes: float
    #: The same in the type that was really sent.
    sent_bytes: int


class Tally(NamedTuple):
    calls: int
    bytes: int


class Traffic(NamedTuple):
    """One kind of collective along one axis, on one device in one step."""

    #: The device's place along the pipeline axis.
    pipeline: int
    kind: str
    axis: str
    #: None for a graph with no plan.
    priced: Tally | None
    ran: Tally
    sent_bytes: int

    @property
    def agrees(self) -> bool:
        """Calls may be fewer: what is the same for every microbatch is sent once."""
        return self.priced is None or self.priced.bytes == self.ran.bytes


def compare_traffic(spread: Spread, calls: Sequence[Sequence[Call]]) -> list[Traffic]:
    """Rows for the calls of each process. Devices that did the same share theirs, as those of one stage should."""
    priced: dict[int, list[tuple[str, str, int, float]]] = {host: [] for host in range(spread.choices.pipeline)}
    for collective, stage, count in Plan(spread.graph).collectives() if spread.is_plan else ():
        priced[spread.host(stage)].append((collective.kind, collective.axis, count, count * collective.bytes))
    width = spread.devices // spread.choices.pipeline
    rows = (_rows(rank // width, priced[rank // width], made, spread.is_plan) for rank, made in enumerate(calls))
    return list(dict.fromkeys(row for device in rows for row in device))


def _rows(
    host: int, priced: Iterable[tuple[str, str, int, float]], calls: Sequence[Call], has_plan: bool
) -> Iterator[Traffic]:
    expected = _tallies(priced)
    ran = _tallies((call.kind, call.axis, 1, call.bytes) for call in calls)
    sent = _tallies((call.kind, call.axis, 1, call.sent_bytes) for call in calls)
    nothing = Tally(0, 0)
    for key in sorted(expected | ran, key=lambda key: key[::-1]):
        price = expected.get(key, nothing) if has_plan else None
        yield Traffic(host, *key, price, ran.get(key, nothing), sent.get(key, nothing).bytes)


def _tallies(entries: Iterable[tuple[str, str, int, float]]) -> dict[tuple[str, str], Tally]:
    sums: dict[tuple[str, str], tuple[int, float]] = {}
    for kind, axis, count, size in entries:
        calls, total = sums.get((kind, axis), (0, 0))
        sums[kind, axis] = calls + count, total + size
    return {key: Tally(calls, round(total)) for key, (calls, total) in sums.items()}
