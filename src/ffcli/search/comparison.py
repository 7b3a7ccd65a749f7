"""One model on several machines: what each needs, how long it takes and what it costs."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from ffcli.builder.binding import require_bound
from ffcli.costs.machine import MAX_DEVICES, Machine
from ffcli.errors import Error
from ffcli.ir.frozen import thaw
from ffcli.ir.graph import Graph
from ffcli.search import DEFAULT_BUDGET, planner
from ffcli.search.capacity import Capacity
from ffcli.search.space import NoPlan
from ffcli.step.choices import Pins
from ffcli.step.workload import Workload

_HOUR, _DAY = 3600, 86400


class Offering(NamedTuple):
    """A machine to consider."""

    machine: Machine
    #: Whether its number of devices is given. If not, the fewest that fit are sought.
    has_count: bool
    #: For one device for an hour, in any currency.
    price: float | None = None


class TrainingRun(NamedTuple):
    """How much there is to train on."""

    amount: float
    #: "tokens" or "samples".
    unit: str


class Row(NamedTuple):
    """A row of `compare-machines`. docs/machines.md describes each key."""

    machine: str
    devices: int | None
    memory_bytes: int
    fits: bool = False
    choices: dict[str, Any] | None = None
    step_seconds: float | None = None
    peak_bytes: int | None = None
    reserve_bytes: int | None = None
    throughput: dict[str, float | None] | None = None
    days: float | None = None
    cost_per_hour: float | None = None
    cost: float | None = None
    #: Why there is no plan at all, if there is none.
    obstacle: str | None = None


class Comparison:
    """The rows for one model and workload. Each is the plan that `parallelize` gives on that machine."""

    def __init__(
        self, graph: Graph, workload: Workload, pins: Pins, headroom: int | None, run: TrainingRun | None
    ) -> None:
        require_bound(graph, "planning")
        self._graph, self._workload, self._pins, self._headroom, self._run = graph, workload, pins, headroom, run
        self._capacity = Capacity(graph, headroom)

    def row(self, offering: Offering, trying: Callable[[int], None]) -> Row:
        """Plan for one machine. `trying` hears each number of devices that is searched."""
        machine, pins = offering.machine, self._pins
        if not offering.has_count:
            fewest = self._capacity.fewest_devices(machine, self._workload, pins, trying=trying)
            if fewest is None:
                obstacle = f"no plan fits on any number of devices up to {MAX_DEVICES:,}"
                if pins.given:
                    obstacle += f" with {pins.spell()}"
                return Row(machine.name, None, machine.memory_bytes, obstacle=obstacle)
            machine = fewest[0]
        trying(machine.devices)
        try:
            plan = planner.parallelize(
                self._graph, machine, self._workload, pins, DEFAULT_BUDGET, headroom=self._headroom, ignore_memory=True
            ).plan.plan
        except NoPlan as error:
            return Row(machine.name, machine.devices, machine.memory_bytes, obstacle=error.cause)
        record = thaw(plan)
        figures = {key: record[key] for key in Row._fields if key in record and key != "machine"}
        row = Row(machine.name, machine.devices, machine.memory_bytes, **figures)
        if offering.price is not None:
            row = row._replace(cost_per_hour=_rounded(offering.price * machine.devices))
        return self._with_totals(row, record["throughput"])

    def _with_totals(self, row: Row, throughput: dict[str, float | None]) -> Row:
        """With the time and the cost of the whole run, which a plan that does not fit has none of."""
        if self._run is None:
            return row
        rate = throughput[f"{self._run.unit}_per_second"]
        if rate is None:
            raise Error("this model reads no tokens, so --tokens says nothing of it", hint="give --samples")
        if not row.fits:
            return row
        seconds = self._run.amount / rate
        cost = None if row.cost_per_hour is None else _rounded(row.cost_per_hour * seconds / _HOUR)
        return row._replace(days=_rounded(seconds / _DAY), cost=cost)


def _rounded(value: float) -> float:
    return float(f"{value:.8g}")
