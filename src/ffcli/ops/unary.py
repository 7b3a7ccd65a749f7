"""Elementwise operators of one tensor."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import model_validator

from ffcli.ir import ratio
from ffcli.ir.dtype import is_float, numpy_dtype
from ffcli.ir.factors import Factors
from ffcli.ir.fields import ANY_CASE, DType, Finite, Integer, Positive, Probability, Real, Scalar
from ffcli.ir.op import make_op
from ffcli.ir.ratio import Ratio
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Element, TensorType
from ffcli.lazy import Array, F, np, torch
from ffcli.ops import on_sizes
from ffcli.ops.on_sizes import on_numbers, on_whole_numbers, plainly
from ffcli.ops.pointwise import Pointwise, row


class WithScalar(Pointwise):
    """The base of the elementwise operators whose second operand is an attribute."""

    rounds = True

    value: Scalar


def _erf(x: Array) -> Array:
    return np.fromiter(map(math.erf, np.ravel(x).tolist()), float, np.size(x)).reshape(np.shape(x))


def _sigmoid(x: Array) -> Array:
    return np.exp(-np.logaddexp(0, -x))


def _same(x: Array) -> Array:
    return x


def _rounding(way: Callable[[Ratio], Any]) -> dict[str, Any]:
    return {"saves": "nothing", "on_floats": lambda sizes, x: way(x) if isinstance(x, Ratio) else x}


_KEEPS: dict[str, Any] = {"on_integers": plainly(_same), "on_floats": plainly(_same)}
_PASSES: dict[str, Any] = {"linear": [[0]], "saves": "nothing", "view": True, **_KEEPS}
_OUTPUT: dict[str, Any] = {"saves": "output"}
_TEST: dict[str, Any] = {"saves": "nothing", "predicate": True}
_SHIFT: dict[str, Any] = {"saves": "nothing"}
_SCALE: dict[str, Any] = {"saves": "nothing", "linear": [[0]]}

# fmt: off
row(Pointwise, "identity", "The input itself.", _same, _same, **_PASSES)
row(Pointwise, "noop", "The input itself; FlexFlow tells this from `identity`.", _same, _same, **_PASSES)
row(Pointwise, "neg", "-x", operator.neg, operator.neg, on_integers=plainly(operator.neg),
    on_floats=plainly(ratio.negate), **_SCALE)
row(Pointwise, "abs", "The absolute value.", abs, abs, **on_numbers(lambda sizes, x: sizes.maximum(x, -x)))
row(Pointwise, "sign", "-1, 0 or 1.", lambda x: (x > 0) * 1 - (x < 0), lambda x: x.sign(), **_SHIFT,
    **on_numbers(on_sizes.sign))
row(Pointwise, "reciprocal", "1 / x", lambda x: 1 / x, lambda x: x.reciprocal(), **_OUTPUT)
row(Pointwise, "sqrt", "The square root.", lambda x: np.sqrt(x), lambda x: x.sqrt(), **_OUTPUT)
row(Pointwise, "rsqrt", "1 / sqrt(x)", lambda x: 1 / np.sqrt(x), lambda x: x.rsqrt(), **_OUTPUT)
row(Pointwise, "exp", "e to the x.", lambda x: np.exp(x), lambda x: x.exp(), **_OUTPUT)
row(Pointwise, "log", "The natural logarithm.", lambda x: np.log(x), lambda x: x.log())
row(Pointwise, "sin", "The sine.", lambda x: np.sin(x), lambda x: x.sin())
row(Pointwise, "cos", "The cosine.", lambda x: np.cos(x), lambda x: x.cos())
row(Pointwise, "erf", "The error function.", _erf, lambda x: x.erf())
row(Pointwise, "floor", "Rounds down.", lambda x: np.floor(x), lambda x: x.floor(), **_rounding(Ratio.floor))
row(Pointwise, "ceil", "Rounds up.", lambda x: np.ceil(x), lambda x: x.ceil(), **_rounding(Ratio.ceil))
row(Pointwise, "round", "Rounds, with halves to even.", lambda x: np.round(x), lambda x: x.round(),
    **_rounding(lambda x: None))
row(Pointwise, "relu", "max(x, 0)", lambda x: np.maximum(x, 0), lambda x: x.relu(), **_OUTPUT,
    **on_numbers(lambda sizes, x: sizes.maximum(x, 0)))
row(Pointwise, "sigmoid", "1 / (1 + exp(-x))", _sigmoid, lambda x: x.sigmoid(), **_OUTPUT)
row(Pointwise, "tanh", "The hyperbolic tangent.", lambda x: np.tanh(x), lambda x: x.tanh(), **_OUTPUT)
row(Pointwise, "silu", "x * sigmoid(x)", lambda x: x * _sigmoid(x), lambda x: F.silu(x), aliases=("swish",))
row(Pointwise, "softplus", "log(1 + exp(x))", lambda x: np.logaddexp(0, x), lambda x: F.softplus(x))
row(Pointwise, "elu", "x above 0, and exp(x) - 1 below.", lambda x: np.where(x > 0, x, np.expm1(x)),
    lambda x: F.elu(x), **_OUTPUT)
row(Pointwise, "hard_swish", "x * clip(x + 3, 0, 6) / 6", lambda x: x * np.clip(x + 3, 0, 6) / 6,
    lambda x: F.hardswish(x))
row(Pointwise, "isnan", "Whether x is NaN.", lambda x: np.isnan(x), lambda x: x.isnan(), **_TEST)
row(Pointwise, "isinf", "Whether x is infinite.", lambda x: np.isinf(x), lambda x: x.isinf(), **_TEST)
row(Pointwise, "logical_not", "Whether x is false.", lambda x: x == 0, lambda x: x == 0, aliases=("not",),
    on_integers=lambda sizes, x: 1 - on_sizes.truth(sizes, x), **_TEST)
row(WithScalar, "scalar_add", "x + value", operator.add, operator.add, **_SHIFT)
row(WithScalar, "scalar_sub", "x - value", operator.sub, operator.sub, **_SHIFT)
row(WithScalar, "scalar_mul", "x * value", operator.mul, operator.mul, aliases=("scalar_multiply",), **_SCALE)
row(WithScalar, "scalar_div", "x / value", operator.truediv, operator.truediv, aliases=("scalar_true_div",),
    **_SCALE)
row(WithScalar, "scalar_pow", "x ** value", lambda x, p: x ** float(p), lambda x, p: x ** float(p))
# fmt: on


def activate(activation: str | None, at: LocalShards, x: Array, *, pytorch: bool = False) -> Array:
    """Apply the activation that is fused into a layer, if there is one."""
    if activation is None:
        return x
    op = make_op(activation)
    return op.pytorch(at, x) if pytorch else op.numpy(at, x)


class Gelu(Pointwise):
    """x times the normal distribution function of x, exactly or through tanh."""

    name = "gelu"

    approximate: Annotated[Literal["none", "tanh"], ANY_CASE] = "none"

    def numpy(self, at: LocalShards, x: Array) -> Array:
        if self.approximate == "tanh":
            return x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
        return x / 2 * (1 + _erf(x / math.sqrt(2)))

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return F.gelu(x, approximate=self.approximate)


class LeakyRelu(Pointwise):
    """x above 0, and `negative_slope` times x below."""

    name = "leaky_relu"

    negative_slope: Finite = 0.01

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.where(x > 0, x, x * self.negative_slope)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return F.leaky_relu(x, self.negative_slope)


class Clip(Pointwise):
    """x, held between `min` and `max`."""

    name = "clip"
    aliases = ("clamp",)
    folded_inputs = 2

    min: Scalar | None = None
    max: Scalar | None = None

    def element(self, sizes: Sizes, operands: Sequence[TensorType], output: TensorType, row: Sequence[Any]) -> Element:
        x = row[0]
        if x is None or isinstance(x, int | float):
            return super().element(sizes, operands, output, row)
        for bound, rule in ((self.min, Sizes.maximum), (self.max, Sizes.minimum)):
            x = x if bound is None or x is None else on_whole_numbers(rule)(sizes, x, bound)
        return x  # type: ignore[no-any-return]

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.clip(x, self.min, self.max)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x if self.min is None and self.max is None else x.clamp(self.min, self.max)


class Cast(Pointwise):
    """The same numbers in another type. Floats become integers by rounding towards zero."""

    name = "cast"
    folded_inputs = 1
    saves = "nothing"

    dtype: DType

    def infer_dtype(self, dtype: str) -> str:  # type: ignore[override]
        return self.dtype

    def factors(self, *operands: TensorType) -> Factors:
        linear = is_float(self.dtype) and is_float(operands[0].dtype)
        return Factors("... -> ...", linear=[[0]] if linear or self.dtype == operands[0].dtype else ())

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return x

    pytorch = numpy

    def element(self, sizes: Sizes, operands: Sequence[TensorType], output: TensorType, row: Sequence[Any]) -> Element:
        (x,) = row
        if x is None or isinstance(x, int | float):
            return super().element(sizes, operands, output, row)
        if self.dtype == "bool":
            return None if isinstance(x, Ratio) else on_sizes.truth(sizes, x)
        if self.dtype in ("int32", "int64"):
            return on_sizes.truncate(sizes, x)
        return x if self.dtype in ("float32", "float64") else None  # a narrower type may not hold a size


class Dropout(Pointwise):
    """Zeroes elements at random in training, and scales the rest by 1 / (1 - rate)."""

    name = "dropout"
    folded_inputs = 2
    saves = "mask"
    foldable = False

    rate: Probability = 0.5
    seed: Integer = 0

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return at.dropout(x, self.rate, at.output)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return F.dropout(x, self.rate) if at.random else x


class NanToNum(Pointwise):
    """Replaces NaN and the infinities; by default with 0 and the type's extreme finite numbers."""

    name = "nan_to_num"

    nan: Real = 0.0
    posinf: Real | None = None
    neginf: Real | None = None

    def bounds(self, dtype: str) -> tuple[float, float]:
        """What -inf and inf become in a floating-point type."""
        import ml_dtypes

        largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
        return (
            -largest if self.neginf is None else self.neginf,
            largest if self.posinf is None else self.posinf,
        )

    def numpy(self, at: LocalShards, x: Array) -> Array:
        if not is_float(at.output.dtype):
            return x
        low, high = self.bounds(at.output.dtype)
        return np.select([np.isnan(x), x == np.inf, x == -np.inf], [self.nan, high, low], x)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return x.nan_to_num(self.nan, self.posinf, self.neginf)


class FakeQuantize(Pointwise):
    """Rounds to the numbers that an affine integer code can stand for."""

    name = "fake_quantize_per_tensor_affine"
    saves = "mask"

    scale: Positive
    zero_point: Integer
    quant_min: Integer
    quant_max: Integer

    @model_validator(mode="after")
    def _in_range(self) -> Self:
        if not self.quant_min <= self.zero_point <= self.quant_max:
            raise ValueError("expected quant_min <= zero_point <= quant_max")
        return self

    def numpy(self, at: LocalShards, x: Array) -> Array:
        # PyTorch multiplies by a single-precision reciprocal, which decides the ties; it sends NaN to the floor.
        scale = np.float32(self.scale)
        code = np.round(x * (np.float32(1) / scale)) + self.zero_point
        return (np.fmin(np.fmax(code, self.quant_min), self.quant_max) - self.zero_point) * scale

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return torch.fake_quantize_per_tensor_affine(x, self.scale, self.zero_point, self.quant_min, self.quant_max)
