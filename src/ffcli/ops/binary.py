"""Elementwise operators of two or three tensors, which broadcast as in NumPy."""

from __future__ import annotations

import operator as python
from typing import Any

from ffcli.errors import Error
from ffcli.ir import dim
from ffcli.ir.dim import Dim, at_most
from ffcli.ir.op import same_dtype
from ffcli.ir.piece import Piece
from ffcli.lazy import Array, np, torch
from ffcli.ops.pointwise import Pointwise, row


class Binary(Pointwise):
    operands = ("left", "right")


class Comparison(Binary):
    predicate = True
    saves = "nothing"


def _divide(a: Array, b: Array) -> Array:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


def _divide_tensors(a: Array, b: Array) -> Array:
    return torch.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


def _divide_sizes(a: Dim, b: Dim) -> Dim | None:
    """Division towards zero, where the signs are known."""
    signs = [1 if at_most(0, x) else -1 if at_most(x, 0) else 0 for x in (a, b)]
    return None if 0 in signs or b == 0 else signs[0] * signs[1] * ((signs[0] * a) // (signs[1] * b))


def _power(a: Array, b: Array) -> Array:
    return np.float_power(a, b) if a.dtype.kind in "iu" and (b < 0).any() else a**b


def _if_decided(function: Any) -> Any:
    return lambda a, b: function(a, b) if isinstance(a, int) and isinstance(b, int) else None


_SUM: dict[str, Any] = {"linear": [[0, 1]], "saves": "nothing"}

# fmt: off
row(Binary, "add", "left + right", python.add, python.add, on_elements=python.add, **_SUM)
row(Binary, "sub", "left - right", python.sub, python.sub, on_elements=python.sub, aliases=("subtract",), **_SUM)
row(Binary, "mul", "left * right", python.mul, python.mul, on_elements=python.mul, aliases=("multiply",),
    linear=[[0], [1]])
row(Binary, "div", "left / right; integers round towards zero.", _divide, _divide_tensors,
    on_elements=_divide_sizes, aliases=("divide",), linear=[[0]], rounds=True)
row(Binary, "mod", "The remainder, with the sign of `right`.", python.mod, python.mod,
    on_elements=lambda a, b: a % b if b != 0 else None, aliases=("remainder",))
row(Binary, "pow", "left ** right, in the type of `left`.", _power, python.pow,
    infer_dtype=lambda self, base, exponent: base)
row(Binary, "max", "The larger one.", lambda a, b: np.maximum(a, b), lambda a, b: a.maximum(b),
    on_elements=dim.maximum, aliases=("maximum",))
row(Binary, "min", "The smaller one.", lambda a, b: np.minimum(a, b), lambda a, b: a.minimum(b),
    on_elements=dim.minimum, aliases=("minimum",))
row(Comparison, "equal", "left == right", python.eq, python.eq, on_elements=dim.equal, aliases=("eq",))
row(Comparison, "less", "left < right", python.lt, python.lt, on_elements=lambda a, b: at_most(a + 1, b),
    aliases=("lt",))
row(Comparison, "less_equal", "left <= right", python.le, python.le, on_elements=at_most, aliases=("le",))
row(Comparison, "greater", "left > right", python.gt, python.gt, on_elements=lambda a, b: at_most(b + 1, a),
    aliases=("gt",))
row(Comparison, "greater_equal", "left >= right", python.ge, python.ge, on_elements=lambda a, b: at_most(b, a),
    aliases=("ge",))
row(Comparison, "logical_and", "Whether both are true.", lambda a, b: np.logical_and(a, b),
    lambda a, b: a.logical_and(b), on_elements=_if_decided(lambda a, b: bool(a and b)), aliases=("and",))
row(Comparison, "logical_or", "Whether either is true.", lambda a, b: np.logical_or(a, b),
    lambda a, b: a.logical_or(b), on_elements=_if_decided(lambda a, b: bool(a or b)), aliases=("or",))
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

    def numpy(self, at: Piece, condition: Array, left: Array, right: Array) -> Array:
        return np.where(condition, left, right)

    def pytorch(self, at: Piece, condition: Array, left: Array, right: Array) -> Array:
        return torch.where(condition, left, right)

    def on_sizes(self, at: Piece, *arrays: Array) -> Array:
        def choose(condition: Any, left: Any, right: Any) -> Any:
            return (left if condition else right) if isinstance(condition, int) or left == right else None

        return np.asarray(np.frompyfunc(choose, 3, 1)(*arrays), dtype=object)
