"""The choices that make up a plan, and the pins that fix some of them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias

from ffcli.errors import Error
from ffcli.ir.fields import ANY_CASE, Count, Record
from ffcli.ir.graph import Mesh, MeshAxis

Recompute: TypeAlias = Literal["none", "selective", "full"]


class Choices(NamedTuple):
    data: int = 1
    tensor: int = 1
    pipeline: int = 1
    interleave: int = 1
    microbatch: int = 1
    recompute: Recompute = "none"
    sequence_parallel: bool = False
    shard_optimizer: bool = False
    shard_weights: bool = False
    flash_attention: bool = True
    #: Whether operators may use the tensor axis as they like, to split the batch too.
    mixed: bool = False
    #: Whether the pipeline axis runs independent branches side by side, in place of consecutive stages.
    branches: bool = False

    @property
    def sizes(self) -> dict[str, int]:
        """The mesh's axes, outermost first, so that the tensor axis has the closest devices."""
        return {"pipeline": self.pipeline, "data": self.data, "tensor": self.tensor}

    @property
    def mesh(self) -> Mesh:
        return tuple(MeshAxis(*axis) for axis in self.sizes.items() if axis[1] > 1) or (MeshAxis("data", 1),)

    @property
    def shares_batch(self) -> bool:
        """Whether the tensor axis may split a microbatch's samples."""
        return self.mixed and self.microbatch % self.tensor == 0

    def microbatches(self, batch: int) -> int:
        return batch // (self.data * self.microbatch)

    def __str__(self) -> str:
        """The layout in the words that people use."""
        data = "FSDP" if self.shard_weights else "DP"
        degrees = {data: self.data, "mixed" if self.mixed else "TP": self.tensor}
        degrees["branches" if self.branches else "PP"] = self.pipeline
        layout = " x ".join(f"{word} {degree}" for word, degree in degrees.items() if degree > 1) or "one device"
        extras = [
            (self.sequence_parallel, "SP"),
            (self.shard_optimizer and not self.shard_weights and self.data > 1, "ZeRO-1"),
            (self.interleave > 1, f"interleave {self.interleave}"),
            (True, f"microbatch {self.microbatch}"),
            (self.recompute != "none", f"{self.recompute} recompute"),
        ]
        return ", ".join([layout, *(word for present, word in extras if present)])


class Pins(Record):
    """The choices that are fixed. None leaves one to the search."""

    data: Count | None = None
    tensor: Count | None = None
    pipeline: Count | None = None
    interleave: Count | None = None
    microbatch: Count | None = None
    recompute: Annotated[Recompute, ANY_CASE] | None = None
    sequence_parallel: bool | None = None
    shard_optimizer: bool | None = None
    shard_weights: bool | None = None
    flash_attention: bool | None = None
    mixed: bool | None = None
    branches: bool | None = None

    @property
    def given(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if value is not None}

    def admit(self, choices: Choices) -> bool:
        return all(getattr(choices, key) == value for key, value in self.given.items())

    def spell(self, *keys: str) -> str:
        """The given ones among `keys` (by default all), as they are typed."""
        return " and ".join(f"{k}={str(v).lower()}" for k, v in self.given.items() if k in keys or not keys)

    def check(self, devices: int, batch: int) -> None:
        """Refuse pins that contradict each other, the machine or the batch."""
        clashes: Mapping[tuple[str, str], tuple[bool, str]] = {
            ("shard_weights", "shard_optimizer"): (
                self.shard_weights is True and self.shard_optimizer is False,
                "the optimizer's state is sharded with the weights",
            ),
            ("sequence_parallel", "tensor"): (
                self.sequence_parallel is True and self.tensor == 1,
                "sequence parallelism runs on the tensor axis",
            ),
            ("interleave", "pipeline"): ((self.interleave or 1) > 1 and self.pipeline == 1, "there is no pipeline"),
            ("branches", "pipeline"): (bool(self.branches) and self.pipeline == 1, "branches run on the pipeline axis"),
            ("interleave", "branches"): ((self.interleave or 1) > 1 and bool(self.branches), "branches have no order"),
        }
        for keys, (clash, why) in clashes.items():
            if clash:
                raise Error(f"the pins {self.spell(*keys)} contradict each other: {why}")
        degrees = [degree for degree in (self.data, self.tensor, self.pipeline) if degree]
        used, pins = math.prod(degrees), self.spell("data", "tensor", "pipeline")
        if devices % used or (len(degrees) == 3 and used != devices):
            raise Error(
                f"the machine has {devices} devices, which {pins} cannot {'fill' if devices % used == 0 else 'divide'}",
                hint="data x tensor x pipeline must equal the number of devices",
            )
        if batch % ((self.data or 1) * (self.microbatch or 1)):
            raise Error(
                f"the batch of {batch} cannot be divided by {self.spell('data', 'microbatch')}",
                hint="the batch must be a multiple of data x microbatch",
            )
