"""Operators that give a copy of a tensor with some elements replaced: writes by index, and into a slice."""

from __future__ import annotations

import math
from typing import Annotated, Any, Literal

from ffcli.errors import Error
from ffcli.ir.dim import at_most
from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.fields import ANY_CASE, Integer
from ffcli.ir.op import same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index, spell_shape
from ffcli.lazy import Array, np, torch
from ffcli.ops.indexing import Lookup, coordinates_in, need_indices, shortest_axis
from ffcli.ops.movement import Slicing

Combination = Annotated[Literal["sum", "prod", "max", "min"], ANY_CASE]

_IN_NUMPY = {"sum": "add", "prod": "multiply", "max": "maximum", "min": "minimum"}
_IN_PYTORCH = {"sum": "sum", "prod": "prod", "max": "amax", "min": "amin"}


class _Scattering(Lookup):
    family = "movement"
    operands = ("input", "indices", "updates")

    #: How an update is combined with what is there. By default it replaces it, and the last of several stands.
    reduce: Combination | None = None

    def positions(self, library: Any, x: Array, indices: Array) -> tuple[Array, ...]:
        """The index of the elements that are written."""
        raise NotImplementedError

    def infer_dtype(self, x: str, indices: str, updates: str) -> str:
        need_indices(indices)
        return same_dtype(x, updates)

    def _factors(self, text: str) -> Factors:
        return Factors(text, linear=[[0, 2]] if self.reduce in (None, "sum") else ())

    def numpy(self, at: LocalShards, x: Array, indices: Array, updates: Array) -> Array:
        y, written = x.copy(), self.positions(np, x, indices)
        if self.reduce is None:
            y[written] = updates
        else:
            getattr(np, _IN_NUMPY[self.reduce]).at(y, written, updates)
        return y

    def pytorch(self, at: LocalShards, x: Array, indices: Array, updates: Array) -> Array:
        places = _numbered(torch, x)[self.positions(torch, x, indices.long())].flatten()
        if self.reduce is None:
            return x.flatten().scatter(0, places, updates.flatten()).reshape(x.shape)
        return x.flatten().scatter_reduce(0, places, updates.flatten(), _IN_PYTORCH[self.reduce]).reshape(x.shape)


def _numbered(library: Any, x: Array) -> Array:
    """Each element's place in row-major order."""
    return library.arange(math.prod(x.shape)).reshape(x.shape)


def _need_shape(sizes: Sizes, updates: Shape, expected: Shape) -> None:
    cause = f"the updates have shape {spell_shape(updates)}, but must be {spell_shape(expected)}"
    if len(updates) != len(expected):
        raise Error(cause)
    for found, wanted in zip(updates, expected, strict=True):
        sizes.equal(found, wanted, cause)


class Scatter(_Scattering):
    """Writes one element along an axis for each index, as `torch.scatter` does. It is the inverse of `gather`."""

    name = "scatter"
    aliases = ("scatter_elements", "put_along_axis")

    axis: Integer = 0

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        return 1, 0, axis_index(self.axis, len(shapes[0]))

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape, updates: Shape) -> Shape:
        if len(x) != len(indices):
            raise Error(f"the input has {len(x)} dimensions but the indices have {len(indices)}")
        along = axis_index(self.axis, len(x))
        for axis, (have, need) in enumerate(zip(x, indices, strict=True)):
            if axis != along and at_most(need, have) is False:
                raise Error(f"the indices have size {need} along axis {axis}, but the input only {have}")
        _need_shape(sizes, updates, indices)
        return x

    def factors(self, x: TensorType, indices: TensorType, updates: TensorType) -> Factors:
        uneven = [axis for axis, size in enumerate(x.dims) if size != indices.dims[axis]]
        return self._factors(aligned(len(x.dims), [*uneven, axis_index(self.axis, len(x.dims))], operands=3))

    def positions(self, library: Any, x: Array, indices: Array) -> tuple[Array, ...]:
        grid = [library.arange(n).reshape(-1, *[1] * (x.ndim - axis - 1)) for axis, n in enumerate(indices.shape)]
        grid[self.axis] = indices
        return tuple(grid)


class ScatterNd(_Scattering):
    """Writes `input[i, j, ...]` for each row `(i, j, ...)` of the indices. It is the inverse of `gather_nd`."""

    name = "scatter_nd"

    def indexing(self, *shapes: Shape) -> tuple[int, int, int]:
        return 1, 0, shortest_axis(shapes[0], range(coordinates_in(shapes[1], len(shapes[0]))))

    def infer_shape(self, sizes: Sizes, x: Shape, indices: Shape, updates: Shape) -> Shape:
        _need_shape(sizes, updates, (*indices[:-1], *x[coordinates_in(indices, len(x)) :]))
        return x

    def factors(self, x: TensorType, indices: TensorType, updates: TensorType) -> Factors:
        count = coordinates_in(indices.dims, len(x.dims))
        table, rows = words(len(x.dims), range(count)), ["_"] * (len(indices.dims) - 1)
        return self._factors(spec([table, [*rows, "_"], rows + table[count:]], [table]))

    def positions(self, library: Any, x: Array, indices: Array) -> tuple[Array, ...]:
        return tuple(library.moveaxis(indices, -1, 0))


class SliceScatter(Slicing):
    """The input with `updates` in place of a slice of it. The attributes are those of `slice`."""

    name = "slice_scatter"
    operands = ("input", "updates")

    def infer_shape(self, sizes: Sizes, x: Shape, updates: Shape) -> Shape:
        _need_shape(sizes, updates, self.sliced(sizes, x))
        return x

    def numpy(self, at: LocalShards, x: Array, updates: Array) -> Array:
        y = x.copy()
        y[self.index(x.ndim)] = updates
        return y

    def pytorch(self, at: LocalShards, x: Array, updates: Array) -> Array:
        places = torch.as_tensor(_numbered(np, x)[self.index(x.ndim)].flatten())  # PyTorch slices only forwards
        return x.flatten().scatter(0, places, updates.flatten()).reshape(x.shape)
