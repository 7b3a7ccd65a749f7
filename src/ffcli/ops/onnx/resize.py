"""Resize, and Upsample, which it replaced in opset 10."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from ffcli.errors import CannotRun
from ffcli.ir import ratio
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.tensor import Element, Shape, TensorType, axis_indices, integer_shape
from ffcli.lazy import Array, np, torch
from ffcli.ops.onnx.call import (
    Call,
    equivalent,
    factor_rule,
    kernel,
    runner,
    shape_rule,
    torch_kernel,
)
from ffcli.ops.onnx.movement import replaced
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.onnx.running import by_libraries, by_reference, optional, output_shape, run
from ffcli.ops.resampling import Resize

declare_operands("Resize", "x region scale sizes")
declare_operands("Upsample", "x scale")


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
def _resize(n: Call) -> Op | None:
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
def _resize_shape(n: Call) -> TensorType:
    return n.like(replaced(n.shape(), _resized_axes(n), n.filled(_new_sizes(n))))


@factor_rule("Resize Upsample")
def _resize_factors(n: Call) -> Factors | None:
    """The axes that keep their sizes split."""
    if n.get("coordinate_transformation_mode") == "tf_crop_and_resize" or not _stretches(n):
        return None
    axes = _resized_axes(n)
    same = [n.shape()[axis] for axis in axes] if _by_sizes(n) else [1] * len(axes)
    asked = n.elements(3) if _by_sizes(n) else _scales(n)
    x = words(n.rank(), [axis for axis, a, b in zip(axes, same, asked, strict=True) if a != b])
    return Factors(spec([x, *(["_"] * len(tensor.shape or ()) for tensor in n.operands[1:])], [x]), linear=[[0]])


@runner("Resize")
def _run_resize(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    """A Resize is given the sizes of its whole output, but a device makes only its own shard of that."""
    local = _with_local_sizes(n, at, arrays)
    return by_libraries(n, arrays) if local is arrays else run(n, local)


def _with_local_sizes(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    if optional(arrays, 3) is None or not at.outputs or at.output.size == at.output.logical:
        return arrays
    return [*arrays[:3], np.take(at.output.size, n.get("axes", range(len(at.output.size))))]


@kernel("Resize Upsample")
def _resize_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    if n.get("antialias"):
        return by_reference(n, arrays)
    x = arrays[0]
    y = x if n.get("mode", "nearest") == "nearest" else x.astype(float)
    samplings = list(_samplings(n, x.shape, output_shape(n), arrays))
    for axis, taps, weights, _ in samplings:
        picked = [np.take(y, tap, axis) for tap in taps]
        y = picked[0] if weights is None else sum(p * weight for p, weight in zip(picked, weights, strict=True))
    for sampling in samplings:
        if sampling.outside is not None:
            y = np.where(sampling.outside, n.get("extrapolation_value", 0.0), y)
    return [y.astype(x.dtype)]


@torch_kernel("Resize Upsample")
def _resize_pytorch(n: Call, at: LocalShards, x: Array, *settings: Array) -> Array:
    if n.get("antialias"):
        raise CannotRun("the ONNX operator Resize has no gradient here with antialias", hint="use --backend numpy")
    arrays = [None, *(None if setting is None else np.array(setting.tolist()) for setting in settings)]
    samplings = list(_samplings(n, tuple(x.shape), at.output.size, _with_local_sizes(n, at, arrays)))
    for axis, taps, weights, _ in samplings:
        picked = [x.index_select(axis, torch.tensor(tap)) for tap in taps]
        x = picked[0] if weights is None else sum(p * x.new_tensor(w) for p, w in zip(picked, weights, strict=True))
    for sampling in samplings:
        if sampling.outside is not None:
            x = x.masked_fill(torch.tensor(sampling.outside), n.get("extrapolation_value", 0.0))
    return x


class _Sampling(NamedTuple):
    """How the output's positions along one axis are read from the input's."""

    axis: int
    #: For each neighbour that goes into a position, its index in the input. `nearest` has one neighbour.
    taps: Array
    #: The neighbours' weights, shaped to broadcast against the tensor. None for `nearest`.
    weights: Array
    #: Which positions lie outside a cropped input, shaped alike. None unless it is cropped.
    outside: Array


def _samplings(n: Call, old: Sequence[int], new: Sequence[int], arrays: Sequence[Array]) -> Iterator[_Sampling]:
    """A resize is separable, so it is done an axis at a time. Coordinates are in float32, which decides their ties."""
    axes = [axis % len(old) for axis in n.get("axes") or range(len(old))]
    roi = optional(arrays, 1)
    if n.type == "Upsample" or n.opset < 11:
        roi, scales = None, n.get("scales") or arrays[1]
        n = n.changed(coordinate_transformation_mode="asymmetric", nearest_mode="by scale")
    elif (sizes := optional(arrays, 3)) is None:
        scales = arrays[2]
    else:
        scales = sizes.astype(np.float32) / np.take(old, axes).astype(np.float32)
        if not _stretches(n):
            scales[:] = scales.min() if n["keep_aspect_ratio_policy"] == "not_larger" else scales.max()
    cropping = n.get("coordinate_transformation_mode") == "tf_crop_and_resize"
    if tuple(old) == tuple(new) and not cropping:
        return
    for place, axis in enumerate(axes):
        scale, last = np.float32(scales[place]), old[axis] - 1
        if scale == 1 and not cropping:
            continue
        span = (0, 1) if roi is None else (roi[place], roi[place + len(axes)])
        at = _coordinates(n, old[axis], new[axis], scale, np.array(span, np.float32))
        taps, weights = _neighbours(n, at, last, scale)
        shape = (new[axis], *[1] * (len(old) - 1 - axis))
        yield _Sampling(
            axis,
            np.clip(taps, 0, last).astype(int),
            None if weights is None else weights.reshape(len(taps), *shape),
            ((at < 0) | (at > last)).reshape(shape) if cropping else None,
        )


def _coordinates(n: Call, old: int, new: int, scale: Array, span: Array) -> Array:
    """Where each output position lies in the input."""
    at, last = np.arange(new, dtype=np.float32), max(new - 1, 1)
    match n.get("coordinate_transformation_mode", "half_pixel"):
        case "asymmetric":
            return at / scale
        case "align_corners":
            return at * (old - 1) / last
        case "tf_half_pixel_for_nn":
            return (at + 0.5) / scale
        case "tf_crop_and_resize":
            if new == 1:
                return at + span.mean() * (old - 1)
            return span[0] * (old - 1) + at * (span[1] - span[0]) * (old - 1) / last
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (scale * old)) + (at + 0.5) / scale - 0.5
        case "pytorch_half_pixel" if new == 1:
            return at
    return (at + 0.5) / scale - 0.5


def _neighbours(n: Call, at: Array, last: int, scale: Array) -> tuple[Array, Array]:
    """The input positions that go into each of the coordinates `at`, and their weights."""
    mode = n.get("mode", "nearest")
    if mode == "nearest":
        picks = {"floor": np.floor(at), "ceil": np.ceil(at), "round_prefer_floor": np.ceil(at - 0.5)}
        picks |= {"round_prefer_ceil": np.floor(at + 0.5), "by scale": picks["ceil" if scale < 1 else "floor"]}
        return picks[n.get("nearest_mode", "round_prefer_floor")][None], None
    taps = np.floor(at).astype(int) + np.array([-1, 0, 1, 2] if mode == "cubic" else [0, 1])[:, None]
    d = np.abs(taps - at)
    if mode != "cubic":
        return taps, 1 - d
    a = n.get("cubic_coeff_a", -0.75)  # of Keys' cubic convolution
    weights = np.where(d <= 1, ((a + 2) * d - (a + 3)) * d * d + 1, a * (((d - 5) * d + 8) * d - 4))
    if n.get("exclude_outside"):
        weights = np.where((taps < 0) | (taps > last), 0, weights)
        weights /= weights.sum(0)
    return taps, weights
