"""Operators that look elements up by index."""

from __future__ import annotations

from typing import Annotated, Any, Literal

from ffcli.errors import Error
from ffcli.ir.dim import at_most
from ffcli.ir.dtype import is_float, is_integer
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.fields import ANY_CASE, DType, Integer, Natural, Width
from ffcli.ir.initializer import Normal
from ffcli.ir.op import Op, WeightSpec, need_rank
from ffcli.ir.shards import LocalShards, Region
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index
from ffcli.lazy import Array, F, np, torch


class Lookup(Op):
    """An operator with a table and indices into it. Negative indices count from the end."""

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        """Which operand is the indices, which is the table, and the axis of the table that they index."""
        raise NotImplementedError


def need_indices(dtype: str) -> None:
    """Refuse a type that indices cannot have."""
    if not is_integer(dtype):
        raise Error(f"the indices must be integers, but are {dtype}", hint='give them the dtype "int64"')


def _local(library: Any, indices: Array, table: Region, axis: int) -> tuple[Array, Array]:
    """Indices into this piece of the table, and whether the piece has each. It gives zero for the rest."""
    size, (start, end) = table.logical[axis], table.span(axis)
    indices = library.asarray(indices, dtype=library.int64)
    if ((indices < -size) | (indices >= size)).any():
        raise IndexError(f"an index is out of range for a size of {size}")
    indices = indices % size
    held = (indices >= start) & (indices < end)
    return (indices - start) * held, held


def _only(library: Any, held: Array, found: Array) -> Array:
    return library.where(held, found, library.zeros_like(found))


class Embedding(Lookup):
    """The rows of a table for each index; with `aggregation`, their sum or mean over the last axis."""

    name = "embedding"
    aliases = ("embedding_bag",)
    family = "matrix"
    operands = ("indices",)

    num_embeddings: Width
    embedding_dim: Width
    aggregation: Annotated[Literal["sum", "mean"], ANY_CASE] | None = None
    #: The type of the table, where that is left out.
    dtype: DType = "float32"

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        return 0, 1, 0

    def weight_names(self) -> tuple[str, ...]:
        return ("weight",)

    def weights(self, indices: Shape) -> list[WeightSpec]:
        return [WeightSpec("weight", (self.num_embeddings, self.embedding_dim), Normal(), self.dtype)]

    def infer_shape(self, sizes: Sizes, indices: Shape, table: Shape) -> Shape:
        need_rank(indices, bool(self.aggregation), "the indices")
        return (*(indices[:-1] if self.aggregation else indices), self.embedding_dim)

    def infer_dtype(self, indices: str, table: str) -> str:
        need_indices(indices)
        return table

    def factors(self, indices: TensorType, table: TensorType) -> Factors:
        rounds = self.aggregation == "mean" and not is_float(table.dtype)
        bag = "k" if self.aggregation else ""
        return Factors(f"... {bag}, v e -> ... e", linear=[[1]], then="rounding" if rounds else None)

    def numpy(self, at: LocalShards, indices: Array, table: Array) -> Array:
        rows, held = _local(np, indices, at.operands[1], 0)
        return self._aggregate(at, _only(np, held[..., None], table[rows]))

    def pytorch(self, at: LocalShards, indices: Array, table: Array) -> Array:
        rows, held = _local(torch, indices, at.operands[1], 0)
        found = F.embedding(rows, table)
        return self._aggregate(at, found if len(table) == self.num_embeddings else _only(torch, held[..., None], found))

    def _aggregate(self, at: LocalShards, rows: Array) -> Array:
        if self.aggregation == "mean":
            return rows.sum(-2) / at.operands[0].logical[-1]
        return rows.sum(-2) if self.aggregation else rows


class _AlongAxis(Lookup):
    family = "movement"
    operands = ("input", "indices")

    axis: Integer = 0

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        return 1, 0, axis_index(self.axis, len(shapes[0]))

    def infer_dtype(self, x: str, indices: str) -> str:
        need_indices(indices)
        return x


