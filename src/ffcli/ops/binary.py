"""Elementwise operators of two or three tensors, which broadcast as in NumPy."""

from __future__ import annotations

import operator as python
from collections.abc import Sequence
from typing import Any

from ffcli.errors import Error
from ffcli.ir import ratio
from ffcli.ir.dtype import is_integer
from ffcli.ir.op import same_dtype
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Element, TensorType
from ffcli.lazy import Array, np, torch
from ffcli.ops import on_sizes
from ffcli.ops.on_sizes import on_numbers, on_whole_numbers, plainly, truth
from ffcli.ops.pointwise import Pointwise, row


class Binary(Pointwise):
    """The base of the elementwise operators on two tensors, which broadcast."""

    operands = ("left", "right")


class Comparison(Binary):
    """The base of those that give truth values."""

    predicate = True
    saves = "nothing"


class Bitwise(Binary):
    """The base of those on the bits of integers."""

    saves = "nothing"

    def infer_dtype(self, *dtypes: str) -> str:
        dtype = same_dtype(*dtypes)
        if dtype != "bool" and not is_integer(dtype):
            raise Error(f"it needs integers or truth values, but is given {dtype}")
        return dtype


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divide_tensors(a: Array, b: Array) -> Array:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _power(a: Array, b: Array) -> Array:
    return np.float_power(a, b) if a.dtype.kind in "iu" and (b < 0).any() else a**b


def _arithmetic(integers: on_sizes.Rule, floats: on_sizes.Rule) -> dict[str, Any]:
    return {"on_integers": plainly(integers), "on_floats": plainly(floats)}


_SUM: dict[str, Any] = {"linear": [[0, 1]], "saves": "nothing"}

# fmt: off
row(Binary, "add", "left + right", python.add, python.add, **_SUM, **_arithmetic(python.add, ratio.add))
row(Binary, "sub", "left - right", python.sub, python.sub, aliases=("subtract",), **_SUM,
    **_arithmetic(python.sub, lambda a, b: ratio.add(a, ratio.negate(b))))
row(Binary, "mul", "left * right", python.mul, python.mul, aliases=("multiply",), linear=[[0], [1]],
    **_arithmetic(python.mul, ratio.multiply))
row(Binary, "div", "left / right; integers round towards zero.", _divide, _divide_tensors, aliases=("divide",),
    linear=[[0]], rounds=True, on_integers=on_sizes.divide, on_floats=plainly(ratio.divide))
row(Binary, "mod", "The remainder, with the sign of `right`.", python.mod, python.mod, aliases=("remainder",),
    **on_numbers(on_sizes.remainder))
row(Binary, "pow", "left ** right, in the type of `left`.", _power, python.pow,
    infer_dtype=lambda self, base, exponent: base, **on_numbers(on_sizes.power))
row(Binary, "max", "The larger one.", lambda a, b: np.maximum(a, b), lambda a, b: a.maximum(b),
    aliases=("maximum",), **on_numbers(Sizes.maximum))
row(Binary, "min", "The smaller one.", lambda a, b: np.minimum(a, b), lambda a, b: a.minimum(b),
    aliases=("minimum",), **on_numbers(Sizes.minimum))
row(Binary, "atan2", "The angle of the point (right, left).", lambda a, b: np.arctan2(a, b), lambda a, b: a.atan2(b))
row(Bitwise, "bitwise_and", "left & right", python.and_, python.and_)
row(Bitwise, "bitwise_or", "left | right", python.or_, python.or_)
row(Bitwise, "bitwise_xor", "left ^ right", python.xor, python.xor)
row(Comparison, "equal", "left == right", python.eq, python.eq, aliases=("eq",), **on_numbers(on_sizes.equal))
row(Comparison, "less", "left < right", python.lt, python.lt, aliases=("lt",), **on_numbers(on_sizes.less))
row(Comparison, "less_equal", "left <= right", python.le, python.le, aliases=("le",),
    **on_numbers(on_sizes.at_most))
row(Comparison, "greater", "left > right", python.gt, python.gt, aliases=("gt",),
    **on_numbers(lambda sizes, a, b: on_sizes.less(sizes, b, a)))
row(Comparison, "greater_equal", "left >= right", python.ge, python.ge, aliases=("ge",),
    **on_numbers(lambda sizes, a, b: on_sizes.at_most(sizes, b, a)))
row(Comparison, "logical_and", "Whether both are true.", lambda a, b: np.logical_and(a, b),
    lambda a, b: a.logical_and(b), aliases=("and",),
    on_integers=lambda sizes, a, b: sizes.minimum(truth(sizes, a), truth(sizes, b)))
row(Comparison, "logical_or", "Whether either is true.", lambda a, b: np.logical_or(a, b),
    lambda a, b: a.logical_or(b), aliases=("or",),
    on_integers=lambda sizes, a, b: sizes.maximum(truth(sizes, a), truth(sizes, b)))
# fmt: on


class Where(Pointwise):
    """`left` where the condition holds, and `right` elsewhere."""

    name = "where"
    operands = ("condition", "left", "right")
    linear = ((1, 2),)
    saves = "mask"

    def infer_dtype(self, *dtypes: str) -> str:
        if dtypes[0] != "bool":
            raise Error(f"the condition must be bool, but is {dtypes[0]}")
        return same_dtype(*dtypes[1:])

    def numpy(self, at: LocalShards, condition: Array, left: Array, right: Array) -> Array:
        return np.where(condition, left, right)

    def pytorch(self, at: LocalShards, condition: Array, left: Array, right: Array) -> Array:
        return torch.where(condition, left, right)

    def element(self, sizes: Sizes, operands: Sequence[TensorType], output: TensorType, row: Sequence[Any]) -> Element:
        condition, left, right = row
        if isinstance(condition, int) or left == right:
            return left if condition else right  # type: ignore[no-any-return]
        return None if None in row else on_whole_numbers(plainly(on_sizes.choose))(sizes, *row)
