"""From any model to a plan: prepare it, search, try algebraic rewrites, and write the result out."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ffcli.builder.binding import require_bound
from ffcli.costs.hardware import Hardware, to_headroom
from ffcli.costs.machine import Machine, read_machine
from ffcli.errors import Error, within
from ffcli.ir.frozen import FrozenMap, thaw
from ffcli.ir.graph import Graph, mesh_size
from ffcli.ops.norm import BatchNorm
from ffcli.search.adaptation import prepared, restored, rewritten
from ffcli.search.branch_and_bound import Progress
from ffcli.search.candidates import Candidate
from ffcli.search.capacity import smallest_changes
from ffcli.search.record import plan_record
from ffcli.search.search import Search, SearchResult
from ffcli.search.space import divisors
from ffcli.search.trainers import refusal
from ffcli.search.writing import parallel_graph
from ffcli.step.choices import Choices, Pins
from ffcli.step.model import Model
from ffcli.step.reading import read_step
from ffcli.step.stacks import STACKS
from ffcli.step.step import Step
from ffcli.step.workload import Workload
from ffcli.units import spell_bytes

#: A rewrite makes the plan harder to match with the model's own code, so it must save this share of the step.
_WORTH_A_REWRITE = 0.02
#: So many other meshes are sought, to show beside the plan.
_RUNNERS_UP = 3


class Outcome(NamedTuple):
    """A plan, and what the search saw on the way."""

    plan: Graph
    #: The best plans on other meshes, fastest first.
    runners_up: list[Candidate]
    #: The algebraic rules that paid.
    rewrites: list[str]


def workload_for(model: Graph, given: Mapping[str, Any]) -> Workload:
    """The workload that some options ask for. If the model is a plan, the rest is as that has it."""
    recorded = thaw(model.plan).get("workload", {}) if model.plan else {}
    with within("plan.workload"):
        workload = Workload.parse(recorded)
    return workload.model_copy(update={"batch": None}).changed(given)


def make_search(graph: Graph, machine: Machine, workload: Workload, headroom: int | None = None) -> Search:
    """A search for a graph that is `prepared`."""
    return Search(Model(graph, workload), _hardware(machine, workload, headroom))


def parallelize(
    model: Graph,
    machine: Machine,
    workload: Workload,
    pins: Pins,
    budget: int,
    *,
    headroom: int | None = None,
    ignore_memory: bool = False,
    progress: Progress | None = None,
) -> Outcome:
    """The best plan that fits. `budget` is how many rewritten graphs may be tried."""
    require_bound(model, "planning")
    graph = prepared(model, splits_batch=machine.devices > 1 or pins.microbatch is not None)
    search = make_search(graph, machine, workload, headroom)
    result = search.run(pins, progress, runners_up=_RUNNERS_UP)
    if result is None:
        raise search.space(pins).obstacle()
    search, best, rewrites = _with_rewrites(search, result, budget)
    if not (best.fits or ignore_memory):
        raise _too_large(best, search.hardware, smallest_changes(model, machine, workload, pins, headroom))

    step = search.step(best.choices)
    record = plan_record(step, search.hardware, baselines(search, best.choices)) | _batch_norm_momenta(model)
    plan = replace(parallel_graph(step), plan=FrozenMap(record), values=model.values)
    return Outcome(plan, [] if rewrites else result.runners_up, rewrites)


def read_plan(
    graph: Graph, machine: Machine | None = None, changes: Mapping[str, Any] | None = None, headroom: int | None = None
) -> tuple[Step, Hardware]:
    """A plan's step, and its machine or another with as many devices. `changes` replace keys of its workload."""
    step = read_step(graph, changes)
    assert graph.plan is not None
    with within("plan.machine"):
        machine = machine or read_machine(thaw(graph.plan.get("machine")))
    if (used := mesh_size(graph.mesh)) != machine.devices:
        hint = "plan again with `ffcli parallelize PLAN --machine M`"
        raise Error(f"the plan is for {used} devices, but the machine has {machine.devices}", hint=hint)
    with within("headroom"):
        return step, _hardware(machine, step.workload, graph.plan.get("headroom") if headroom is None else headroom)


