"""Arithmetic, comparisons, activations and conversions."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ffcli.formats.pytorch.aten.table import always, aten
from ffcli.formats.pytorch.lowering import Lowering, Operand, Unsupported, promoted
from ffcli.formats.pytorch.program import Instruction, TensorMeta
from ffcli.ir.dtype import is_float
from ffcli.ir.tensor import Tensor
from ffcli.ops.complex import PARTS

_SAME = "neg sign reciprocal sqrt rsqrt exp log sin cos tan asin acos atan log1p expm1 erf relu sigmoid tanh silu"
# fmt: off
_UNARY = {
    **{name: name for name in _SAME.split()},
    "negative": "neg", "sgn": "sign", "arcsin": "asin", "arccos": "acos", "arctan": "atan", "hardswish": "hard_swish",
    "special_erf": "erf", "special_expit": "sigmoid", "special_expm1": "expm1", "special_log1p": "log1p",
}
_BINARY = {
    "mul": "mul", "multiply": "mul", "true_divide": "div", "remainder": "mod", "pow": "pow", "float_power": "pow",
    "maximum": "max", "minimum": "min", "max": "max", "min": "min", "atan2": "atan2", "arctan2": "atan2",
}
_COMPARISONS = {
    "eq": "equal", "lt": "less", "le": "less_equal", "gt": "greater", "ge": "greater_equal",
    "less": "less", "less_equal": "less_equal", "greater": "greater", "greater_equal": "greater_equal",
}
# fmt: on

_SELU_SCALE, _SELU_ALPHA = 1.0507009873554805, 1.6732632423543772

#: Functions of one tensor that are short formulas in others.
_FORMULAS: dict[str, Callable[[Lowering, Tensor], Tensor]] = {
    "square": lambda c, x: c.binary("pow", x, 2),
    "log2": lambda c, x: c.div(c.op("log", x), math.log(2)),
    "log10": lambda c, x: c.div(c.op("log", x), math.log(10)),
    "exp2": lambda c, x: c.op("exp", c.mul(x, math.log(2))),
    "erfc": lambda c, x: c.sub(1, c.op("erf", x)),
    "sinh": lambda c, x: c.div(c.sub(c.op("expm1", x), c.op("expm1", c.op("neg", x))), 2),
    "cosh": lambda c, x: c.div(c.add(c.op("exp", x), c.op("exp", c.op("neg", x))), 2),
    "asinh": lambda c, x: c.mul(c.op("sign", x), _log_of_root(c, c.op("abs", x), 1)),
    "acosh": lambda c, x: _log_of_root(c, x, -1),
    "atanh": lambda c, x: c.div(c.sub(c.op("log1p", x), c.op("log1p", c.op("neg", x))), 2),
    "frac": lambda c, x: c.sub(x, _truncated(c, x)),
    "deg2rad": lambda c, x: c.mul(x, math.pi / 180),
    "rad2deg": lambda c, x: c.mul(x, 180 / math.pi),
    "relu6": lambda c, x: c.op("clip", x, min=0, max=6),
    "hardsigmoid": lambda c, x: c.div(c.op("clip", c.add(x, 3), min=0, max=6), 6),
    "mish": lambda c, x: c.mul(x, c.op("tanh", c.op("softplus", x))),
    "log_sigmoid": lambda c, x: c.op("neg", c.op("softplus", c.op("neg", x))),
    "sinc": lambda c, x: c.where(c.binary("equal", x, 0), 1, c.div(c.op("sin", y := c.mul(x, math.pi)), y)),
}
_FORMULAS |= {f"arc{name}": _FORMULAS[f"a{name}"] for name in ("sinh", "cosh", "tanh")}


def _log_of_root(c: Lowering, x: Tensor, shift: int) -> Tensor:
    return c.op("log", c.add(x, c.op("sqrt", c.add(c.mul(x, x), shift))))


def _truncated(c: Lowering, x: Tensor) -> Tensor:
    return c.mul(c.op("sign", x), c.op("floor", c.op("abs", x)))


def _pair(c: Lowering, a: Operand, b: Operand, dtype: str | None = None) -> tuple[Operand, Operand]:
    """Two operands with the tensors among them converted, by default to the result's type."""
    if not isinstance(a, Tensor) and not isinstance(b, Tensor):
        return c.cast(a, dtype), b
    first, second = (c.cast(x, dtype) if isinstance(x, Tensor) else x for x in (a, b))
    return first, second


