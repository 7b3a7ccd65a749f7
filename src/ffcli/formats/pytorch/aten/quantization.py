"""Affine quantization: simulated in training, and as the integer tensors of a converted program."""

from __future__ import annotations

from typing import Any

from ffcli.formats.pytorch.aten.table import aten
from ffcli.formats.pytorch.lowering import Lowering, Operand
from ffcli.ir.tensor import Tensor, axis_index


def _along(c: Lowering, x: Tensor, axis: int, *parameters: Tensor | None) -> list[Any]:
    """A scale and a zero point for each channel, shaped to broadcast. One that is absent is 0."""
    shape = [-1, *[1] * (len(x.shape) - axis_index(axis, len(x.shape)) - 1)]
    return [0 if parameter is None else c.reshape(parameter, shape) for parameter in parameters]


def _codes(c: Lowering, x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    steps = c.mul(x, c.op("reciprocal", c.cast(scale, x.dtype)))
    rounded = c.add(steps, c.detach(c.sub(c.op("round", steps), steps)))  # the gradient passes straight through
    return c.op("clip", c.add(rounded, zero_point), min=low, max=high)


@aten("fake_quantize_per_tensor_affine")
def simulate(c: Lowering, x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int) -> Tensor:
    if not isinstance(scale, Tensor):
        return c.op(c.name, x, scale=scale, zero_point=zero_point, quant_min=low, quant_max=high)
    return dequantize(c, _codes(c, x, scale, zero_point, low, high), scale, zero_point)


@aten("quantized_decomposed::quantize_per_tensor")
def quantize(c: Lowering, x: Tensor, scale: Operand, zero_point: Operand, low: int, high: int, dtype: Any) -> Tensor:
    return c.cast(_codes(c, c.detach(x), scale, zero_point, low, high))


@aten("quantized_decomposed::quantize_per_channel")
def quantize_channels(c: Lowering, x: Tensor, scale: Tensor, zero_point: Tensor, axis: int, *rest: Any) -> Tensor:
    return quantize(c, x, *_along(c, x, axis, scale, zero_point), *rest)


@aten("quantized_decomposed::dequantize_per_tensor")
def dequantize(
    c: Lowering, x: Tensor, scale: Operand, zero_point: Operand, *rest: Any, out_dtype: Any = None
) -> Tensor:
    return c.mul(c.sub(c.cast(x), zero_point), scale)


@aten("quantized_decomposed::dequantize_per_channel")
def dequantize_channels(
    c: Lowering, x: Tensor, scale: Tensor, zero_point: Any, axis: int, *rest: Any, **types: Any
) -> Tensor:
    return dequantize(c, x, *_along(c, x, axis, scale, zero_point))
