"""The six operators that change how a tensor is spread over devices, and leave its value alone."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal

from ffcli.ir.fields import ONE_OR_MORE, Count, Integer
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Role, TensorType, axis_index
from ffcli.lazy import Array

MeshAxes = Annotated[tuple[str, ...], ONE_OR_MORE]


class ParallelOp(Op):
    """Multiplies or divides one of a tensor's parallel degrees by `degree`."""

    family = "parallel"
    saves = "nothing"
    foldable = False

    raises: ClassVar[bool]

    if TYPE_CHECKING:  # subclasses declare these, in the order that suits each
        degree: int
        mesh_axes: tuple[str, ...] | None = None

    def role(self, rank: int) -> Role:
        """The degree that it acts on."""
        raise NotImplementedError

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        return [TensorType(operands[0].dims, operands[0].dtype)]

    def numpy(self, at: LocalShards, x: Array) -> Array:
        """What it does to a whole tensor."""
        return x

    pytorch = numpy


class _OnSlices(ParallelOp):
    axis: Integer
    degree: Count
    mesh_axes: MeshAxes | None = None

    def role(self, rank: int) -> Role:
        return axis_index(self.axis, rank)


class _OnReplicas(ParallelOp):
    replicas: ClassVar[Literal["sum", "copy"]]

    degree: Count
    mesh_axes: MeshAxes | None = None

    def role(self, rank: int) -> Role:
        return self.replicas


class Repartition(_OnSlices):
    """Cuts each slice into `degree` along an axis."""

    name = "repartition"
    aliases = ("partition",)
    raises = True


class Combine(_OnSlices):
    """Joins each run of `degree` slices along an axis."""

    name = "combine"
    raises = False


class Replicate(_OnReplicas):
    """Makes `degree` copies of each piece."""

    name = "replicate"
    raises, replicas = True, "copy"


class Discard(_OnReplicas):
    """Keeps one of every `degree` copies."""

    name = "discard"
    raises, replicas = False, "copy"


class Partial(_OnReplicas):
    """Makes `degree` partial sums of each piece: one keeps the value, and the rest are zero."""

    name = "partial"
    raises, replicas = True, "sum"


class Reduction(_OnReplicas):
    """Adds up every `degree` partial sums."""

    name = "reduction"
    raises, replicas = False, "sum"


def parallel_op(role: Role, degree: int, mesh_axes: Sequence[str] = (), *, raises: bool) -> ParallelOp:
    """The operator that raises or lowers one degree."""
    axes = tuple(mesh_axes) or None
    if isinstance(role, int):
        return (Repartition if raises else Combine)(axis=role, degree=degree, mesh_axes=axes)
    pair = (Reduction, Partial) if role == "sum" else (Discard, Replicate)
    return pair[raises](degree=degree, mesh_axes=axes)
