"""Operators that resample and rearrange images and signals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from ffcli.ir import ratio
from ffcli.ir.dim import Dim, Expr, product
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.tensor import Element, Shape, TensorType, axis_index, axis_indices, integer_shape, with_size
from ffcli.ops.onnx.call import Call, along_batch, equivalent, factor_rule, shape_rule
from ffcli.ops.onnx.movement import replaced
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.resampling import GridSample, Resize

declare_operands("Resize", "x region scale sizes")
declare_operands("Upsample", "x scale")
declare_operands("Col2Im", "x image_shape block_shape")
declare_operands("AffineGrid", "theta shape")
declare_operands("DFT", "x size axis")
declare_operands("STFT", "x steps window size")


def _resized_axes(n: Call) -> tuple[int, ...]:
    return axis_indices(n.get("axes", tuple(range(n.rank()))), n.rank())


def _by_sizes(n: Call) -> bool:
    return n.has(3) and n.shape(3) != (0,)


def _scales(n: Call) -> tuple[Any, ...]:
    return n.elements(2 if n.type == "Resize" and n.opset > 10 else 1, "scales")


def _keeping_aspect(n: Call, old: Shape) -> list[Dim | None]:
    before, wanted = integer_shape(old), integer_shape(n.elements(3))
    if before is None or wanted is None:
        return [None] * len(old)
    pick = min if n["keep_aspect_ratio_policy"] == "not_larger" else max
    scale = pick(new / size for new, size in zip(wanted, before, strict=True))
    return [math.floor(size * scale + 0.5) for size in before]


def _new_sizes(n: Call) -> Sequence[Element]:
    """The result's sizes along the resized axes, with None for each that no formula gives."""
    old = tuple(n.shape()[axis] for axis in _resized_axes(n))
    if not _by_sizes(n):
        return [scale and ratio.scaled(size, scale) for size, scale in zip(old, _scales(n), strict=True)]
    return n.elements(3) if _stretches(n) else _keeping_aspect(n, old)


def _stretches(n: Call) -> bool:
    return bool(n.get("keep_aspect_ratio_policy", "stretch") == "stretch")


@equivalent("Resize Upsample")
def resize(n: Call) -> Op | None:
    """Before opset 11, positions were asymmetric, and were rounded down when enlarging but up when shrinking."""
    mode, new = n.get("mode", "nearest"), _new_sizes(n)
    sizes = [size for size in new if isinstance(size, int | Expr)]
    coordinates: Any = n.get("coordinate_transformation_mode", "half_pixel") if n.opset > 10 else "asymmetric"
    if len(sizes) < len(new) or coordinates.startswith("tf_") or not _stretches(n):
        return None
    if mode not in ("nearest", "linear", "cubic") or not (mode == "nearest" or is_float(n.dtype())):
        return None  # integers are rounded as each runtime sees fit

    given = () if _by_sizes(n) else _scales(n)
    if not all(isinstance(scale, int | float) and scale > 0 for scale in given):
        return None
    if mode == "nearest" and n.opset <= 10 and min(given) < 1:
        return None
    if mode == "nearest" and None in map(ratio.to_ratio, given):
        return None  # with a scale such as 0.7, single precision decides which neighbour is the nearest
    scales: Any = None  # whole ones are just the ratios of the sizes
    if not all(float(scale).is_integer() for scale in given):
        scales = replaced((1,) * n.rank(), _resized_axes(n), given)
    return Resize(
        shape=replaced(n.shape(), _resized_axes(n), tuple(sizes)),
        mode=mode,
        coordinates=coordinates,
        rounding=n.get("nearest_mode", "round_prefer_floor") if n.opset > 10 else "floor",
        scales=scales,
        cubic_coefficient=n.get("cubic_coeff_a", -0.75),
        exclude_outside=bool(n.get("exclude_outside")),
        antialias=bool(n.get("antialias")),
    )


