"""How weights, their gradients and the optimizer's state are stored, and the collectives that this takes.

| strategy | stored in shards | for each microbatch | once a step |
|---|---|---|---|
| data parallel | nothing | | all-reduce the gradients |
| `shard_optimizer` (ZeRO-1) | master weights, moments | | reduce-scatter the gradients, all-gather the weights |
| `shard_weights` (FSDP) | everything | all-gather forward and backward, reduce-scatter | |

Devices that hold copies but are outside the shard group, as under HSDP, all-reduce their shards once a step.
"""

from __future__ import annotations

import math
from typing import Literal, NamedTuple, TypeAlias

from ffcli.ir.tensor import Layout
from ffcli.step.choices import Choices
from ffcli.step.instructions import LocalTensor, element_bytes
from ffcli.step.mesh import PARALLELISMS, REPLICATING, DeviceMesh, Parallelism
from ffcli.step.stacks import STACKS
from ffcli.step.workload import Workload

#: QLoRA keeps an 8-bit scale for each 64 weights, and a float32 one for each 256 of those (Dettmers et al., 2023).
_SCALE_BITS = 8 / 64 + 32 / (64 * 256)
#: The moments that each optimizer keeps for a parameter, and their bytes if those are not the master weight's.
_MOMENTS = {"adam": (2, None), "adam8bit": (2, 1), "sgd": (1, None)}

Phase: TypeAlias = Literal["forward", "backward", "update"]


class Parameter(NamedTuple):
    """A weight as one device computes with it, before any sharding among replicas."""

    name: str
    shape: tuple[int, ...]
    dtype: str
    trainable: bool
    #: The kinds of parallelism along which it is not a copy: it is sliced, or a bias that is added once.
    split_by: frozenset[Parallelism]
    #: Whether it holds a mixture's experts. Its copies are then on all the devices outside its expert group.
    is_expert: bool
    #: The bits that QLoRA stores it in.
    bits: int | None = None
    is_adapter: bool = False
    #: Whether its storage counts in this segment, which is the last to read it.
    is_owned: bool = True
    #: Whether any node reads it. One that none does is only stored.
    is_used: bool = True
    is_needed_backward: bool = False
    is_accumulated_in_place: bool = False


def describe_parameter(tensor: LocalTensor, layout: Layout, choices: Choices, *, is_expert: bool) -> Parameter:
    """The parameter that a local tensor is, in terms that hold on every mesh with these tensor and expert degrees."""
    mesh = choices.mesh
    split = {axis for axis, role in layout.roles.items() if role != "copy"}
    if is_expert:
        split.difference_update(mesh.expert_axes)
    split_by = frozenset(kind for kind in PARALLELISMS if not split.isdisjoint(mesh.of(kind))) if split else frozenset()
    shape = tuple(map(round, tensor.shape))
    return Parameter(tensor.name, shape, tensor.dtype, tensor.requires_grad, split_by, is_expert)


class Replication(NamedTuple):
    """The mesh axes along which devices hold the same parameter."""

    #: Those over which it is sharded, or its optimizer state is.
    shard_axes: tuple[str, ...]
    #: The rest, over which its gradient is all-reduced.
    copy_axes: tuple[str, ...]


def replication(parameter: Parameter, choices: Choices, mesh: DeviceMesh) -> Replication:
    """Who shares a parameter. Experts have groups of their own: the devices that hold the same experts."""
    split = {axis for kind in parameter.split_by for axis in mesh.of(kind)}
    if parameter.is_expert:
        split.update(mesh.expert_axes)
    copies = [axis for axis in mesh.order if axis not in split]
    may_shard = set(copies) if parameter.is_expert else {axis for kind in REPLICATING for axis in mesh.of(kind)}
    if not choices.shard_optimizer or not (parameter.trainable or choices.shard_weights):
        may_shard = set()
    shard_axes = tuple(axis for axis in copies if axis in may_shard and axis not in mesh.unsharded_axes)
    return Replication(shard_axes, tuple(axis for axis in copies if axis not in shard_axes))


