"""Elementwise operators, quantization among them."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from ffcli.ir.dtype import is_float
from ffcli.ir.factors import Factors, spec, words
from ffcli.ir.op import Op, make_op
from ffcli.ir.shards import LocalShards, Region
from ffcli.ir.tensor import TensorType, axis_index, with_size
from ffcli.ir.values import fold
from ffcli.lazy import Array
from ffcli.ops.onnx.call import (
    Call,
    dtype_of,
    equivalent,
    factor_rule,
    kernel,
    known,
    runner,
    shape_rule,
)
from ffcli.ops.onnx.operands import declare_operands, place_of
from ffcli.ops.onnx.running import by_reference
from ffcli.ops.unary import Cast, Clip, Dropout, Gelu

_VARIADIC = {"Sum": "add", "Max": "max", "Min": "min"}

_UNARY = (
    "Acos Acosh Asin Asinh Atan Atanh Cosh Sinh Tan Celu Elu Selu HardSigmoid Mish Shrink Softsign Swish "
    "ThresholdedRelu BitwiseNot Expm1 Log1p Clip ms.QuickGelu ms.QLinearSigmoid ms.QLinearLeakyRelu "
    "Affine ImageScaler ParametricSoftplus Scale ScaledTanh"
)
_BROADCASTING = (
    "Mean Mod PRelu Xor BitShift BitwiseAnd BitwiseOr BitwiseXor GeGLU SwiGLU ms.BiasGelu ms.FastGelu ms.BiasAdd"
)

declare_operands("Add Mul", "left_term right_term")
declare_operands("Sum Max Min BitwiseAnd BitwiseOr BitwiseXor", "left right")
declare_operands("Mod", "x divisor")
declare_operands("BitShift", "x count")
declare_operands("BitwiseNot Shrink", "x")
declare_operands("Where Not", "condition")
declare_operands("And Or Xor", "left_condition right_condition")
declare_operands("Clip", "x lower_bound upper_bound")
declare_operands("Dropout", "x rate training")
declare_operands("PRelu", "x weight")
declare_operands("ms.BiasGelu ms.FastGelu", "x bias")
declare_operands("QuantizeLinear ms.QuantizeLinear", "x y_scale y_zero")
declare_operands("DequantizeLinear ms.DequantizeLinear", "weight+q")
declare_operands("ms.QLinearSigmoid ms.QLinearLeakyRelu", "x+q y_scale y_zero")
declare_operands("ms.QLinearAdd ms.QLinearMul", "left+q right+q y_scale y_zero")
declare_operands("ms.QLinearWhere", "condition left+q right+q y_scale y_zero")


@shape_rule("Identity")
def _identity(n: Call) -> TensorType:
    return n.operand(0)


@equivalent("Sum Max Min")
def _of_two(n: Call) -> Op:
    return make_op("identity" if len(n.operands) == 1 else _VARIADIC[n.type])


@shape_rule("Sum Max Min")
def _of_many(n: Call) -> TensorType:
    op = make_op(_VARIADIC[n.type])
    return reduce(lambda *pair: fold(op, pair, op.infer(n.sizes, pair))[0], n.operands)


@equivalent("Mod")
def _mod(n: Call) -> Op | None:
    """With `fmod` the remainder has the sign of the dividend, which is the same thing where nothing is negative."""
    if n.get("fmod") and not all(n.sizes.at_most(0, x) for index in (0, 1) for x in n.dims(index)):
        return None
    return make_op("mod")


@equivalent("Elu Swish")
def _with_unit_alpha(n: Call) -> Op | None:
    return make_op(n.type) if n.get("alpha", 1) == 1 else None


@equivalent("IsInf")
def _isinf(n: Call) -> Op | None:
    return make_op("isinf") if n.get("detect_negative", 1) and n.get("detect_positive", 1) else None


@equivalent("ms.Gelu ms.FastGelu")
def _gelu(n: Call) -> Op:
    return Gelu(approximate="tanh" if n.type == "FastGelu" else "none")


@equivalent("Clip")
def _clip(n: Call) -> Op:
    return Clip(min=n.number(1, "min"), max=n.number(2, "max"))


@equivalent("Cast CastLike")
def _cast(n: Call) -> Op | None:
    dtype = dtype_of(n["to"]) if n.type == "Cast" else known(n.dtype(1))
    # ONNX parses strings, and saturates on the way to the narrowest floats.
    special = "string" in (dtype, n.dtype()) or dtype.startswith(("float8", "float6_", "float4"))
    return None if special else Cast(dtype=dtype)


@shape_rule("Cast CastLike")
def _cast_shape(n: Call) -> TensorType:
    return TensorType(n.operand(0).shape, dtype_of(n["to"]) if n.type == "Cast" else n.dtype(1))


@equivalent("Dropout")
def _dropout(n: Call) -> Op:
    """Out of training it drops nothing. Before opset 12 there is no way to ask for training, but for opset 6's flag."""
    training = not n.get("is_test", 0) if n.opset < 7 else n.number(2, default=False)
    return Dropout(rate=n.number(1, "ratio", 0.5) if training else 0, seed=n.get("seed", 0))


