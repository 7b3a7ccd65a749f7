"""What a segment's weights, gradients and optimizer state cost one device, in bytes and in seconds."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.step.choices import Choices
from ffcli.step.instructions import element_bytes
from ffcli.step.parameters import Parameter, exchanges, footprint, replication, storage
from ffcli.step.workload import Workload


class StateCost(NamedTuple):
    """The cost of some parameters."""

    # Bytes that last from step to step.
    weights: float
    gradients: float
    optimizer: float
    #: Under FSDP: the bytes of the weights while they are gathered, and of their gradients while those are reduced.
    gathered: float
    reducing: float
    # Seconds for each microbatch: FSDP's traffic, and moving its gradients to their buffers. That is a cast to the
    # buffer's type in a step with one microbatch, and an addition in a step with several.
    forward_traffic: float
    backward_traffic: float
    casting: float
    accumulating: float
    # Seconds once a step: reducing gradients, updating, and gathering the new weights.
    reduction: float
    update: float
    gathering: float


def price_state(parameters: Iterable[Parameter], workload: Workload, choices: Choices, hardware: Hardware) -> StateCost:
    """The cost of one segment's parameters."""
    mesh = choices.mesh
    weights = gradients = optimizer = gathered = reducing = cast = accumulated = updated = 0.0
    messages: dict[tuple[str, str, tuple[str, ...]], float] = {}
    for parameter in parameters:
        groups = replication(parameter, choices, mesh)
        shards, kept = mesh.group(groups.shard_axes).devices, storage(parameter, workload)
        elements, stored = math.prod(parameter.shape), footprint(parameter, workload, choices, shards)
        for exchange in exchanges(parameter, workload, choices, groups, shards):
            key = exchange.phase, exchange.kind, exchange.axes
            messages[key] = messages.get(key, 0.0) + exchange.elements * exchange.element_bytes
        if choices.shard_weights and shards > 1 and parameter.is_used:
            gathered += elements * kept.weight
            reducing += elements * kept.gradient
        width = element_bytes(parameter.dtype)
        if parameter.trainable and not parameter.is_accumulated_in_place:
            accumulated += elements * (width + kept.gradient) + stored.gradients
            if kept.gradient > width:
                cast += elements * (width + kept.gradient)
        if parameter.is_owned:
            weights += stored.weights
            gradients += stored.gradients
            optimizer += stored.optimizer
            if parameter.trainable:
                # Clipping reads the gradient twice and writes it. The update reads it, and reads and writes the rest.
                # Then the master is cast to the weight, and the gradient is cleared.
                touched = 4 * kept.gradient + 2 * (kept.moments + (kept.master or kept.weight))
                touched += kept.master + kept.weight if kept.master else 0
                updated += elements / shards * touched + stored.gradients

    seconds = {"forward": 0.0, "backward": 0.0, "update": 0.0}
    gathering = 0.0
    for (phase, kind, axes), size in messages.items():
        taken = hardware.network.seconds(kind, size, *mesh.group(axes))
        if (phase, kind) == ("update", "all_gather"):
            gathering += taken
        else:
            seconds[phase] += taken
    return StateCost(
        weights=weights,
        gradients=gradients,
        optimizer=optimizer,
        gathered=gathered,
        reducing=reducing,
        forward_traffic=seconds["forward"],
        backward_traffic=seconds["backward"],
        casting=hardware.kernels.memory(cast) if cast else 0.0,
        accumulating=hardware.kernels.memory(accumulated) if accumulated else 0.0,
        reduction=seconds["update"],
        update=hardware.kernels.memory(updated) if updated else 0.0,
        gathering=gathering,
    )