def shard_dimension(shape: tuple[int, ...], shards: int) -> int | None:
    """The dimension along which a parameter is sharded: the first that divides, or else the longest, padded."""
    for dimension, size in enumerate(shape):
        if size % shards == 0:
            return dimension
    return shape.index(max(shape)) if shape else None


def padded_elements(shape: tuple[int, ...], shards: int) -> int:
    """The elements of a parameter, with what makes its shards equal."""
    dimension = shard_dimension(shape, shards)
    if dimension is None:
        return shards
    if shape[dimension] % shards == 0:
        return math.prod(shape)
    return math.prod(shape) // shape[dimension] * -(-shape[dimension] // shards) * shards


class Storage(NamedTuple):
    """The bytes that are kept for each element of a parameter."""

    #: The weight in the type that products use.
    weight: float
    #: The float32 weight that the optimizer updates, where that is another.
    master: float
    gradient: float
    moments: float


def storage(parameter: Parameter, workload: Workload) -> Storage:
    """What a workload keeps for a parameter."""
    width = element_bytes(parameter.dtype)
    if not parameter.trainable:
        return Storage((parameter.bits + _SCALE_BITS) / 8 if parameter.bits else width, 0, 0, 0)
    wide = 4.0 if workload.has_master_weights else width
    count, narrow = _MOMENTS[workload.optimizer]
    return Storage(width, wide if wide > width else 0, wide, count * (narrow or wide))


class Exchange(NamedTuple):
    """A collective on one parameter or its gradient. Trainers send those of a segment together."""

    kind: str
    axes: tuple[str, ...]
    elements: float
    element_bytes: float
    #: In each microbatch's forward or backward pass, or once a step.
    phase: Phase


def exchanges(
    parameter: Parameter, workload: Workload, choices: Choices, groups: Replication, shards: int
) -> list[Exchange]:
    """The collectives that a segment takes for one parameter. `shards` is the size of its shard group."""
    if not parameter.is_used:
        return []
    kept, found = storage(parameter, workload), []
    elements = padded_elements(parameter.shape, shards)
    once = parameter.trainable and parameter.is_owned
    if groups.shard_axes and choices.shard_weights:
        found.append(Exchange("all_gather", groups.shard_axes, elements, kept.weight, "forward"))
        if parameter.is_needed_backward:
            found.append(Exchange("all_gather", groups.shard_axes, elements, kept.weight, "backward"))
        if parameter.trainable:
            width = kept.weight if STACKS[workload.stack].reduces_narrow_gradients else kept.gradient
            found.append(Exchange("reduce_scatter", groups.shard_axes, elements, width, "backward"))
    elif groups.shard_axes and once:
        found.append(Exchange("reduce_scatter", groups.shard_axes, elements, kept.gradient, "update"))
        found.append(Exchange("all_gather", groups.shard_axes, elements, kept.weight, "update"))
    if groups.copy_axes and once:
        found.append(Exchange("all_reduce", groups.copy_axes, elements / shards, kept.gradient, "update"))
    return found


class Footprint(NamedTuple):
    """The bytes that a device keeps for a parameter from step to step."""

    weights: float
    gradients: float
    optimizer: float


def footprint(parameter: Parameter, workload: Workload, choices: Choices, shards: int) -> Footprint:
    """What one device stores of a parameter whose shard group has `shards` devices."""
    kept = storage(parameter, workload)
    shard = padded_elements(parameter.shape, shards) / shards
    if not choices.shard_weights:
        whole = math.prod(parameter.shape)
        return Footprint(whole * kept.weight, whole * kept.gradient, shard * (kept.master + kept.moments))
    if kept.master and shards > 1 and not STACKS[workload.stack].shards_narrow_weights:
        return Footprint(shard * kept.master, shard * kept.gradient, shard * kept.moments)
    return Footprint(shard * kept.weight, shard * kept.gradient, shard * (kept.master + kept.moments))
