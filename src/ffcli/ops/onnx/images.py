"""Operators that resample and rearrange images and signals."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ffcli.ir.dim import product
from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors
from ffcli.ir.op import Op
from ffcli.ir.tensor import TensorType, axis_index, with_size
from ffcli.lazy import Array
from ffcli.ops.onnx.call import (
    Call,
    along_batch,
    equivalent,
    factor_rule,
    kernel,
    shape_rule,
)
from ffcli.ops.onnx.onnxruntime import Unsupported
from ffcli.ops.onnx.operands import declare_operands
from ffcli.ops.onnx.running import by_reference
from ffcli.ops.resampling import GridSample

declare_operands("Col2Im", "x image_shape block_shape")
declare_operands("AffineGrid", "theta shape")
declare_operands("DFT", "x size axis")
declare_operands("STFT", "x steps window size")


@shape_rule("DepthToSpace")
def _depth_to_space(n: Call) -> TensorType:
    (batch, channels, height, width), block = n.shape(), n["blocksize"]
    left = n.sizes.divide(channels, block**2, f"blocks of {block**2} do not divide {channels} channels")
    return n.like([batch, left, height * block, width * block])


@shape_rule("SpaceToDepth")
def _space_to_depth(n: Call) -> TensorType:
    (batch, channels, *space), block = n.shape(), n["blocksize"]
    space = [n.sizes.divide(size, block, f"blocks of {block} do not divide a size of {size}") for size in space]
    return n.like([batch, channels * block**2, *space])


@equivalent("GridSample ms.GridSample")
def _grid_sample(n: Call) -> Op | None:
    """Before opset 20, `linear` was called `bilinear`."""
    mode = n.get("mode", "linear").removeprefix("bi")
    if mode == "cubic" or not is_float(n.dtype()):
        return None
    return GridSample(mode=mode, padding=n.get("padding_mode", "zeros"), align_corners=bool(n.get("align_corners")))


@shape_rule("GridSample ms.GridSample")
def _grid_sample_shape(n: Call) -> TensorType:
    return n.like([*n.shape()[:2], *n.shape(1)[1:-1]])


@factor_rule("DepthToSpace SpaceToDepth GridSample")
def _image_factors(n: Call) -> Factors:
    return along_batch(n, {0: 0, 1: 0}, [(n.rank(), 0)])


@shape_rule("AffineGrid")
def _affine_grid(n: Call) -> TensorType:
    _, _, *space = n.elements(1)
    return n.like([n.shape()[0], *n.filled(space), len(space)])


@shape_rule("Col2Im")
def _col2im(n: Call) -> TensorType:
    batch, columns, _ = n.shape()
    return n.like([batch, columns // product(n.sizes_in(2)), *n.sizes_in(1)])


@shape_rule("ImageDecoder")
def _decode(n: Call) -> TensorType:
    return TensorType(n.filled([None, None, 1 if n.get("pixel_format") == "Grayscale" else 3]), "uint8")


@shape_rule("STFT")
def _stft(n: Call) -> TensorType:
    batch, length = n.shape()[:2]
    frame = n.sizes_in(3)[0] if n.has(3) else n.shape(2)[0] if n.has(2) else length
    frames = (length - frame) // n.sizes_in(1)[0] + 1
    return n.like([batch, frames, frame // 2 + 1 if n.get("onesided", 1) else frame, 2])


@shape_rule("DFT")
def _dft(n: Call) -> TensorType:
    x = n.shape()
    axis = axis_index(n.number(2, "axis", 1 if n.opset < 20 else -2), len(x))
    to_real = n.get("onesided") and n.get("inverse")
    length = n.sizes_in(1)[0] if n.has(1) else 2 * (x[axis] - 1) if to_real else x[axis]
    if n.get("onesided") and not to_real:
        length = length // 2 + 1
    return n.like([*with_size(x, axis, length)[:-1], 1 if to_real else 2])


@kernel("RoiAlign")
def _roi_align_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    if n.opset < 16:
        n = replace(n.changed(coordinate_transformation_mode="output_half_pixel"), opset=16)
    return by_reference(n, arrays)


@kernel("GridSample")
def _grid_sample_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    mode = n.get("mode", "linear").removeprefix("bi")  # the names before opset 20
    if mode == "cubic" and n.get("padding_mode") == "border":
        raise Unsupported("the onnx package's cubic GridSample differs from onnxruntime's at a border")
    return by_reference(replace(n.changed(mode=mode), opset=max(n.opset, 20)), arrays)