def if_unchanged(instruction: Instruction, operand: TensorMeta, result: TensorMeta) -> bool:
    """A conversion returns its operand if that is already as asked, unless it is told to copy."""
    flags = [argument for argument in instruction.arguments if isinstance(argument, bool)]  # non_blocking, copy
    if flags[1:] == [True] or instruction.keywords.get("copy"):
        return False
    return (operand.dtype, operand.strides, operand.device) == (result.dtype, result.strides, result.device)


def if_inactive(instruction: Instruction, operand: TensorMeta, result: TensorMeta) -> bool:
    """Dropout returns its operand if it drops nothing."""
    return not all(instruction.arguments[1:])


# Conversions


@aten("clone lift_fresh lift_fresh_copy _to_copy item _local_scalar_dense positive")
def copied(c: Lowering, x: Operand, *options: Any, non_blocking: bool = False) -> Tensor:
    if isinstance(x, Tensor) and x.dtype in PARTS and c.dtype not in PARTS:
        x = c.op("real", x)
    return c.cast(x)


@aten("to type_as contiguous resolve_conj resolve_neg", view=if_unchanged)
def converted(c: Lowering, x: Tensor, *options: Any, **flags: Any) -> Tensor:
    return copied(c, x)


@aten("detach", view=always)
def detach(c: Lowering, x: Tensor) -> Tensor:
    return c.detach(x)


@aten("alias requires_grad", view=always)
def alias(c: Lowering, x: Tensor, requires_grad: bool = True) -> Tensor:
    return x


@aten("copy fill")
def copy(c: Lowering, x: Tensor, source: Operand, non_blocking: bool = False) -> Tensor:
    return c.full(x.shape, source)


# Functions of one tensor


@aten(" ".join(_UNARY))
def unary(c: Lowering, x: Operand) -> Tensor:
    return c.op(_UNARY[c.name], c.cast(x))


@aten(" ".join(_FORMULAS))
def formula(c: Lowering, x: Tensor) -> Tensor:
    return _FORMULAS[c.name](c, c.cast(x))


@aten("abs absolute")
def absolute(c: Lowering, x: Tensor) -> Tensor:
    return hypot(c, c.op("real", x), c.op("imag", x)) if x.dtype in PARTS else c.op("abs", x)


@aten("floor ceil round trunc fix")
def rounded(c: Lowering, x: Tensor, decimals: int = 0) -> Tensor:
    if not is_float(x.dtype):
        return x
    if c.name in ("trunc", "fix"):
        return c.cast(_truncated(c, x))
    return c.cast(c.div(c.op(c.name, c.mul(x, 10**decimals)), 10**decimals))


@aten("logit special_logit")
def logit(c: Lowering, x: Tensor, eps: float | None = None) -> Tensor:
    x = c.cast(x) if eps is None else c.op("clip", c.cast(x), min=eps, max=1 - eps)
    return c.op("log", c.div(x, c.sub(1, x)))


@aten("isnan isinf")
def is_special(c: Lowering, x: Tensor) -> Tensor:
    return c.op(c.name, x) if is_float(x.dtype) else c.full(x.shape, False)


@aten("isfinite")
def isfinite(c: Lowering, x: Tensor) -> Tensor:
    return c.binary("less", c.op("abs", x), math.inf) if is_float(x.dtype) else c.full(x.shape, True)


@aten("isposinf isneginf")
def is_one_infinity(c: Lowering, x: Tensor) -> Tensor:
    return compare(c, x, math.inf if c.name == "isposinf" else -math.inf, "eq")


@aten("nan_to_num")
def nan_to_num(c: Lowering, x: Tensor, nan: Any = None, posinf: Any = None, neginf: Any = None) -> Tensor:
    return c.op("nan_to_num", x, nan=nan or 0.0, posinf=posinf, neginf=neginf)