class Take(_AlongAxis):
    """Picks whole slices along an axis, as `numpy.take` and ONNX's Gather do."""

    name = "take"
    aliases = ("index_select",)

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape) -> Shape:
        axis = axis_index(self.axis, len(x))
        return (*x[:axis], *indices, *x[axis + 1 :])

    def factors(self, x: TensorType, indices: TensorType) -> Factors:
        table, picks = words(len(x.dims)), [f"i{axis}" for axis in range(len(indices.dims))]
        axis = axis_index(self.axis, len(table))
        return Factors(spec([table, picks], [[*table[:axis], *picks, *table[axis + 1 :]]]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array, indices: Array) -> Array:
        return self._take(np, at, x, indices)

    def pytorch(self, at: LocalShards, x: Array, indices: Array) -> Array:
        return self._take(torch, at, x, indices)

    def on_sizes(self, at: LocalShards, x: Array, indices: Array) -> Array:
        if not all(isinstance(index, int) for index in indices.flat):
            return None
        return np.asarray(np.take(x, indices.astype(np.int64), self.axis), dtype=object)

    def _take(self, library: Any, at: LocalShards, x: Array, indices: Array) -> Array:
        axis = axis_index(self.axis, x.ndim)
        picks, held = _local(library, indices, at.operands[0], axis)
        return _only(library, held[..., *[None] * (x.ndim - axis - 1)], x[(*[slice(None)] * axis, picks)])


class Gather(_AlongAxis):
    """Picks one element along an axis for each index, as `torch.gather` does."""

    name = "gather"
    aliases = ("gather_elements", "take_along_axis")

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape) -> Shape:
        if len(x) != len(indices):
            raise Error(f"the input has {len(x)} dimensions but the indices have {len(indices)}")
        along = axis_index(self.axis, len(x))
        for axis, (have, need) in enumerate(zip(x, indices, strict=True)):
            if axis != along and at_most(need, have) is False:
                raise Error(f"the indices have size {need} along axis {axis}, but the input only {have}")
        return indices

    def factors(self, x: TensorType, indices: TensorType) -> Factors:
        along = axis_index(self.axis, len(x.dims))
        shared = words(len(x.dims), [axis for axis, size in enumerate(x.dims) if size != indices.dims[axis]])
        table, picks = ([*shared[:along], name, *shared[along + 1 :]] for name in "vi")
        return Factors(spec([table, picks], [picks]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array, indices: Array) -> Array:
        along = axis_index(self.axis, x.ndim)
        picks, held = _local(np, indices, at.operands[0], along)
        x = x[tuple(slice(None if axis == along else size) for axis, size in enumerate(indices.shape))]
        return _only(np, held, np.take_along_axis(x, picks, along))

    def pytorch(self, at: LocalShards, x: Array, indices: Array) -> Array:
        picks, held = _local(torch, indices, at.operands[0], self.axis)
        return _only(torch, held, x.gather(self.axis, picks))


def coordinates_in(indices: Shape, available: int) -> int:
    """How many axes each row of `indices` gives a position along."""
    need_rank(indices, 1, "the indices")
    count = indices[-1]
    if not isinstance(count, int) or not 1 <= count <= available:
        raise Error(f"the indices' last axis must have from 1 to {available} coordinates, but has {count}")
    return count


def shortest_axis(x: Shape, axes: range) -> int:
    """Of some axes that are indexed together, the one whose positions are in range for all."""
    return min(axes, key=lambda axis: size if isinstance(size := x[axis], int) else 0)


class GatherNd(Lookup):
    """`input[i, j, ...]` for each row `(i, j, ...)` along the last axis of the indices, as in ONNX's GatherND."""

    name = "gather_nd"
    family = "movement"
    operands = ("input", "indices")

    #: How many leading axes the input and the indices share. The coordinates are along the axes after those.
    batch_axes: Natural = 0

    def indexed(self, x: Shape, indices: Shape) -> range:
        """The input's axes that the coordinates run along."""
        need_rank(x, self.batch_axes + 1)
        need_rank(indices, self.batch_axes + 1, "the indices")
        return range(self.batch_axes, self.batch_axes + coordinates_in(indices, len(x) - self.batch_axes))

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        return 1, 0, shortest_axis(shapes[0], self.indexed(*shapes))

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape) -> Shape:
        indexed = self.indexed(x, indices)
        for axis in range(self.batch_axes):
            cause = f"the input has size {x[axis]} along axis {axis}, but the indices have {indices[axis]}"
            sizes.equal(x[axis], indices[axis], cause)
        return (*indices[:-1], *x[indexed.stop :])

    def infer_dtype(self, x: str, indices: str) -> str:
        need_indices(indices)
        return x

    def factors(self, x: TensorType, indices: TensorType) -> Factors:
        indexed = self.indexed(x.dims, indices.dims)
        table = words(len(x.dims), indexed)
        picks = table[: self.batch_axes] + [f"i{axis}" for axis in range(self.batch_axes, len(indices.dims) - 1)]
        return Factors(spec([table, [*picks, "_"]], [picks + table[indexed.stop :]]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array, indices: Array) -> Array:
        return x[self._positions(np, indices)]

    def pytorch(self, at: LocalShards, x: Array, indices: Array) -> Array:
        return x[self._positions(torch, indices.long())]

    def _positions(self, library: Any, indices: Array) -> tuple[Array, ...]:
        batch = [
            library.arange(indices.shape[axis]).reshape(-1, *[1] * (indices.ndim - axis - 2))
            for axis in range(self.batch_axes)
        ]
        return (*batch, *library.moveaxis(indices, -1, 0))


class Nonzero(Op):
    """The position of each element that is not zero, as a row of coordinates. Their number is a fresh symbol."""

    name = "nonzero"
    family = "movement"
    saves = "nothing"
    foldable = False

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        return (sizes.fresh(), len(x))

    def infer_dtype(self, x: str) -> str:
        return "int64"

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.argwhere(x)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.nonzero()