def cost(
    graph: Graph, machine: Machine | None = None, changes: Mapping[str, Any] | None = None, headroom: int | None = None
) -> Graph:
    """A plan with every derived figure computed afresh. The arguments are those of `read_plan`."""
    step, hardware = read_plan(graph, machine, changes, headroom)
    original = restored(step.model.graph)
    search = Search(step.model if original is step.model.graph else Model(original, step.workload), hardware)
    record = plan_record(step, hardware, baselines(search, step.choices)) | _batch_norm_momenta(graph)
    return replace(graph, plan=FrozenMap(record))


def baselines(search: Search, choices: Choices) -> dict[str, Candidate | None]:
    """The plans that people would write by hand, each with its best schedule.

    They are plain data parallelism; and the widest tensor parallelism in a node, with a pipeline and replicas.
    """
    machine, model = search.hardware.machine, search.model
    shared = Pins(flash_attention=choices.flash_attention, context=1, shard_weights=False, mixed=False, branches=False)

    def best(**pins: object) -> Candidate | None:
        result = search.run(shared.model_copy(update=pins))
        return result and result.best

    def divides_everything(tensor: int) -> bool:
        family = Choices(tensor=tensor, sequence_parallel=True, loss_parallel=True)
        if model.is_transformer:
            return refusal(model, family) is None and not search.evaluator.copies_heads(tensor)
        return all(search.space(shared).slices_layers(tensor) or [False])

    degrees = [degree for degree in divisors(machine.devices)[:0:-1] if degree <= min(8, machine.domain_size)]
    tensor = next(filter(divides_everything, degrees), None)
    has_replicas = model.batch.size % machine.devices == 0
    return {
        "data_parallel": best(data=machine.devices, expert=1, shard_optimizer=False) if has_replicas else None,
        "megatron": best(tensor=tensor) if tensor else None,
    }


def _too_large(smallest: Candidate, hardware: Hardware, changes: list[str]) -> Error:
    peak, memory = smallest.peak_bytes, hardware.machine.memory_bytes
    advice = ["each of these would fit:", *(f"  {line}" for line in changes)]
    return Error(
        f"no plan fits: the one that needs least memory takes {spell_bytes(peak)} and a reserve of "
        f"{spell_bytes(hardware.reserve(peak))}, on a device that has {spell_bytes(memory)}",
        details=[f"that plan is {smallest.choices}"],
        hint="\n  ".join(advice) if changes else "try a smaller model, or shorter sequences",
    )


def _batch_norm_momenta(model: Graph) -> dict[str, Any]:
    """A batch norm that is decomposed loses its momentum, which running the plan needs. So the record keeps it."""
    momenta = thaw(model.plan.get("batch_norm_momentum", FrozenMap())) if model.plan else {}
    for node in model.nodes:
        if isinstance(node.op, BatchNorm) and node.op.momentum != BatchNorm.model_fields["momentum"].default:
            momenta[node.name] = node.op.momentum
    return {"batch_norm_momentum": momenta} if momenta else {}


def _hardware(machine: Machine, workload: Workload, headroom: object) -> Hardware:
    return Hardware(machine, STACKS[workload.stack], to_headroom(headroom))


def _with_rewrites(search: Search, result: SearchResult, budget: int) -> tuple[Search, Candidate, list[str]]:
    """Best first: try each rule on the best graph so far, with the choices held, and keep those that pay.

    Where the plan is for a trainer to launch on its own code, no rewrite of the graph could be carried out.
    """
    best, applied = result.best, list[str]()
    if search.needs_launchable:
        return search, best, applied
    pins, has_tensor_axis = Pins(**best.choices._asdict()), best.choices.tensor > 1
    untried = rewritten(search.model.graph, has_tensor_axis=has_tensor_axis)
    for _ in range(budget):
        if (variant := next(untried, None)) is None:
            break
        trial = Search(Model(variant.graph, search.model.workload), search.hardware)
        found = trial.run(pins)
        if found and found.best.fits and (found.best.seconds < best.seconds * (1 - _WORTH_A_REWRITE) or not best.fits):
            search, best = trial, found.best
            applied.append(variant.rule)
            untried = rewritten(variant.graph, has_tensor_axis=has_tensor_axis)
    return search, best, applied