# Activations


@aten("gelu")
def gelu(c: Lowering, x: Tensor, approximate: str = "none") -> Tensor:
    return c.op("gelu", x, approximate=approximate)


@aten("leaky_relu")
def leaky_relu(c: Lowering, x: Tensor, negative_slope: float = 0.01) -> Tensor:
    return c.op("leaky_relu", x, negative_slope=negative_slope)


@aten("rrelu")
def rrelu(c: Lowering, x: Tensor, low: float = 1 / 8, high: float = 1 / 3, training: bool = False) -> Tensor:
    if training:
        raise Unsupported("its slopes are random in training")
    return leaky_relu(c, x, (low + high) / 2)


@aten("prelu")
def prelu(c: Lowering, x: Tensor, slope: Tensor) -> Tensor:
    shape = [-1, *[1] * (len(x.shape) - 2)] if x.shape else []
    x = c.cast(x)
    return c.where(c.binary("greater", x, 0), x, c.mul(x, c.reshape(c.cast(slope), shape)))


@aten("elu")
def elu(c: Lowering, x: Tensor, alpha: float = 1, scale: float = 1, input_scale: float = 1) -> Tensor:
    if alpha == input_scale == 1:
        return c.mul(c.op("elu", x), scale)
    below = c.op("expm1", c.mul(c.op("clip", x, max=0), input_scale))
    return c.mul(c.add(c.op("relu", x), c.mul(below, alpha)), scale)


@aten("selu")
def selu(c: Lowering, x: Tensor) -> Tensor:
    return elu(c, x, _SELU_ALPHA, _SELU_SCALE)


@aten("celu")
def celu(c: Lowering, x: Tensor, alpha: float = 1) -> Tensor:
    return elu(c, x, alpha, 1, 1 / alpha)


@aten("softplus")
def softplus(c: Lowering, x: Tensor, beta: float = 1, threshold: float = 20) -> Tensor:
    x = c.cast(x)
    scaled = c.mul(x, beta)
    y = c.div(c.op("softplus", scaled), beta)
    return y if threshold >= 20 else c.where(c.binary("greater", scaled, threshold), x, y)  # past 20 they are equal


@aten("hardtanh")
def hardtanh(c: Lowering, x: Tensor, low: float = -1, high: float = 1) -> Tensor:
    return clamp(c, x, low, high)


@aten("threshold")
def threshold(c: Lowering, x: Tensor, limit: float, value: float) -> Tensor:
    return c.where(c.binary("less_equal", x, limit), value, x)


@aten("hardshrink")
def hardshrink(c: Lowering, x: Tensor, limit: float = 0.5) -> Tensor:
    return c.where(c.binary("less_equal", c.op("abs", x), limit), 0, x)


@aten("softshrink")
def softshrink(c: Lowering, x: Tensor, limit: float = 0.5) -> Tensor:
    return c.sub(x, clamp(c, x, -limit, limit))


