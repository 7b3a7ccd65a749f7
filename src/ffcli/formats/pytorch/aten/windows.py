"""Convolutions, pools and resampling."""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from ffcli.formats.pytorch.aten.indexing import index_put
from ffcli.formats.pytorch.aten.movement import unfold
from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Unsupported
from ffcli.ir import ratio
from ffcli.ir.dim import Dim, product
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import Tensor, integer_shape
from ffcli.ops.window import per_axis

Ints: TypeAlias = Sequence[int]


def _each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(f"{rank}d") for pattern in patterns for rank in (1, 2, 3))


def _rank(c: Lowering) -> int:
    """The number of spatial dimensions, as in the name `max_pool2d`."""
    return int(re.findall(r"(\d)d", c.name)[0])


def _batched(c: Lowering, x: Tensor, rank: int, apply: Callable[[Tensor], Tensor]) -> Tensor:
    """PyTorch's layers also take a single sample, with no batch dimension."""
    return apply(x) if len(x.shape) == rank + 2 else c.squeeze(apply(c.unsqueeze(x, 0)), 0)


def _convolve(c: Lowering, op: str, x: Tensor, weight: Tensor, bias: Tensor | None, **attrs: Any) -> Tensor:
    attrs |= {"kernel": weight.shape[2:], "use_bias": bias is not None}
    operands = c.cast(weight), c.optional(bias)
    return _batched(c, c.cast(x), len(weight.shape) - 2, lambda x: c.op(op, x, *operands, **attrs))


@aten(_each_rank("conv{}"))
def conv(
    c: Lowering,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints | str = (0,),
    dilation: Ints = (1,),
    groups: int = 1,
) -> Tensor:
    window = {"stride": stride, "padding": padding, "dilation": dilation}
    return _convolve(c, "conv", x, weight, bias, out_channels=weight.shape[0], groups=groups, **window)


@aten(_each_rank("conv_transpose{}"))
def conv_transpose(
    c: Lowering,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1,),
    padding: Ints = (0,),
    output_padding: Ints = (0,),
    groups: int = 1,
    dilation: Ints = (1,),
) -> Tensor:
    window = {"stride": stride, "padding": padding, "dilation": dilation, "output_padding": output_padding}
    channels = weight.shape[1] * groups
    return _convolve(c, "conv_transpose", x, weight, bias, out_channels=channels, groups=groups, **window)


@aten("convolution _convolution")
def convolution(c: Lowering, x: Tensor, weight: Tensor, bias: Tensor | None, *window: Any) -> Tensor:
    stride, padding, dilation, transposed, output_padding, groups = window[:6]
    if transposed:
        return conv_transpose(c, x, weight, bias, stride, padding, output_padding, groups, dilation)
    return conv(c, x, weight, bias, stride, padding, dilation, groups)


