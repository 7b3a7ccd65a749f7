"""A strategy: the choices that make up a plan, and the pins that fix some of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from operator import attrgetter
from typing import Annotated, Any, Literal, NamedTuple, Self, TypeAlias

from ffcli.errors import Error
from ffcli.ir.fields import ANY_CASE, Count, Record
from ffcli.step.mesh import DATA, PARALLELISMS, PIPELINE, REPLICATING, TENSOR, DeviceMesh, device_mesh

Recompute: TypeAlias = Literal["none", "selective", "full"]
ContextStyle: TypeAlias = Literal["ring", "ulysses"]

_degrees_of = attrgetter(*(kind.name for kind in PARALLELISMS))
#: The product that must be the number of devices, as messages spell it.
DEGREES = " x ".join(kind.name for kind in (*PARALLELISMS[1:], PIPELINE))

#: Other names for the pins, as trainers and papers write them.
_SHORT_NAMES = {
    "dp": "data",
    "cp": "context",
    "tp": "tensor",
    "pp": "pipeline",
    "ep": "expert",
    "vpp": "interleave",
    "mbs": "microbatch",
    "sp": "sequence_parallel",
    "fsdp": "shard_weights",
    "zero": "shard_optimizer",
}


class Choices(NamedTuple):
    """The `choices` of a plan. docs/planner.md describes each."""

    data: int = 1
    context: int = 1
    tensor: int = 1
    pipeline: int = 1
    expert: int = 1
    #: The devices that share one copy of the sharded state. None where nothing is sharded.
    shard_group: int | None = None
    interleave: int = 1
    microbatch: int = 1
    recompute: Recompute = "none"
    #: None where `context` is 1.
    context_style: ContextStyle | None = None
    sequence_parallel: bool = False
    loss_parallel: bool = False
    shard_optimizer: bool = False
    shard_weights: bool = False
    flash_attention: bool = True
    tensor_overlap: bool = False
    #: Whether operators may use the tensor axis as they like, to split the batch too.
    mixed: bool = False
    #: Whether the pipeline axis runs independent branches side by side, in place of consecutive stages.
    branches: bool = False

    @property
    def degrees(self) -> tuple[int, ...]:
        """The degree of each of `PARALLELISMS`."""
        degrees: tuple[int, ...] = _degrees_of(self)
        return degrees

    @property
    def stage_devices(self) -> int:
        """The devices that run one pipeline stage."""
        return math.prod(self.degrees) // self.pipeline

    @property
    def sample_devices(self) -> int:
        """The devices of a stage that work on one sample together."""
        return self.stage_devices // self.data

    @property
    def replicas(self) -> int:
        """The devices that use the same weights."""
        return math.prod([getattr(self, kind.name) for kind in REPLICATING])

    @property
    def fewest_replicas(self) -> int:
        """The least data degree that holds one whole group of experts."""
        return max(1, self.expert // self.sample_devices)

    @property
    def is_hybrid(self) -> bool:
        """Whether state is sharded within groups, with copies between them (HSDP)."""
        return self.shard_group is not None and self.shard_group < self.replicas

    @property
    def shares_batch(self) -> bool:
        """Whether the tensor axis may split a microbatch's samples."""
        return self.mixed and self.microbatch % self.tensor == 0

    @property
    def has_mesh(self) -> bool:
        """Whether the groups of experts and of shards line up with the other degrees."""
        return device_mesh(self.degrees, self.expert, self.shard_group) is not None

    @property
    def mesh(self) -> DeviceMesh:
        mesh = device_mesh(self.degrees, self.expert, self.shard_group)
        if mesh is None:
            groups = f"expert={self.expert}" + (f" and shard_group={self.shard_group}" if self.is_hybrid else "")
            raise Error(
                f"{groups} cannot be laid over data={self.data}, context={self.context} and tensor={self.tensor}",
                hint="a group must be a divisor or a multiple of tensor, and of tensor x context",
            )
        return mesh

    def microbatches(self, batch: int) -> int:
        """How many a replica runs in a step."""
        return batch // (self.data * self.microbatch)

    def __str__(self) -> str:
        """The layout in the words that people use."""
        labels = {kind: kind.label for kind in (*PARALLELISMS[1:], PIPELINE)}
        if self.shard_weights:
            labels[DATA] = "HSDP" if self.is_hybrid else "FSDP"
        if self.mixed:
            labels[TENSOR] = "mixed"
        if self.branches:
            labels[PIPELINE] = "branches"
        degrees = [
            f"{label} {getattr(self, kind.name)}" for kind, label in labels.items() if getattr(self, kind.name) > 1
        ]
        parts = [" x ".join(degrees) or "one device"]
        if self.expert > 1:
            parts.append(f"EP {self.expert}")
        if self.context_style:
            parts.append("Ulysses" if self.context_style == "ulysses" else "ring")
        if self.sequence_parallel:
            parts.append("SP")
        if self.tensor_overlap:
            parts.append("TP overlap")
        if self.shard_optimizer and not self.shard_weights and self.replicas > 1:
            parts.append("ZeRO-1")
        if self.shard_weights and self.data == 1 and self.replicas > 1:
            parts.append(labels[DATA])
        if self.is_hybrid:
            parts.append(f"shard group {self.shard_group}")
        if self.interleave > 1:
            parts.append(f"interleave {self.interleave}")
        parts.append(f"microbatch {self.microbatch}")
        if self.recompute != "none":
            parts.append(f"{self.recompute} recompute")
        return ", ".join(parts)