@aten("glu")
def glu(c: Lowering, x: Tensor, dim: int = -1) -> Tensor:
    value, gate = c.outputs("split", x, sizes=[x.shape[dim] // 2] * 2, axis=dim)
    return c.mul(value, c.op("sigmoid", gate))


@aten("native_dropout")
@aten("dropout", view=if_inactive)
def dropout(c: Lowering, x: Tensor, rate: float, train: bool | None) -> Tensor:
    return c.op("dropout", x, rate=rate) if rate and train is not False else x


@aten("feature_dropout")
def feature_dropout(c: Lowering, x: Tensor, rate: float, train: bool) -> Tensor:
    if not (rate and train):
        return x
    channels = c.full([*x.shape[:2], *[1] * (len(x.shape) - 2)], 1)
    return c.mul(x, c.op("dropout", channels, rate=rate))


@aten("alpha_dropout feature_alpha_dropout")
def alpha_dropout(c: Lowering, x: Tensor, rate: float, train: bool) -> Tensor:
    if rate and train:
        raise Unsupported("it is random in training")
    return x


# Functions of several


@aten("add sub subtract")
def add_or_subtract(c: Lowering, a: Operand, b: Operand, scale: Operand = 1, alpha: Operand = 1) -> Tensor:
    """`alpha` is a keyword where `b` is a tensor, and the third argument where it is a number."""
    a, b = _pair(c, a, b)
    for factor in (scale, alpha):
        b = b if factor == 1 else c.mul(c.cast(b), factor)
    if c.dtype == "bool":
        return c.binary("logical_or", a, b)
    return c.add(a, b) if c.name == "add" else c.sub(a, b)


@aten("rsub")
def rsub(c: Lowering, a: Tensor, b: Operand, scale: Operand = 1, alpha: Operand = 1) -> Tensor:
    return add_or_subtract(c, b, a, scale, alpha)


@aten("mul multiply true_divide remainder pow float_power maximum minimum max.other min.other atan2 arctan2")
def binary(c: Lowering, a: Operand, b: Operand) -> Tensor:
    op = _BINARY[c.name]
    if c.dtype == "bool":
        op = "logical_or" if op == "max" else "logical_and"
    return c.binary(op, *_pair(c, a, b))


@aten("div divide")
def divide(c: Lowering, a: Operand, b: Operand, rounding_mode: str | None = None) -> Tensor:
    a, b = _pair(c, a, b)
    if rounding_mode == "floor" and not is_float(c.dtype):
        return c.div(c.sub(a, c.binary("mod", a, b)), b)  # ours rounds integers towards zero
    quotient = c.div(a, b)
    if rounding_mode is None or not is_float(c.dtype):
        return quotient
    return c.op("floor", quotient) if rounding_mode == "floor" else _truncated(c, quotient)


@aten("floor_divide")
def floor_divide(c: Lowering, a: Operand, b: Operand) -> Tensor:
    return divide(c, a, b, "floor")


@aten("fmod")
def fmod(c: Lowering, a: Operand, b: Operand) -> Tensor:
    a, b = _pair(c, a, b)
    return c.sub(a, c.mul(divide(c, a, b, "trunc"), b))


@aten("fmax fmin")
def extreme_number(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    a, b = c.cast(a), c.cast(b)
    y = c.op(c.name[1:], a, b)
    return c.where(c.op("isnan", a), b, c.where(c.op("isnan", b), a, y)) if is_float(c.dtype) else y


@aten("signbit")
def signbit(c: Lowering, x: Tensor) -> Tensor:
    if not is_float(x.dtype):
        return c.binary("less", x, 0)
    return c.binary("less", c.add(x, c.op("reciprocal", x)), 0)  # which tells -0.0 from 0.0


@aten("copysign")
def copysign(c: Lowering, x: Tensor, sign: Operand) -> Tensor:
    magnitude = c.op("abs", c.cast(x))
    return c.where(signbit(c, c.cast(sign)), c.op("neg", magnitude), magnitude)


@aten("heaviside")
def heaviside(c: Lowering, x: Tensor, at_zero: Tensor) -> Tensor:
    return c.where(c.binary("equal", x, 0), at_zero, c.binary("greater", x, 0))


@aten("ldexp")
def ldexp(c: Lowering, x: Tensor, exponent: Tensor) -> Tensor:
    return c.mul(c.cast(x), c.binary("pow", 2, c.cast(exponent)))


@aten("hypot")
def hypot(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    return c.op("sqrt", c.add(c.binary("pow", c.cast(a), 2), c.binary("pow", c.cast(b), 2)))


@aten("logaddexp")
def logaddexp(c: Lowering, a: Tensor, b: Tensor) -> Tensor:
    a, b = c.cast(a), c.cast(b)
    gap = c.where(c.op("equal", a, b), 0, c.op("abs", c.sub(a, b)))  # two infinities have no difference
    return c.add(c.op("max", a, b), c.op("softplus", c.op("neg", gap)))


@aten("xlogy special_xlogy")
def xlogy(c: Lowering, a: Operand, b: Operand) -> Tensor:
    a = c.cast(a)
    return c.where(c.binary("equal", a, 0), 0, c.mul(a, c.op("log", c.cast(b))))


@aten("addcmul addcdiv")
def add_combined(c: Lowering, x: Tensor, a: Tensor, b: Tensor, value: Operand = 1) -> Tensor:
    return c.add(c.cast(x), c.mul(c.binary(c.name.removeprefix("addc"), c.cast(a), c.cast(b)), value))


@aten("lerp")
def lerp(c: Lowering, start: Tensor, end: Tensor, weight: Operand) -> Tensor:
    start = c.cast(start)
    return c.add(start, c.mul(*_pair(c, c.sub(c.cast(end), start), weight)))


@aten("clamp clip clamp_min")
def clamp(c: Lowering, x: Tensor, low: Operand | None = None, high: Operand | None = None) -> Tensor:
    x = c.cast(x)
    if isinstance(low, int | float | None) and isinstance(high, int | float | None):
        return c.op("clip", x, min=low, max=high)
    x = x if low is None else c.op("max", x, c.cast(low))
    return x if high is None else c.op("min", x, c.cast(high))


@aten("clamp_max")
def clamp_max(c: Lowering, x: Tensor, high: Operand) -> Tensor:
    return clamp(c, x, None, high)


@aten("where")
def where(c: Lowering, condition: Tensor, a: Operand, b: Operand) -> Tensor:
    return c.where(condition, a, b)


@aten("masked_fill")
def masked_fill(c: Lowering, x: Tensor, mask: Tensor, value: Operand) -> Tensor:
    return c.where(mask, value, x)


# Truth values and bits


@aten(" ".join(_COMPARISONS))
def compare(c: Lowering, a: Operand, b: Operand, name: str | None = None) -> Tensor:
    return c.cast(c.binary(_COMPARISONS[name or c.name], *_pair(c, a, b, promoted(a, b))))


@aten("ne not_equal")
def not_equal(c: Lowering, a: Operand, b: Operand) -> Tensor:
    return logical_not(c, compare(c, a, b, "eq"))


@aten("isclose")
def isclose(c: Lowering, a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8) -> Tensor:
    margin = c.add(c.mul(c.op("abs", b), rtol), atol)
    return c.op("logical_or", c.op("equal", a, b), c.op("less_equal", c.op("abs", c.sub(a, b)), margin))


@aten("isin.Tensor_Tensor")
def isin(c: Lowering, x: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    found = c.reduce("max", compare(c, c.unsqueeze(x, -1), c.reshape(members, [-1]), "eq"), [-1])
    return c.op("logical_not", found) if invert else found


@aten("logical_not")
def logical_not(c: Lowering, x: Tensor) -> Tensor:
    return c.cast(c.op("logical_not", x))


@aten("logical_and logical_or logical_xor")
def logical(c: Lowering, a: Operand, b: Operand) -> Tensor:
    a, b = c.cast(a, "bool"), c.cast(b, "bool")
    return not_equal(c, a, b) if c.name == "logical_xor" else c.cast(c.op(c.name, a, b))


@aten("bitwise_and bitwise_or bitwise_xor __and__ __or__ __xor__")
def bitwise(c: Lowering, a: Operand, b: Operand) -> Tensor:
    kind = c.name.strip("_").removeprefix("bitwise_")
    if c.dtype != "bool":
        return c.op(f"bitwise_{kind}", c.cast(a), c.cast(b))
    return not_equal(c, a, b) if kind == "xor" else c.op(f"logical_{kind}", c.cast(a), c.cast(b))


@aten("bitwise_not")
def bitwise_not(c: Lowering, x: Tensor) -> Tensor:
    return c.op("logical_not", x) if c.dtype == "bool" else c.sub(255 if c.dtype == "uint8" else -1, x)


@aten("bitwise_left_shift bitwise_right_shift __lshift__ __rshift__")
def shift(c: Lowering, x: Operand, bits: Operand) -> Tensor:
    factor = c.binary("pow", 2, c.cast(bits))
    return c.mul(c.cast(x), factor) if c.name in ("bitwise_left_shift", "__lshift__") else floor_divide(c, x, factor)