@aten(_each_rank("max_pool{}"))
def max_pool(
    c: Lowering,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> Tensor:
    window = {"kernel": kernel, "stride": stride or None, "padding": padding, "dilation": dilation}
    return _batched(c, x, _rank(c), lambda x: c.op("max_pool", x, ceil_mode=ceil_mode, **window))


@aten(_each_rank("max_pool{}_with_indices"))
def max_pool_with_indices(
    c: Lowering,
    x: Tensor,
    kernel: Ints,
    stride: Ints = (),
    padding: Ints = (0,),
    dilation: Ints = (1,),
    ceil_mode: bool = False,
) -> list[Tensor]:
    """An index is the place of a window's largest element in its flattened channel."""
    y, rank = max_pool(c, x, kernel, stride, padding, dilation, ceil_mode), _rank(c)
    settings = [per_axis("window", tuple(each), rank) for each in (kernel, stride or kernel, padding, dilation)]

    def windows(source: Tensor, filling: float) -> Tensor:
        for steps, size, step, pad, gap in zip(y.shape[-rank:], *settings, strict=True):
            after = (steps - 1) * step + (size - 1) * gap + 1 - pad - source.shape[-rank]
            source = unfold(c, c.pad(source, {-rank: (pad, after)}, value=filling), -rank, size, step, gap)
        return c.op("flatten", source, start_axis=-rank)

    seen = windows(c.cast(x, "float64") if not is_float(x.dtype) else x, -math.inf)
    places = windows(c.reshape(c.arange(product(x.shape[-rank:])), x.shape[-rank:]), 0)
    largest = c.op("argmax", seen, keepdims=True)
    return [y, c.squeeze(c.op("gather", c.broadcast(places, seen.shape), largest, axis=-1), -1)]


@aten("max_unpool2d max_unpool3d")
def max_unpool(c: Lowering, x: Tensor, indices: Tensor, sizes: Sequence[Dim], *window: Ints) -> Tensor:
    leading = x.shape[: -len(sizes)]
    flat = [c.op("flatten", each, start_axis=len(leading)) for each in (indices, x)]
    return c.reshape(c.op("scatter", c.full([*leading, product(sizes)], 0), *flat, axis=-1), [*leading, *sizes])


@aten(_each_rank("avg_pool{}"))
def avg_pool(
    c: Lowering,
    x: Tensor,
    kernel: Sequence[Dim],
    stride: Ints = (),
    padding: Ints = (0,),
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor: int | None = None,
) -> Tensor:
    rank = _rank(c)
    if divisor is not None:
        if ceil_mode:
            raise Unsupported("it has both a divisor and ceil_mode")
        return c.mul(
            avg_pool(c, x, kernel, stride, padding), c.div(product([*kernel] * (rank // len(kernel))), divisor)
        )
    if tuple(kernel) == x.shape[-rank:] and not any(padding):  # the whole image, whose size may be symbolic
        return c.reduce("mean", x, list(range(-rank, 0)), keepdims=True)
    window = {"kernel": kernel, "stride": stride or None, "padding": padding, "ceil_mode": ceil_mode}
    return _batched(c, x, rank, lambda x: c.op("avg_pool", x, count_include_pad=count_include_pad, **window))


@aten(_each_rank("adaptive_avg_pool{}", "_adaptive_avg_pool{}", "adaptive_max_pool{}"))
def adaptive_pool(c: Lowering, x: Tensor, sizes: Sequence[Dim]) -> Tensor:
    rank, kind = _rank(c), "max" if "max" in c.name else "avg"
    if all(size == 1 for size in sizes):
        return c.reduce("max" if kind == "max" else "mean", x, list(range(-rank, 0)), keepdims=True)
    old, new = integer_shape(x.shape[-rank:]), integer_shape(tuple(sizes))
    if old and new and not any(a % b for a, b in zip(old, new, strict=True)):
        kernel = [a // b for a, b in zip(old, new, strict=True)]
        return _batched(c, x, rank, lambda x: c.op(f"{kind}_pool", x, kernel=kernel))
    if kind == "avg":
        return c.op("resize", x, shape=[*x.shape[:-rank], *sizes], mode="area")
    for axis, size in enumerate(sizes, len(x.shape) - rank):
        x = c.reduce("max", c.op("take", x, _adaptive_windows(c, x.shape[axis], size), axis=axis), [axis + 1])
    return x


def _adaptive_windows(c: Lowering, old: Dim, new: Dim) -> Tensor:
    """The positions in each window, as rows. A window that is shorter than the longest repeats its last."""
    scaled = c.mul(c.arange(new, rank=2), old)
    first, last = c.div(scaled, new), c.div(c.add(scaled, old - 1), new)
    return c.op("min", c.add(first, c.arange(old // new + 2)), last)


@aten(
    _each_rank("upsample_nearest{}", "_upsample_nearest_exact{}")
    + " upsample_linear1d upsample_bilinear2d upsample_trilinear3d upsample_bicubic2d"
    + " _upsample_bilinear2d_aa _upsample_bicubic2d_aa"
)
def upsample(c: Lowering, x: Tensor, sizes: Sequence[Dim] | None, *rest: Any) -> Tensor:
    """After the sizes come `align_corners`, unless the mode is nearest, and then the scales, listed or not."""
    mode = "nearest" if "nearest" in c.name else "cubic" if "cubic" in c.name else "linear"
    align_corners, given = (False, rest) if mode == "nearest" else (rest[0], rest[1:])
    scales = given[0] if given and isinstance(given[0], list) else given
    space = x.shape[2:]
    if sizes is None:
        sizes = [_scaled(size, scale) for size, scale in zip(space, scales, strict=True)]
    if mode == "nearest" and all(new == old * (new // old) for old, new in zip(space, sizes, strict=True)):
        times = integer_shape(tuple(new // old for old, new in zip(space, sizes, strict=True)))
        if times and all(scale in (None, whole) for scale, whole in zip(scales, times, strict=False)):
            return c.op("upsample", x, scale=times)

    attrs: dict[str, Any] = {"mode": mode, "coordinates": "align_corners" if align_corners else "half_pixel"}
    if mode == "nearest":
        exact = "exact" in c.name
        attrs |= {"rounding": "round_prefer_ceil"} if exact else {"rounding": "floor", "coordinates": "asymmetric"}
    if c.name.endswith("_aa"):
        attrs |= {"antialias": True, "exclude_outside": True, "cubic_coefficient": -0.5}
    if len(scales) == len(space) and None not in scales and not align_corners:
        attrs["scales"] = [1, 1, *scales]
    return c.op("resize", c.cast(x), shape=[*x.shape[:2], *sizes], **attrs)


def _scaled(size: Dim, scale: float) -> Dim:
    scaled = int(size * scale) if isinstance(size, int) else ratio.scaled(size, scale)
    if scaled is None:
        raise Unsupported(f"no formula gives a size times {scale}")
    return scaled


@aten("grid_sampler grid_sampler_2d grid_sampler_3d")
def grid_sampler(c: Lowering, x: Tensor, grid: Tensor, mode: int, padding: int, align_corners: bool) -> Tensor:
    if mode == 2:
        raise Unsupported("it is bicubic")
    attrs = {"mode": ("linear", "nearest")[mode], "padding": ("zeros", "border", "reflection")[padding]}
    return c.op("grid_sample", c.cast(x), grid, align_corners=align_corners, **attrs)


@aten("affine_grid_generator")
def affine_grid(c: Lowering, transform: Tensor, shape: Sequence[Dim], align_corners: bool) -> Tensor:
    batch, _, *space = shape
    coordinates = [c.full(space, 1)]
    for axis, size in enumerate(space):
        line = c.op("linspace", start=-1, end=1, steps=size, dtype=c.dtype)
        line = line if align_corners else c.div(c.mul(line, size - 1), size)
        coordinates.insert(0, c.broadcast(c.unsqueeze(line, *range(1, len(space) - axis)), space))
    points = c.reshape(c.stack(coordinates, -1), [product(space), len(space) + 1])
    return c.reshape(c.op("matmul", points, c.move(transform, [1], [2])), [batch, *space, len(space)])


@aten("im2col")
def im2col(c: Lowering, x: Tensor, kernel: Ints, dilation: Ints, padding: Ints, stride: Ints) -> Tensor:
    x = c.pad(x, {-2: (padding[0], padding[0]), -1: (padding[1], padding[1])})
    for axis in (0, 1):  # each puts its windows last, so the next axis is again the one before last
        x = unfold(c, x, -2, kernel[axis], stride[axis], dilation[axis])
    *batch, channels, rows, columns, _, _ = x.shape
    return c.reshape(c.move(x, [-2, -1], [-4, -3]), [*batch, channels * product(kernel), rows * columns])


@aten("col2im")
def col2im(
    c: Lowering, x: Tensor, sizes: Sequence[Dim], kernel: Ints, dilation: Ints, padding: Ints, stride: Ints
) -> Tensor:
    height, width = (size + 2 * pad for size, pad in zip(sizes, padding, strict=True))
    positions = im2col(c, c.reshape(c.arange(height * width), [1, height, width]), kernel, dilation, (0, 0), stride)
    leading = [*x.shape[:-2], x.shape[-2] // product(kernel)]
    patches = c.reshape(x, [*leading, *positions.shape])
    flat = index_put(c, c.full([*leading, height * width], 0), [*[None] * len(leading), positions], patches, True)
    cropping: dict[int, tuple[Dim, Dim]] = {axis: (-pad, -pad) for axis, pad in zip((-2, -1), padding, strict=True)}
    return c.pad(c.reshape(flat, [*leading, height, width]), cropping)
