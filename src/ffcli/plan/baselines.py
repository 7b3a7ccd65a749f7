"""The plans that people would write by hand, each with its best schedule."""

from __future__ import annotations

from ffcli.plan.candidates import Candidate
from ffcli.plan.choices import Pins
from ffcli.plan.search import Search
from ffcli.plan.space import divisors


def baselines(search: Search, flash_attention: bool) -> dict[str, Candidate | None]:
    """Plain data parallelism; and the widest tensor parallelism in a node, with a pipeline and replicas."""
    machine, program = search.machine, search.program
    shared = Pins(flash_attention=flash_attention, shard_weights=False, mixed=False, branches=False)

    def best(**pins: object) -> Candidate | None:
        return next(iter(search.run(shared.model_copy(update=pins))), None)

    space = search.space(shared)
    degrees = (t for t in divisors(machine.devices)[:0:-1] if t <= machine.devices_per_node)
    tensor = next(
        (t for t in degrees if (sliced := space.slices_layers(t)) and all(sliced) and space.slices_heads(t)), None
    )
    divides = program.batch.size % machine.devices == 0
    return {
        "data_parallel": best(data=machine.devices, shard_optimizer=False) if divides else None,
        "megatron": best(tensor=tensor) if tensor else None,
    }
