"""Tensors and their types: shape, data type, pieces, and the values of small ones."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import CONTAINERS
from ffcli.ir.ratio import Ratio
from ffcli.text import quote

MAX_RANK = 64
MAX_SIZE = 2**63 - 1

Shape: TypeAlias = tuple[Dim, ...]

#: One element of a small tensor. None is an element that is not known, beside others that are.
Element: TypeAlias = "int | float | bool | str | Expr | Ratio | None"

#: How a tensor's pieces differ along one axis of devices: slices of that dimension, partial sums, or copies.
Role: TypeAlias = int | Literal["sum", "copy"]


class Layout(NamedTuple):
    """The mesh axes behind each parallel degree, outermost first.

    Along a mesh axis that it does not name, a tensor is on the first device alone.
    """

    shard: tuple[tuple[str, ...], ...]
    sum: tuple[str, ...] = ()
    copy: tuple[str, ...] = ()

    @classmethod
    def of(cls, rank: int, roles: Iterable[tuple[str, Role]] = ()) -> Layout:
        """From each mesh axis's role. Give the axes of one dimension outermost first, and the rest in mesh order."""
        shard: list[tuple[str, ...]] = [()] * rank
        sums: tuple[str, ...] = ()
        copies: tuple[str, ...] = ()
        for axis, role in roles:
            if role == "sum":
                sums += (axis,)
            elif role == "copy":
                copies += (axis,)
            else:
                shard[role] += (axis,)
        return cls(tuple(shard), sums, copies)

    @property
    def roles(self) -> dict[str, Role]:
        """The role along each mesh axis that it names, with the axes of one dimension outermost first."""
        roles: dict[str, Role] = {}
        for dimension, axes in enumerate(self.shard):
            for axis in axes:
                roles[axis] = dimension
        for axis in self.sum:
            roles[axis] = "sum"
        for axis in self.copy:
            roles[axis] = "copy"
        return roles

    def axes(self, role: Role) -> tuple[str, ...]:
        """The mesh axes that shard one dimension, or that hold partial sums or copies."""
        return self.sum if role == "sum" else self.copy if role == "copy" else self.shard[role]

    def local_shape(self, shape: Sequence[int], sizes: Mapping[str, int]) -> tuple[int, ...]:
        """The shape of one device's shard, given the size of each mesh axis."""
        local = list(shape)
        for dimension, axes in enumerate(self.shard):
            for axis in axes:
                local[dimension] //= sizes[axis]
        return tuple(local)


class Parallel(NamedTuple):
    """The numbers of slices along each dimension, of partial sums and of copies."""

    shard: tuple[int, ...]
    sum: int = 1
    copy: int = 1
    layout: Layout | None = None

    @property
    def pieces(self) -> int:
        """The product of all the degrees: how many devices the tensor is on."""
        return math.prod(self.shard) * self.sum * self.copy

    @property
    def roles(self) -> tuple[Role, ...]:
        """Each dimension's index, and then `"sum"` and `"copy"`."""
        return (*range(len(self.shard)), "sum", "copy")

    def degree(self, role: Role) -> int:
        """The number of slices of one dimension, of partial sums, or of copies."""
        return self.sum if role == "sum" else self.copy if role == "copy" else self.shard[role]

    def axes(self, role: Role) -> tuple[str, ...]:
        """The mesh axes behind one degree. There are none without a mesh."""
        return self.layout.axes(role) if self.layout else ()

    def role_on(self, mesh_axis: str) -> Role | None:
        """How the tensor differs along a mesh axis, or None if it is only on that axis's first device."""
        return next((role for role in self.roles if mesh_axis in self.axes(role)), None)

    def phrase(self, role: Role) -> str:
        """One degree in words."""
        noun = {"sum": "partial sums", "copy": "copies"}.get(str(role), f"slices of axis {role}")
        return f"{self.degree(role)} {noun}" + (f" over {', '.join(self.axes(role))}" if self.layout else "")

    def __str__(self) -> str:
        return " x ".join(self.phrase(role) for role in self.roles if self.degree(role) > 1) or "one piece"


class Contents(NamedTuple):
    """What a sequence or an optional holds."""

    #: What all the items have in common. A size that varies among them is None.
    shape: tuple[Dim | None, ...] | None
    dtype: str | None
    length: Dim | None = None
    #: The items, where each is known.
    items: tuple[TensorType, ...] | None = None


class TensorType(NamedTuple):
    """All that inference knows of a tensor. None is unknown, but for `parallel`, where it is one piece."""

    shape: Shape | None
    dtype: str | None
    parallel: Parallel | None = None
    #: The elements of a small tensor in row-major order, where they follow from constants and sizes.
    value: tuple[Element, ...] | None = None
    contents: Contents | None = None

    @property
    def dims(self) -> Shape:
        """The shape, for callers that cannot do without it."""
        if self.shape is None:
            raise Error("a tensor's shape is unknown")
        return self.shape

    @property
    def lacks_shape(self) -> bool:
        """Whether its shape is unknown, as against its being a container that has none."""
        return self.shape is None and self.dtype not in CONTAINERS

    @property
    def degrees(self) -> Parallel:
        """`parallel`, spelt out for a tensor in one piece too."""
        return self.parallel or Parallel((1,) * len(self.shape or ()))

    @property
    def layout(self) -> Layout:
        """Where it lies on its graph's mesh."""
        return (self.parallel and self.parallel.layout) or Layout.of(len(self.shape or ()))


@dataclass(frozen=True, slots=True)
class Tensor:
    """One output of a node."""

    name: str
    type: TensorType
    #: FlexFlow's flag for whether the tensor gets a gradient.
    create_grad: bool = True
    #: The shape is a file's claim, which no rule could check.
    declared: bool = False

    @property
    def shape(self) -> Shape:
        """The logical shape. An `Error` if it is unknown; `type.shape` is then None."""
        if self.type.shape is None:
            raise Error(f"the shape of {quote(self.name)} is unknown")
        return self.type.shape

    @property
    def dtype(self) -> str:
        """The data type. An `Error` if it is unknown; `type.dtype` is then None."""
        if self.type.dtype is None:
            raise Error(f"the data type of {quote(self.name)} is unknown")
        return self.type.dtype


UNKNOWN = TensorType(None, None)
#: The type that rules see for an optional operand that is left out. Only its identity tells it from an unknown one.
OMITTED = TensorType(None, None)


def spell_shape(shape: Shape | None) -> str:
    """A shape as messages show it, such as `[batch, 256]`."""
    return "unknown" if shape is None else f"[{', '.join(map(str, shape))}]"


def integer_shape(shape: Shape | None) -> tuple[int, ...] | None:
    """The shape, if it has no symbol in it."""
    sizes = tuple(size for size in shape or () if isinstance(size, int))
    return sizes if shape is not None and len(sizes) == len(shape) else None


def axis_index(axis: int, rank: int) -> int:
    """An axis counted from the front."""
    if not -rank <= axis < rank:
        raise Error(f"axis {axis} is out of range for a tensor of rank {rank}")
    return axis % rank


def axis_indices(axes: tuple[int, ...], rank: int) -> tuple[int, ...]:
    """Several axes counted from the front. An `Error` if two are the same."""
    indices = tuple(axis_index(axis, rank) for axis in axes)
    if len(set(indices)) < len(indices):
        raise Error(f"axes {list(axes)} name one axis twice")
    return indices


def with_size(shape: Shape, axis: int, size: Dim) -> Shape:
    """The shape with another size along one axis."""
    axis = axis_index(axis, len(shape))
    return (*shape[:axis], size, *shape[axis + 1 :])
