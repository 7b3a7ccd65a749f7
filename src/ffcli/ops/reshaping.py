"""Operators that keep the elements in order, and change only the shape."""

from __future__ import annotations

from collections.abc import Sequence

from ffcli.errors import Error
from ffcli.ir.dim import Expr, product
from ffcli.ir.factors import Factors, regrouped
from ffcli.ir.fields import Axes, Integer, Offset
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index, axis_indices, spell_shape
from ffcli.lazy import Array


class Reshaping(Op):
    """The base of the operators that keep the elements in their order, under another shape."""

    family = "movement"
    folded_inputs = 1
    saves = "nothing"
    view = True

    def reshaped(self, sizes: Sizes, x: Shape) -> Shape:
        raise NotImplementedError

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        return self.reshaped(sizes, x)

    def factors(self, x: TensorType) -> Factors:
        return regrouped(x.dims, self.reshaped(Sizes(), x.dims))

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x.reshape(at.output.size)

    pytorch = on_sizes = numpy


class Reshape(Reshaping):
    """The same elements in another shape. One size may be -1, for whatever is left."""

    name = "reshape"
    aliases = ("view",)

    shape: tuple[Offset, ...]

    def reshaped(self, sizes: Sizes, x: Shape) -> Shape:
        given = [size for size in self.shape if size != -1]
        if len(given) < len(self.shape) - 1 or any(isinstance(size, int) and size < 0 for size in given):
            raise Error(f"the shape {spell_shape(self.shape)} may have one -1, and no other negative size")
        count = product(x)
        cause = f"{count} elements cannot take the shape {spell_shape(self.shape)}"
        if len(given) == len(self.shape):
            sizes.equal(count, product(given), f"{cause}, which holds {product(given)}")
            return self.shape
        rest = sizes.divide(count, product(given), f"{cause}: {product(given)} does not divide {count}")
        return tuple(rest if size == -1 else size for size in self.shape)

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        if operands[0].shape is None and all(isinstance(size, Expr) or size >= 0 for size in self.shape):
            return [TensorType(self.shape, operands[0].dtype)]
        return super().infer(sizes, operands)


class Flatten(Reshaping):
    """Merges the axes from `start_axis` to `end_axis`, both included."""

    name = "flatten"
    aliases = ("flat",)

    start_axis: Integer = 1
    end_axis: Integer = -1

    def reshaped(self, sizes: Sizes, x: Shape) -> Shape:
        start, end = (axis_index(axis, max(len(x), 1)) for axis in (self.start_axis, self.end_axis))
        if start > end:
            raise Error(f"start_axis {self.start_axis} comes after end_axis {self.end_axis}")
        return (*x[:start], product(x[start : end + 1]), *x[end + 1 :])


class Squeeze(Reshaping):
    """Removes axes of size 1."""

    name = "squeeze"

    axes: Axes

    def reshaped(self, sizes: Sizes, x: Shape) -> Shape:
        axes = axis_indices(self.axes, len(x))
        for axis in axes:
            sizes.equal(x[axis], 1, f"axis {axis} has size {x[axis]}, not 1")
        return tuple(size for axis, size in enumerate(x) if axis not in axes)


class Unsqueeze(Reshaping):
    """Inserts axes of size 1, at places counted in the result."""

    name = "unsqueeze"
    aliases = ("expand_dims",)

    axes: Axes

    def reshaped(self, sizes: Sizes, x: Shape) -> Shape:
        rank = len(x) + len(self.axes)
        axes, rest = axis_indices(self.axes, rank), iter(x)
        return tuple(1 if axis in axes else next(rest) for axis in range(rank))