@shape_rule("Resize Upsample")
def resize_shape(n: Call) -> TensorType:
    return n.like(replaced(n.shape(), _resized_axes(n), n.filled(_new_sizes(n))))


@factor_rule("Resize Upsample")
def resize_factors(n: Call) -> Factors | None:
    """The axes that keep their sizes split."""
    if n.get("coordinate_transformation_mode") == "tf_crop_and_resize" or not _stretches(n):
        return None
    axes = _resized_axes(n)
    same = [n.shape()[axis] for axis in axes] if _by_sizes(n) else [1] * len(axes)
    asked = n.elements(3) if _by_sizes(n) else _scales(n)
    x = words(n.rank(), [axis for axis, a, b in zip(axes, same, asked, strict=True) if a != b])
    return Factors(spec([x, *(["_"] * len(tensor.shape or ()) for tensor in n.operands[1:])], [x]), linear=[[0]])


@shape_rule("DepthToSpace")
def depth_to_space(n: Call) -> TensorType:
    (batch, channels, height, width), block = n.shape(), n["blocksize"]
    left = n.sizes.divide(channels, block**2, f"blocks of {block**2} do not divide {channels} channels")
    return n.like([batch, left, height * block, width * block])


@shape_rule("SpaceToDepth")
def space_to_depth(n: Call) -> TensorType:
    (batch, channels, *space), block = n.shape(), n["blocksize"]
    space = [n.sizes.divide(size, block, f"blocks of {block} do not divide a size of {size}") for size in space]
    return n.like([batch, channels * block**2, *space])


@equivalent("GridSample ms.GridSample")
def grid_sample(n: Call) -> Op | None:
    """Before opset 20, `linear` was called `bilinear`."""
    mode = n.get("mode", "linear").removeprefix("bi")
    if mode == "cubic" or not is_float(n.dtype()):
        return None
    return GridSample(mode=mode, padding=n.get("padding_mode", "zeros"), align_corners=bool(n.get("align_corners")))


@shape_rule("GridSample ms.GridSample")
def grid_sample_shape(n: Call) -> TensorType:
    return n.like([*n.shape()[:2], *n.shape(1)[1:-1]])


@factor_rule("DepthToSpace SpaceToDepth GridSample")
def image_factors(n: Call) -> Factors:
    return along_batch(n, {0: 0, 1: 0}, [(n.rank(), 0)])


@shape_rule("AffineGrid")
def affine_grid(n: Call) -> TensorType:
    _, _, *space = n.elements(1)
    return n.like([n.shape()[0], *n.filled(space), len(space)])


@shape_rule("Col2Im")
def col2im(n: Call) -> TensorType:
    batch, columns, _ = n.shape()
    return n.like([batch, columns // product(n.sizes_in(2)), *n.sizes_in(1)])


@shape_rule("ImageDecoder")
def decode(n: Call) -> TensorType:
    return TensorType(n.filled([None, None, 1 if n.get("pixel_format") == "Grayscale" else 3]), "uint8")


@shape_rule("STFT")
def stft(n: Call) -> TensorType:
    batch, length = n.shape()[:2]
    frame = n.sizes_in(3)[0] if n.has(3) else n.shape(2)[0] if n.has(2) else length
    frames = (length - frame) // n.sizes_in(1)[0] + 1
    return n.like([batch, frames, frame // 2 + 1 if n.get("onesided", 1) else frame, 2])


@shape_rule("DFT")
def dft(n: Call) -> TensorType:
    x = n.shape()
    axis = axis_index(n.number(2, "axis", 1 if n.opset < 20 else -2), len(x))
    to_real = n.get("onesided") and n.get("inverse")
    length = n.sizes_in(1)[0] if n.has(1) else 2 * (x[axis] - 1) if to_real else x[axis]
    if n.get("onesided") and not to_real:
        length = length // 2 + 1
    return n.like([*with_size(x, axis, length)[:-1], 1 if to_real else 2])
