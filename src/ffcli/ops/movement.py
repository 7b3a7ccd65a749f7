"""Operators that move, repeat or drop elements without computing with them."""

from __future__ import annotations

import itertools
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim
from ffcli.ir.factors import Factors, aligned, spec, words
from ffcli.ir.fields import ANY_CASE, ONE_OR_MORE, Axes, Count, Integer, Offset, Scalar, Size
from ffcli.ir.op import Op, need_rank
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType, axis_index, axis_indices, spell_shape, with_size
from ffcli.lazy import Array, np, torch
from ffcli.ops.window import per_axis

Offsets = Annotated[tuple[Offset, ...], ONE_OR_MORE]


class Movement(Op):
    """The base of the operators that move elements, and compute nothing."""

    family = "movement"
    saves = "nothing"

    def on_sizes(self, at: LocalShards, *arrays: Array) -> Array:
        return self.numpy(at, *arrays)


def _along(x: TensorType, axes: tuple[int, ...], operands: int = 1, outputs: int = 1) -> Factors:
    """The factors of an operator that is linear, and moves elements only along `axes`."""
    rank = len(x.dims)
    return Factors(aligned(rank, axis_indices(axes, rank), operands, outputs), linear=[range(operands)])


class Transpose(Movement):
    """Axis i of the result is axis `perm[i]` of the input. By default the axes are reversed."""

    name = "transpose"
    aliases = ("permute",)
    view = True

    perm: tuple[Integer, ...] | None = None

    def order(self, rank: int) -> tuple[int, ...]:
        if self.perm is not None and len(self.perm) != rank:
            raise Error(f"perm has {len(self.perm)} entries, but the input has {rank} dimensions")
        return tuple(reversed(range(rank))) if self.perm is None else axis_indices(self.perm, rank)

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        return tuple(x[axis] for axis in self.order(len(x)))

    def factors(self, x: TensorType) -> Factors:
        names = words(len(x.dims))
        return Factors(spec([names], [[names[axis] for axis in self.order(len(names))]]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x.transpose(self.order(x.ndim))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.permute(self.order(x.ndim))


class Broadcast(Movement):
    """Repeats the input to the shape that it and `shape` broadcast to."""

    name = "broadcast"
    aliases = ("expand", "broadcast_to")
    folded_inputs = 1
    view = True

    shape: tuple[Size, ...]

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        return sizes.broadcast(x, self.shape)

    def factors(self, x: TensorType) -> Factors:
        return Factors("... -> ...", linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.broadcast_to(x, at.output.size)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.expand(at.output.size)


class Concat(Movement):
    """Joins tensors along an axis."""

    name = "concat"
    aliases = ("cat", "concatenate")
    variadic = True

    axis: Integer = 0

    def infer_shape(self, sizes: Sizes, *shapes: Shape) -> Shape:
        joined = list(shapes[0])
        along = axis_index(self.axis, len(joined))
        for shape in shapes[1:]:
            if len(shape) != len(joined):
                raise Error(f"operands have different ranks, {len(joined)} and {len(shape)}")
            for axis, (a, b) in enumerate(zip(joined, shape, strict=True)):
                cause = f"operands have sizes {a} and {b} along axis {axis}, which is not the one joined"
                joined[axis] = a + b if axis == along else sizes.equal(a, b, cause)
        return tuple(joined)

    def factors(self, *operands: TensorType) -> Factors:
        return _along(operands[0], (self.axis,), operands=len(operands))

    def numpy(self, at: LocalShards, *arrays: Array) -> Array:
        return np.concatenate(arrays, self.axis)

    def pytorch(self, at: LocalShards, *tensors: Array) -> Array:
        return torch.cat(tensors, self.axis)


class Split(Movement):
    """Cuts a tensor along an axis, with one output for each of `sizes`."""

    name = "split"
    folded_inputs = 1
    view = True

    sizes: Annotated[tuple[Size, ...], Field(min_length=1)]
    axis: Integer = 0

    @property
    def output_count(self) -> int:
        return len(self.sizes)

    def infer_shape(self, sizes: Sizes, x: Shape) -> list[Shape]:
        size, total = x[axis_index(self.axis, len(x))], sum(self.sizes)
        sizes.equal(size, total, f"the sizes add up to {total}, but axis {self.axis} has {size}")
        return [with_size(x, self.axis, part) for part in self.sizes]

    def factors(self, x: TensorType) -> Factors:
        return _along(x, (self.axis,), outputs=len(self.sizes))

    def numpy(self, at: LocalShards, x: Array) -> tuple[Array, ...]:
        ends = itertools.accumulate(region.size[self.axis] for region in at.outputs[:-1])
        return tuple(np.split(x, list(ends), self.axis))

    def pytorch(self, at: LocalShards, x: Array) -> tuple[Array, ...]:
        return tuple(x.split(self.sizes, self.axis))


class Slicing(Movement):
    """An operator on `x[start:end:step]` along each of `axes`."""

    axes: Axes
    starts: Annotated[tuple[Offset | None, ...], ONE_OR_MORE]
    ends: Annotated[tuple[Offset | None, ...], ONE_OR_MORE]
    steps: Axes | None = None

    @model_validator(mode="after")
    def _one_each(self) -> Self:
        if len({len(self.axes), len(self.starts), len(self.ends), len(self.steps or self.axes)}) > 1:
            raise ValueError("axes, starts, ends and steps must be equally long")
        if 0 in (self.steps or ()):
            raise ValueError("a step cannot be 0")
        return self

    def ranges(self, rank: int) -> dict[int, tuple[Any, Any, int]]:
        steps = self.steps or (1,) * len(self.axes)
        return dict(zip(axis_indices(self.axes, rank), zip(self.starts, self.ends, steps, strict=True), strict=True))

    def sliced(self, sizes: Sizes, x: Shape) -> Shape:
        """The shape of the slice."""
        ranges = self.ranges(len(x))
        return tuple(slice_length(sizes, n, *ranges[axis]) if axis in ranges else n for axis, n in enumerate(x))

    def index(self, rank: int) -> tuple[Any, ...]:
        """The slice, as NumPy takes it."""
        ranges = self.ranges(rank)
        return (..., *(slice(*ranges.get(axis, (None,))) for axis in range(rank)))

    def factors(self, *operands: TensorType) -> Factors:
        return _along(operands[0], self.axes, operands=len(operands))


class Slice(Slicing):
    """`x[start:end:step]` along each of `axes`, as in Python. A null start or end is left open."""

    name = "slice"
    folded_inputs = 4
    view = True

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        return self.sliced(sizes, x)

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x[self.index(x.ndim)]

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        for axis, bounds in self.ranges(x.ndim).items():
            kept = range(x.shape[axis])[slice(*bounds)]
            if kept.step < 0:  # PyTorch slices only forwards
                x, kept = x.flip(axis), range(x.shape[axis] - 1 - kept.start, x.shape[axis] - 1 - kept.stop, -kept.step)
            x = x[(*[slice(None)] * axis, slice(kept.start, kept.stop, kept.step))]
        return x


def slice_length(sizes: Sizes, size: Dim, start: Dim | None, end: Dim | None, step: int) -> Dim:
    """`len(range(size)[start:end:step])`, for symbols too."""
    low, high = (0, size) if step > 0 else (-1, size - 1)

    def clamped(index: Dim | None, default: Dim) -> Dim:
        if index is None:
            return default
        if sizes.unless_empty(0, index):
            return sizes.minimum(index, high)
        if index == -size:
            return sizes.minimum(0, high)
        if sizes.unless_empty(1, -index):  # `x[-n:]` is all of x where n is 0, which no model means
            return sizes.minimum(sizes.maximum(index + size, low), high)
        # This is 1 for a negative index and 0 otherwise, also where the sign is not known.
        wraps = sizes.minimum(1, sizes.maximum(0, -index))
        return sizes.minimum(sizes.maximum(index + wraps * size, low), high)

    if start is not None and end is None and step > 0 and start != -size and sizes.unless_empty(1, -start):
        return dim.ceil_divide(sizes.minimum(-start, size), step)
    first, last = (clamped(start, low), clamped(end, high)) if step > 0 else (clamped(end, low), clamped(start, high))
    return dim.ceil_divide(sizes.maximum(0, last - first), abs(step))


class Pad(Movement):
    """Adds elements before and after each axis; a negative number removes them."""

    name = "pad"
    folded_inputs = 3

    before: Offsets
    after: Offsets
    mode: Annotated[Literal["constant", "reflect", "edge", "wrap"], ANY_CASE] = "constant"
    value: Scalar = 0

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        if not len(self.before) == len(self.after) == len(x):
            raise Error(f"before and after must each have an entry for all {len(x)} axes")
        padded = tuple(map(sum, zip(x, self.before, self.after, strict=True)))
        if any(dim.at_most(0, size) is False for size in padded):
            raise Error(f"the padding removes more than there is, and leaves {spell_shape(padded)}")
        return padded

    def factors(self, x: TensorType) -> Factors:
        rule = _along(x, tuple(self._widths()))
        return rule if self.mode != "constant" or self.value == 0 else Factors(rule.spec)

    def on_sizes(self, at: LocalShards, *arrays: Array) -> Array:
        return None

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return self._pad(np, x)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return self._pad(torch, x)

    def _widths(self) -> dict[int, tuple[Any, Any]]:
        return {axis: pair for axis, pair in enumerate(zip(self.before, self.after, strict=True)) if pair != (0, 0)}

    def _pad(self, library: Any, x: Array) -> Array:
        for axis, (before, after) in self._widths().items():
            size, front = x.shape[axis], (slice(None),) * axis
            widths = max(before, 0), max(after, 0)
            if self.mode == "constant":  # what is removed may then reach into the other side's padding
                source = np.pad(np.arange(size), widths, constant_values=size)[max(-before, 0) :][
                    : size + before + after
                ]
            else:
                source = np.pad(np.arange(size)[max(-before, 0) : size + min(after, 0)], widths, self.mode)
            filler = library.full((*x.shape[:axis], 1, *x.shape[axis + 1 :]), self.value, dtype=x.dtype)
            x = library.concat([x, filler], axis=axis)[(*front, source)]
        return x


class Reverse(Movement):
    """Reverses the order along an axis."""

    name = "reverse"
    aliases = ("flip",)

    axis: Integer

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        axis_index(self.axis, len(x))
        return x

    def factors(self, x: TensorType) -> Factors:
        return _along(x, (self.axis,))

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.flip(x, self.axis)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.flip(self.axis)


class Upsample(Movement):
    """Repeats each element of `[batch, channels, *space]` in space: nearest-neighbour upsampling."""

    name = "upsample"

    #: How many times, along each spatial dimension or along all.
    scale: Annotated[tuple[Count, ...], ONE_OR_MORE] = (2,)

    def scales(self, rank: int) -> tuple[int, ...]:
        return (1, 1, *per_axis("scale", self.scale, rank - 2))

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        need_rank(x, 3)
        return tuple(size * scale for size, scale in zip(x, self.scales(len(x)), strict=True))

    def factors(self, x: TensorType) -> Factors:
        names = words(len(x.dims))
        return Factors(spec([names], [[f"({name} _)" for name in names]]), linear=[[0]])

    def numpy(self, at: LocalShards, x: Array) -> Array:
        for axis, scale in enumerate(self.scales(x.ndim)):
            x = x.repeat(scale, axis)
        return x

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        for axis, scale in enumerate(self.scales(x.ndim)):
            x = x if scale == 1 else x.repeat_interleave(scale, axis)
        return x


class Triu(Op):
    """Zeroes what lies below a diagonal of the last two axes; 0 is the main one, and 1 the next above."""

    name = "triu"
    family = "movement"
    folded_inputs = 1
    saves = "nothing"

    diagonal: Offset = 0

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        need_rank(x, 2)
        return x

    def factors(self, x: TensorType) -> Factors:
        return _along(x, ())

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return getattr(np, self.name)(x, self._local_diagonal(at))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return getattr(torch, self.name)(x, self._local_diagonal(at))

    def _local_diagonal(self, at: LocalShards) -> Dim:
        return self.diagonal + at.output.start[-2] - at.output.start[-1]


class Tril(Triu):
    """Zeroes what lies above a diagonal of the last two axes; 0 is the main one, and -1 the next below."""

    name = "tril"
