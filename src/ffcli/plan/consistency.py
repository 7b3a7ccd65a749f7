"""Checking that the choices which a plan states, perhaps after an edit, are those that its graph can run."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Annotated, Any, Literal

from ffcli.errors import Error
from ffcli.ir.fields import ANY_CASE, Count, Record
from ffcli.ir.graph import Graph
from ffcli.plan.choices import Choices, Pins
from ffcli.plan.options import stored
from ffcli.plan.program import Layouts, Program
from ffcli.text import listing


class Workload(Record):
    """What a plan is priced for. There is one kind."""

    mode: Annotated[Literal["training"], ANY_CASE] = "training"
    dtype: Annotated[Literal["bfloat16"], ANY_CASE] = "bfloat16"
    optimizer: Annotated[Literal["adam"], ANY_CASE] = "adam"
    batch: Count | None = None


def read_choices(written: Any, graph: Graph, program: Program, layouts: Layouts, stages: Sequence[int]) -> Choices:
    """The choices as written. Those that are left out come from the graph, or have their defaults."""
    given = Pins.parse(written).given
    built_in: dict[str, Any] = Choices().sizes | dict(graph.mesh)
    if not given.get("branches"):
        built_in["interleave"] = math.ceil((max(stages) + 1) / built_in["pipeline"])
    sharded = _shards_weights(program, layouts, Choices(**built_in))
    if sharded is not None:
        built_in["shard_weights"] = sharded
    for key, value in built_in.items():
        if given.setdefault(key, value) != value:
            stated, actual = str(given[key]).lower(), str(value).lower()
            hint = f"to change it, run `ffcli parallelize PLAN --pin {key}={stated}`"
            raise Error(f"{key} is {stated}, but the graph is laid out for {actual}", hint=hint)
    devices, batch = math.prod(size for _, size in graph.mesh), program.batch.size
    Pins.parse(given).check(devices, batch)
    choices = Choices(**{"microbatch": batch // given["data"]} | given)
    _check_microbatches(choices, program)
    return choices


def check_workload(written: Any, batch: int) -> None:
    """An edit here would change no figure, so it must not pass for one that did."""
    stated = Workload.parse(written)
    if stated.batch not in (None, batch):
        raise Error(f"batch is {stated.batch}, but the graph's is {batch}", hint="plan again with another --dim")


def check_mesh(graph: Graph, devices: int) -> None:
    sizes = dict(graph.mesh)
    if not sizes or list(sizes) != [name for name in Choices().sizes if name in sizes]:
        found = listing(sizes) or "none"
        raise Error(f"a plan's mesh has axes from pipeline, data and tensor, in that order, not {found}")
    if (used := math.prod(sizes.values())) != devices:
        hint = "plan again with `ffcli parallelize PLAN --machine M`"
        raise Error(f"the plan is for {used} devices, but the machine has {devices}", hint=hint)


def check_stages(graph: Graph, stages: Sequence[int]) -> None:
    if max(stages) > 4 * len(stages):
        raise Error(f"stage {max(stages)} is far past the number of operators, {len(stages)}")
    for producer, node in graph.edges():
        if producer.stage > node.stage and producer.operands:
            raise Error(f"{node} is in stage {node.stage}, but reads from the later stage {producer.stage}")
    for tensor in graph.tensors.values():
        if tensor.type.parallel and tensor.type.parallel.role_on("pipeline") is not None:
            raise Error(f"{graph.producers[tensor.name]} uses the pipeline axis, which is for stages alone")


def _shards_weights(program: Program, layouts: Layouts, mesh: Choices) -> bool | None:
    """Whether weights are stored in slices that the data axis gathers. None if it could slice none of them."""
    sharding, could = mesh._replace(shard_weights=True), False
    for operands, placements in zip(program.operands, layouts.read, strict=True):
        for name, want in zip(operands, placements, strict=True):
            if name in program.weights and ("data", "copy") in want:
                have = layouts.made[name]
                if isinstance(dict(have).get("data"), int):
                    return True
                could = could or stored(program.data[name], have, sharding) != have
    return False if could else None


def _check_microbatches(choices: Choices, program: Program) -> None:
    count = choices.microbatches(program.batch.size)
    if count > 1 and program.indivisible:
        hint = f"microbatch must be {choices.microbatch * count}"
        raise Error(f"microbatch is {choices.microbatch}, but {program.indivisible} needs the whole batch", hint=hint)
    if choices.interleave > 1 and count % choices.pipeline:
        raise Error(
            f"microbatch is {choices.microbatch}, which makes {count} in a step, "
            f"but interleaving needs a multiple of pipeline, {choices.pipeline}"
        )
