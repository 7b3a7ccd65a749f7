"""Pricing a plan from its file alone."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from ffcli.errors import Error, within
from ffcli.ir.dtype import is_integer
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import Graph
from ffcli.ops.source import Input
from ffcli.plan.baselines import baselines
from ffcli.plan.candidates import Candidate
from ffcli.plan.consistency import Workload, check_mesh, check_stages, check_workload, read_choices
from ffcli.plan.entries import Collective, Cost, Move, Setting, Store
from ffcli.plan.ledger import Ledger
from ffcli.plan.machine import Machine, read_machine
from ffcli.plan.materialize import read_layouts
from ffcli.plan.schedule import Estimate, Schedule, tied_collectives
from ffcli.plan.search import Search


class Priced(NamedTuple):
    """A collective that each device of a stage takes part in, so many `times` a step."""

    collective: Collective
    stage: int
    times: int


class Plan:
    """A graph with a plan in it, read back into the cost model's terms."""

    def __init__(self, graph: Graph, machine: Machine | None = None) -> None:
        if graph.plan is None:
            raise Error("this graph is not a plan", hint="`ffcli parallelize MODEL --machine M` makes one")
        record = thaw(graph.plan)
        with within("plan.machine"):
            self.machine = machine or read_machine(record.get("machine"))
        self.graph = graph
        check_mesh(graph, self.machine.devices)
        self.program, self.layouts, self.stages = read_layouts(graph)
        check_stages(graph, self.stages)
        with within("plan.workload"):
            check_workload(record.get("workload", {}), self.program.batch.size)
        with within("plan.choices"):
            self.choices = read_choices(record.get("choices", {}), graph, self.program, self.layouts, self.stages)
        count = self.choices.microbatches(self.program.batch.size)
        self.setting = Setting(self.machine, self.choices.sizes, count, self.choices.flash_attention)
        self.ledger = Ledger(self.program, self.layouts)
        self.schedule = Schedule(self.ledger, self.stages, self.choices.pipeline, self.choices.branches)

    def estimate(self) -> Estimate:
        totals = self.schedule.totals(self.ledger.costs(self.setting), self.setting)
        return self.schedule.estimate(totals, self.choices, self.setting)

    def is_recomputed(self, place: int) -> bool:
        """Whether the node at this place in `program.nodes` runs forward a second time."""
        return self.choices.recompute == "full" and self.program.rerun[place]

    def collectives(self) -> Iterator[Priced]:
        """Everything that the estimate sends."""
        on, count = self.setting, self.setting.microbatches
        for place, entry in self.ledger.charges():
            if isinstance(entry, Move):
                yield from (Priced(c, self.stages[place], count) for c in self._moving(entry, place))
            elif isinstance(entry, Store):
                yield from (Priced(c, self.stages[place], 1) for c in self._updating(entry))
        for transfer in self.schedule.transfers:
            there_and_back = zip(transfer.collectives(on), (transfer.source, transfer.target), strict=False)
            yield from (Priced(c, stage, count) for c, stage in there_and_back)
        for store, hosts in self.schedule.shared:
            yield from (Priced(c, host, 1) for host in hosts for c in tied_collectives(store, on))
            yield from (Priced(c, host, 1) for host in hosts[1:] for c in self._updating(store))

    def with_record(self, references: dict[str, Candidate | None] | None = None) -> Graph:
        """The graph with every derived figure of its plan computed afresh."""
        choices, machine, estimate = self.choices, self.machine, self.estimate()
        if references is None:
            references = baselines(Search(self.program, machine), choices.flash_attention)
        group = choices.data * choices.tensor
        record = {
            "machine": machine.model_dump(),
            "workload": Workload(batch=self.program.batch.size).model_dump(),
            "choices": choices._asdict(),
            **_figures(estimate.step_seconds, estimate.peak_bytes, machine),
            "time": {name: _rounded(seconds) for name, seconds in estimate.time.items()},
            "memory": {name: round(size) for name, size in estimate.memory.items()},
            "throughput": self._throughput(estimate.step_seconds),
            "stages": [
                {"stage": stage, "first_device": stage % choices.pipeline * group, "devices": group}
                for stage in range(self.schedule.count)
            ],
            "baselines": {name: _baseline(found, machine) if found else None for name, found in references.items()},
        }
        return replace(self.graph, plan=FrozenMap(record))

    def _moving(self, move: Move, place: int) -> Iterator[Collective]:
        """A node that is recomputed redistributes its operands again, and so needs no other second gather."""
        again = self.is_recomputed(place)
        for collective in move.collectives(self.setting):
            if not (again and collective.phase == "regather"):
                yield collective
            if again and collective.phase == "forward":
                yield collective._replace(phase="recompute")

    def _updating(self, store: Store) -> Iterator[Collective]:
        """With a sharded optimizer, the update comes between the two halves of the all-reduce."""
        for collective in store.collectives(self.setting):
            halved = collective.axis == "data" and self.choices.shard_optimizer and store.is_divisible(self.setting)
            kinds = ("reduce_scatter", "all_gather") if halved else (collective.kind,)
            yield from (collective._replace(kind=kind) for kind in kinds)

    def _throughput(self, seconds: float) -> dict[str, float | None]:
        """MFU counts the products of the forward and the backward pass, and no recomputation."""
        if not seconds:
            raise Error("a step takes no time on this machine: the model moves no data, and kernel_latency is 0")
        program, machine = self.program, self.machine
        flops = 2 * sum(task.macs * (1 + task.backward_products) for task in program.tasks)
        ids = [
            program.data[node.outputs[0].name].shape
            for node in program.graph.nodes
            if isinstance(node.op, Input) and is_integer(node.op.dtype) and len(node.op.shape or ()) == 2
        ]
        reads_text = ids and any(task.op.family == "attention" for task in program.tasks)
        return {
            "samples_per_second": _rounded(program.batch.size / seconds),
            "tokens_per_second": _rounded(math.prod(ids[0]) / seconds) if reads_text else None,
            "mfu": _rounded(flops / (seconds * machine.devices * machine.flops)),
        }


