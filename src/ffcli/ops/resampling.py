"""Operators that read an image or a signal between its samples."""

from __future__ import annotations

import itertools
from typing import Annotated, Literal

from ffcli.errors import Error
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors, aligned
from ffcli.ir.fields import ANY_CASE, Finite, Positive, Size
from ffcli.ir.op import Op, need_rank
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Shape, TensorType
from ffcli.lazy import Array, F, np, torch

_Coordinates = Literal["half_pixel", "pytorch_half_pixel", "half_pixel_symmetric", "align_corners", "asymmetric"]
_Rounding = Literal["round_prefer_floor", "round_prefer_ceil", "floor", "ceil"]


class Resize(Op):
    """Interpolates the input to another shape, one axis at a time. The options are those of ONNX's Resize.

    The mode `area` is adaptive average pooling: each output is the mean of the inputs that it overlaps.
    """

    name = "resize"
    aliases = ("interpolate",)
    family = "movement"
    folded_inputs = 3
    saves = "nothing"

    #: The whole shape of the result.
    shape: tuple[Size, ...]
    mode: Annotated[Literal["nearest", "linear", "cubic", "area"], ANY_CASE] = "nearest"
    #: How a position in the result maps to one in the input.
    coordinates: Annotated[_Coordinates, ANY_CASE] = "half_pixel"
    #: Which neighbour is the nearest.
    rounding: Annotated[_Rounding, ANY_CASE] = "round_prefer_floor"
    #: What positions are scaled by along each axis. By default, the ratio of the sizes.
    scales: tuple[Positive, ...] | None = None
    cubic_coefficient: Finite = -0.75
    #: Leave out the samples beyond the edge, which otherwise repeat the last one.
    exclude_outside: bool = False
    #: Widen the filter when shrinking.
    antialias: bool = False

    def resized_axes(self, x: Shape) -> list[int]:
        """The axes along which it changes anything."""
        scales = self.scales or (1,) * len(x)
        return [axis for axis, size in enumerate(x) if size != self.shape[axis] or scales[axis] != 1]

    def infer_shape(self, sizes: Sizes, x: Shape) -> Shape:
        for name, entries in (("shape", self.shape), ("scales", self.scales or x)):
            if len(entries) != len(x):
                raise Error(f"{name} has {len(entries)} entries, but the input has {len(x)} dimensions")
        return self.shape

    def factors(self, x: TensorType) -> Factors:
        exact = is_float(x.dtype) or self.mode == "nearest"
        return Factors(aligned(len(x.dims), self.resized_axes(x.dims)), linear=[[0]] if exact else ())

    def numpy(self, at: LocalShards, x: Array) -> Array:
        for axis in self.resized_axes(at.operands[0].logical):
            old, new = x.shape[axis], at.output.size[axis]
            if self.mode == "nearest":
                x = x.take(self._nearest(axis, old, new), axis)
            else:
                x = np.moveaxis(np.moveaxis(x, axis, -1) @ self.matrix(axis, old, new), -1, axis)
        return x if is_float(at.output.dtype) or self.mode == "nearest" else x.round()

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        for axis in self.resized_axes(at.operands[0].logical):
            old, new = x.shape[axis], at.output.size[axis]
            if self.mode == "nearest":
                x = x.index_select(axis, torch.as_tensor(self._nearest(axis, old, new)))
            else:
                x = x if x.is_floating_point() else x.double()
                x = (x.movedim(axis, -1) @ torch.as_tensor(self.matrix(axis, old, new)).to(x)).movedim(-1, axis)
        return x if is_float(at.output.dtype) or self.mode == "nearest" else x.round()

    def matrix(self, axis: int, old: int, new: int) -> Array:
        """The weight of each input in each output along an axis, as `[old, new]`. It is not for `nearest`."""
        inputs, outputs = np.arange(old)[:, None], np.arange(new)
        if self.mode == "area":
            overlaps = (inputs >= outputs * old // new) & (inputs < -(-(outputs + 1) * old // new))
            return overlaps / overlaps.sum(0)

        scale = self.scales[axis] if self.scales else new / old
        narrowing = min(scale, 1) if self.antialias and new else 1
        reach = int(np.ceil((2 if self.mode == "cubic" else 1) / narrowing))
        centres = self._sources(axis, old, new)
        taps = np.floor(centres).astype(int) + np.arange(1 - reach, 1 + reach)[:, None]
        weights = self._filter(abs(taps - centres) * narrowing)
        if self.exclude_outside:
            weights *= (taps >= 0) & (taps < old)
        matrix = np.zeros((old, new))
        np.add.at(matrix, (taps.clip(0, old - 1), outputs), weights / weights.sum(0))
        return matrix

    def _filter(self, distance: Array) -> Array:
        if self.mode == "linear":
            return np.maximum(1 - distance, 0)
        a = self.cubic_coefficient  # Keys' cubic convolution kernel
        near = ((a + 2) * distance - (a + 3)) * distance**2 + 1
        far = a * (((distance - 5) * distance + 8) * distance - 4)
        return np.select([distance <= 1, distance < 2], [near, far])

    def _nearest(self, axis: int, old: int, new: int) -> Array:
        source = self._sources(axis, old, new)
        shift = {"round_prefer_floor": -0.5, "round_prefer_ceil": 0.5}.get(self.rounding, 0)
        rounded = np.ceil if self.rounding in ("ceil", "round_prefer_floor") else np.floor
        return rounded(source + shift).astype(int).clip(0, old - 1)

    def _sources(self, axis: int, old: int, new: int) -> Array:
        """Where each output lies in the input. Dividing comes last, so that whole positions come out whole."""
        outputs = np.arange(new, dtype=float)
        unrounded = old * self.scales[axis] if self.scales else new
        if self.coordinates == "asymmetric":
            return outputs * old / unrounded
        if new == 1 and self.coordinates in ("align_corners", "pytorch_half_pixel"):
            return outputs
        if self.coordinates == "align_corners":
            return outputs * (old - 1) / (new - 1)
        margin = (unrounded - new) / 2 if self.coordinates == "half_pixel_symmetric" else 0
        return (outputs + 0.5 + margin) * old / unrounded - 0.5


class GridSample(Op):
    """Reads `[batch, channels, *space]` at the points of `[batch, *points, len(space)]`.

    A point's coordinates run from -1 to 1, and are listed innermost axis first.
    """

    name = "grid_sample"
    family = "movement"
    operands = ("input", "grid")

    mode: Annotated[Literal["linear", "nearest"], ANY_CASE] = "linear"
    #: What lies beyond the edge.
    padding: Annotated[Literal["zeros", "border", "reflection"], ANY_CASE] = "zeros"
    #: Whether -1 and 1 are the centres of the corner samples, and not their outer edges.
    align_corners: bool = False

    def infer_shape(self, sizes: Sizes, x: Shape, grid: Shape) -> Shape:
        need_rank(x, 3)
        if len(grid) != len(x):
            raise Error(f"the input has {len(x)} dimensions but the grid has {len(grid)}")
        sizes.equal(grid[-1], len(x) - 2, f"a point needs {len(x) - 2} coordinates, but the grid has {grid[-1]}")
        batch = sizes.equal(x[0], grid[0], f"the input has a batch of {x[0]} but the grid has {grid[0]}")
        return (batch, x[1], *grid[1:-1])

    def infer_dtype(self, x: str, grid: str) -> str:
        if not is_float(x) or not is_float(grid):
            raise Error(f"it needs floating-point numbers, but is given {x} and {grid}")
        return x

    def factors(self, x: TensorType, grid: TensorType) -> Factors:
        rank = len(x.dims) - 2
        points = " ".join(f"p{axis}" for axis in range(rank))
        return Factors(f"b c {'_ ' * rank}, b {points} _ -> b c {points}", linear=[[0]])

    def numpy(self, at: LocalShards, x: Array, grid: Array) -> Array:
        space = x.shape[2:]
        neighbours = [self._neighbours(grid[..., -1 - axis], size) for axis, size in enumerate(space)]
        batch = np.arange(len(x)).reshape(-1, *[1] * len(space))
        channels_last = np.moveaxis(x, 1, -1)
        y: Array = 0
        for corner in itertools.product(*neighbours):
            positions, weights = zip(*corner, strict=True)
            y = y + channels_last[(batch, *positions)] * np.prod(weights, axis=0)[..., None]
        return np.moveaxis(y, -1, 1)

    def pytorch(self, at: LocalShards, x: Array, grid: Array) -> Array:
        if x.ndim == 3:  # PyTorch samples only images and volumes
            return self.pytorch(at, x[:, :, None], F.pad(grid[:, None], (0, 1)))[:, :, 0]
        mode = "bilinear" if self.mode == "linear" else self.mode
        return F.grid_sample(x, grid.to(x.dtype), mode, self.padding, self.align_corners)

    def _neighbours(self, coordinate: Array, size: int) -> list[tuple[Array, Array]]:
        """The samples around each point along one axis, each with its weight."""
        low, extent = (0, size - 1) if self.align_corners else (-0.5, size)
        offset = (coordinate + 1) / 2 * extent
        if self.padding == "reflection" and extent:
            offset = extent - abs(offset % (2 * extent) - extent)
        position = low + offset if self.padding == "zeros" else np.clip(low + offset, 0, size - 1)
        if self.mode == "nearest":
            taps = [(position.round(), np.ones_like(position))]
        else:
            below = np.floor(position)
            taps = [(below, below + 1 - position), (below + 1, position - below)]
        return [(tap.clip(0, size - 1).astype(int), weight * ((tap >= 0) & (tap < size))) for tap, weight in taps]
