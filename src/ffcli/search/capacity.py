"""What it takes for a model to fit: the fewest devices, or the smallest change to the workload.

Every answer is one that a search has found a plan for. None is extrapolated.

Whether a model fits is not monotonic in the number of devices, since degrees must divide: 24 devices may have no good
mesh where 16 have. So the count is doubled until it fits, and then the counts above the last failure are tried in
rising order. Those are any number within a node, and whole nodes beyond it, in steps of at most an eighth.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from ffcli.costs.hardware import Hardware
from ffcli.costs.machine import MAX_DEVICES, Machine
from ffcli.errors import Error
from ffcli.ir.graph import Graph
from ffcli.search.adaptation import prepared
from ffcli.search.candidates import Candidate
from ffcli.search.search import Search
from ffcli.search.trainers import refusal
from ffcli.step.choices import Choices, Pins
from ffcli.step.mesh import PARALLELISMS
from ffcli.step.model import Model
from ffcli.step.stacks import STACKS
from ffcli.step.workload import Workload
from ffcli.units import spell_seconds

_LORA_RANK = 16
_CHUNKED = {"loss": "chunked"}


class Capacity:
    """Asks whether one model fits, on many machines and for many workloads. It analyses the model once for each."""

    def __init__(self, graph: Graph, headroom: int | None) -> None:
        self._graph, self._headroom = graph, headroom
        self._prepared: dict[bool, Graph] = {}
        self._models: dict[tuple[bool, str], Model] = {}

    def search(self, machine: Machine, workload: Workload, pins: Pins) -> Search:
        """The search that `parallelize` would make."""
        splits_batch = machine.devices > 1 or pins.microbatch is not None
        if splits_batch not in self._prepared:
            self._prepared[splits_batch] = prepared(self._graph, splits_batch=splits_batch)
        key = (splits_batch, workload.model_dump_json())
        if key not in self._models:
            self._models[key] = Model(self._prepared[splits_batch], workload)
        return Search(self._models[key], Hardware(machine, STACKS[workload.stack], self._headroom))

    def fitting(self, machine: Machine, workload: Workload, pins: Pins) -> Candidate | None:
        """The best strategy that fits, if one does. One that no trainer could launch is no answer, unless pinned."""
        search = self.search(machine, workload, pins)
        found = search.fitting(pins)
        if found and found.refusal and search.needs_launchable and not refusal(search.model, Choices(**pins.given)):
            return None
        return found

    def fewest_devices(
        self,
        machine: Machine,
        workload: Workload,
        pins: Pins,
        *,
        more_than: int = 0,
        at_most: int = MAX_DEVICES,
        trying: Callable[[int], None] = lambda devices: None,
    ) -> tuple[Machine, Candidate] | None:
        """The smallest machine of this kind that the model fits on, with its best strategy.

        `trying` hears each count that is searched.
        """
        unit, node = _least_devices(pins), machine.devices_per_node
        most = at_most
        if machine.inter_node is None:
            most = min(most, 1 if machine.intra_node is None else machine.link_domain or node)
        if all(kind.name in pins.given for kind in PARALLELISMS):
            most = min(most, unit)

        def attempt(devices: int) -> tuple[Machine, Candidate] | None:
            if not more_than < devices <= most:
                return None
            trying(devices)
            resized = machine.model_copy(update={"devices": devices})
            found = self.fitting(resized, workload, pins)
            return found and (resized, found)

        devices, found = unit, attempt(unit)
        while found is None and devices < most:
            devices *= 2
            found = attempt(devices)
        if found is None and devices == most:
            return None
        for fewer in _counts_between(devices // 2, devices, unit, node):
            if smaller := attempt(fewer):
                return smaller
        return found


def _least_devices(pins: Pins) -> int:
    """What the pins make every number of devices a multiple of."""
    least = Choices(**pins.given)
    return least.pipeline * math.lcm(least.stage_devices, least.expert, least.tensor * (least.shard_group or 1))


def _counts_between(low: int, high: int, unit: int, node: int) -> list[int]:
    """The counts worth trying between a count and its double."""
    within_a_node = [count for count in range(low + 1, min(high, node + 1)) if count % unit == 0]
    step = math.lcm(unit, node)
    while step * 16 < high:
        step *= 2
    return within_a_node + [count for count in range(step, high, step) if count > max(low, node)]


def smallest_changes(graph: Graph, machine: Machine, workload: Workload, pins: Pins, headroom: int | None) -> list[str]:
    """Lines that name changes with which a model that does not fit would. Each is enough alone.

    They run from those that train the same model in the same way to those that train less of it.
    """
    capacity = Capacity(graph, headroom)
    found: list[tuple[str, Candidate]] = []
    if pins.given and (unpinned := capacity.fitting(machine, workload, Pins())):
        found.append(("no --pin", unpinned))
    # Far more devices are no small change, and the largest machines take longest to search.
    at_most = min(max(16 * machine.devices, 1024), MAX_DEVICES)
    if larger := capacity.fewest_devices(machine, workload, pins, more_than=machine.devices, at_most=at_most):
        found.append((f"{larger[0].devices:,} devices", larger[1]))
    model = capacity.search(machine, workload, pins).model
    may_chunk = bool(model.logits) and workload.loss != "chunked"
    if may_chunk and (chunked := capacity.fitting(machine, workload.changed(_CHUNKED), pins)):
        found.append(("--loss chunked", chunked))
        may_chunk = False  # it is enough alone, so it says nothing of the other changes
    for ladder in _workload_changes(model, may_chunk=may_chunk):
        for change in ladder:
            with suppress(Error):  # such as LoRA on a model with no layer to adapt
                if candidate := capacity.fitting(machine, workload.changed(change), pins):
                    found.append((" ".join(f"--{k.replace('_', '-')} {v}" for k, v in change.items()), candidate))
                    break
    width = max((len(change) for change, _ in found), default=0)
    return [f"{change:{width}}  {spell_seconds(best.seconds)} a step: {best.choices}" for change, best in found]


def _workload_changes(model: Model, *, may_chunk: bool) -> Iterator[list[dict[str, Any]]]:
    """For each kind of change, its forms from the mildest on. The first that fits is the one to name."""
    workload = model.workload
    losses = [{}, _CHUNKED] if may_chunk else [{}]

    def with_and_without_chunks(*changes: dict[str, Any]) -> list[dict[str, Any]]:
        return [change | loss for change in changes for loss in losses]

    if workload.precision == "fp32":
        yield with_and_without_chunks({"precision": "mixed"})
    if workload.lora is None:
        smaller_state: list[dict[str, Any]] = [{"optimizer": "adam8bit"}] if workload.optimizer == "adam" else []
        if workload.has_master_weights:
            smaller_state += [{"precision": "bf16"}, *({"precision": "bf16"} | change for change in smaller_state)]
        if workload.optimizer == "adam":
            smaller_state.append({"optimizer": "sgd"})
        yield with_and_without_chunks(*smaller_state)
        if model.is_transformer:
            yield with_and_without_chunks({"lora": _LORA_RANK}, {"lora": _LORA_RANK, "base_bits": 4})
    elif workload.base_bits != 4:
        yield with_and_without_chunks({"base_bits": 4})