def cost(graph: Graph, machine: Machine | None = None) -> Graph:
    """The plan, priced again: on its own machine, or on another with as many devices."""
    return Plan(graph, machine).with_record()


def node_seconds(graph: Graph) -> dict[str, float]:
    """Each node's estimated seconds on one device in a step. A redistribution's go to its last operator."""
    plan = Plan(graph)
    on, program = plan.setting, plan.program
    nodes = {node.name: node for node in graph.nodes}
    seconds = dict.fromkeys(nodes, 0.0)
    costs = [Cost(*row) for row in plan.ledger.costs(on).tolist()]
    for place, kind in zip(plan.ledger.places.tolist(), plan.ledger.kinds.tolist(), strict=True):
        seconds[program.nodes[place].name] += (costs[kind].forward + costs[kind].backward) * on.microbatches
    for copy, (place, move) in plan.ledger.moves.items():
        task, price = program.nodes[place], move.cost(on)
        result = nodes[task.name].operands[task.operands.index(copy.name)] if copy.name in task.operands else copy.name
        seconds[graph.producers[result].name] += (price.collectives + price.fetches) * on.microbatches
    return seconds


def _figures(seconds: float, peak_bytes: int, machine: Machine) -> dict[str, Any]:
    return {"step_seconds": _rounded(seconds), "peak_bytes": peak_bytes, "fits": peak_bytes <= machine.memory_bytes}


def _baseline(found: Candidate, machine: Machine) -> dict[str, Any]:
    return _figures(found.seconds, found.peak_bytes, machine) | {"choices": found.choices._asdict()}


def _rounded(value: float) -> float:
    """More digits than these would differ between processors."""
    return float(f"{value:.8g}")