class Pins(Record):
    """The choices that are fixed. None leaves one to the search."""

    data: Count | None = None
    context: Count | None = None
    tensor: Count | None = None
    pipeline: Count | None = None
    expert: Count | None = None
    shard_group: Count | None = None
    interleave: Count | None = None
    microbatch: Count | None = None
    recompute: Annotated[Recompute, ANY_CASE] | None = None
    context_style: Annotated[ContextStyle, ANY_CASE] | None = None
    sequence_parallel: bool | None = None
    loss_parallel: bool | None = None
    shard_optimizer: bool | None = None
    shard_weights: bool | None = None
    flash_attention: bool | None = None
    tensor_overlap: bool | None = None
    mixed: bool | None = None
    branches: bool | None = None

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Self:
        """From what a user wrote, with `tp` for `tensor` and the like."""
        named = {}
        for key, value in given.items():
            spelling = str(key).lower().replace("-", "_")
            named[_SHORT_NAMES.get(spelling, spelling)] = value
        return cls.parse(named, "choice")

    @property
    def given(self) -> dict[str, Any]:
        """The pins that are set."""
        return {key: value for key, value in vars(self).items() if value is not None}

    def spell(self, *keys: str) -> str:
        """The given ones among `keys` (by default all), as they are typed."""
        pins = [f"{key}={str(value).lower()}" for key, value in self.given.items() if key in keys or not keys]
        return " and ".join(pins)

    def check(self, devices: int, batch: int) -> None:
        """Refuse pins that contradict each other, the machine or the batch."""
        for keys, why in self._contradictions():
            raise Error(f"the pins {self.spell(*keys)} contradict each other: {why}")
        names = [kind.name for kind in PARALLELISMS]
        degrees = [degree for name in names if (degree := getattr(self, name))]
        used = math.prod(degrees)
        if devices % used or (len(degrees) == len(names) and used != devices):
            verb = "divide" if devices % used else "fill"
            raise Error(
                f"the machine has {devices} devices, which {self.spell(*names)} cannot {verb}",
                hint=f"{DEGREES} must equal the number of devices",
            )
        if devices % ((self.pipeline or 1) * (self.expert or 1)):
            cause = f"the machine has {devices} devices, which {self.spell('pipeline', 'expert')} cannot divide"
            raise Error(cause, hint="expert must divide the devices of a stage")
        if devices % ((self.pipeline or 1) * (self.tensor or 1) * (self.shard_group or 1)):
            pins = self.spell("pipeline", "tensor", "shard_group")
            cause = f"the machine has {devices} devices, which {pins} cannot divide"
            raise Error(cause, hint="shard_group must divide data x context")
        if batch % ((self.data or 1) * (self.microbatch or 1)):
            raise Error(
                f"the batch of {batch} cannot be divided by {self.spell('data', 'microbatch')}",
                hint="the batch must be a multiple of data x microbatch",
            )

    def _contradictions(self) -> list[tuple[tuple[str, str], str]]:
        found = []
        interleaved = (self.interleave or 1) > 1
        if self.shard_weights and self.shard_optimizer is False:
            found.append((("shard_weights", "shard_optimizer"), "the optimizer's state is sharded with the weights"))
        if (self.shard_group or 1) > 1 and self.shard_optimizer is False:
            found.append((("shard_group", "shard_optimizer"), "nothing is sharded"))
        if self.sequence_parallel and self.tensor == 1:
            found.append((("sequence_parallel", "tensor"), "sequence parallelism runs on the tensor axis"))
        if self.loss_parallel and self.tensor == 1:
            found.append((("loss_parallel", "tensor"), "the vocabulary is sliced along the tensor axis"))
        if self.tensor_overlap and self.tensor == 1:
            found.append((("tensor_overlap", "tensor"), "there is no tensor axis whose traffic could overlap"))
        if self.tensor_overlap and self.sequence_parallel is False:
            found.append((("tensor_overlap", "sequence_parallel"), "it overlaps sequence parallelism's collectives"))
        if interleaved and self.pipeline == 1:
            found.append((("interleave", "pipeline"), "there is no pipeline"))
        if self.branches and self.pipeline == 1:
            found.append((("branches", "pipeline"), "branches run on the pipeline axis"))
        if interleaved and self.branches:
            found.append((("interleave", "branches"), "branches have no order"))
        return found