@shape_rule("Dropout")
def _dropout_shape(n: Call) -> list[TensorType]:
    return [n.like(n.shape()), TensorType(n.shape(), "bool" if n.opset >= 10 else n.dtype())]


@shape_rule(_UNARY)
def _unary(n: Call) -> TensorType:
    return n.like(n.operand(0).shape)


@shape_rule(_BROADCASTING)
def _broadcasting(n: Call) -> TensorType:
    if n.type == "PRelu" and n.opset >= 7:
        return n.like(n.sizes.broadcast_to(n.shape(1), n.shape(), "the slope"))
    return n.like(n.sizes.broadcast(*(n.shape(index) for index in range(len(n.operands)) if n.has(index))))


@shape_rule("ms.QLinearAdd ms.QLinearMul ms.QLinearWhere")
def _quantized_broadcasting(n: Call) -> TensorType:
    left, right = place_of(n, "left"), place_of(n, "right")
    return n.like(n.sizes.broadcast(n.shape(0), n.shape(left), n.shape(right)), left)


@factor_rule(f"{_UNARY} {_BROADCASTING} Sum Max Min IsInf Cast Dropout ms.QLinearAdd ms.QLinearMul ms.QLinearWhere")
def _pointwise_factors(n: Call) -> Factors:
    adds = n.type in ("Sum", "Mean", "BiasAdd") and is_float(n.dtype())
    count = len(n.operands)
    return Factors(spec([["..."]] * count, [["..."]] * 2), linear=[range(count)] if adds else ())


@shape_rule("ms.BiasSplitGelu")
def _gated(n: Call) -> TensorType:
    return n.like(with_size(n.shape(), -1, n.shape()[-1] // 2))


@shape_rule("QuantizeLinear ms.QuantizeLinear")
def _quantize(n: Call) -> TensorType:
    return TensorType(n.operand(0).shape, n.dtype(2) if n.has(2) else dtype_of(n.get("output_dtype") or 2))


@shape_rule("DequantizeLinear ms.DequantizeLinear")
def _dequantize(n: Call) -> TensorType:
    return TensorType(n.operand(0).shape, dtype_of(n["output_dtype"]) if n.get("output_dtype") else n.dtype(1))


@factor_rule("QuantizeLinear DequantizeLinear ms.QuantizeLinear ms.DequantizeLinear")
def _quantization_factors(n: Call) -> Factors:
    """A scale and a zero point are for the whole tensor, for each slice along an axis, or for each block along it."""
    x = words(n.rank(), [n.axis(1)] if n.get("block_size") else ())
    if n.get("block_size"):
        return Factors(spec([x] * 3, [x]))
    shapes = [tensor.shape or () for tensor in n.operands[1:]]
    per_axis = [[x[axis_index(n.get("axis", 1), len(x))]] if s not in ((), (1,)) else ["_"] * len(s) for s in shapes]
    return Factors(spec([x, *per_axis], [x]))


@shape_rule("DynamicQuantizeLinear")
def _quantize_dynamically(n: Call) -> list[TensorType]:
    return [TensorType(n.operand(0).shape, "uint8"), TensorType((), "float32"), TensorType((), "uint8")]


@kernel("QuantizeLinear DequantizeLinear")
def _quantization_numpy(n: Call, arrays: Sequence[Array]) -> Sequence[Array]:
    return by_reference(replace(n, opset=max(n.opset, 19)), arrays)  # the reference starts at 19, which only added


@runner("Dropout")
def _run_dropout(n: Call, at: LocalShards, arrays: Sequence[Array]) -> Sequence[Array]:
    x, (ratio, training) = arrays[0], [*arrays[1:], None, None][:2]
    rate = 0.0 if training is None or not training.item() else 0.5 if ratio is None else float(ratio.item())
    region = at.output if at.outputs and at.output.size == x.shape else Region.whole(x.shape, "")
    mask = at.kept(rate, region)
    return [at.dropout(x, rate, region).astype(x.dtype), mask if n.opset >= 10 else mask.astype(x.dtype)]
