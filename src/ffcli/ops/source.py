"""Operators that read no tensor's values: inputs, weights, constants and ranges."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import Field, PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from ffcli.errors import Error, quote
from ffcli.ir.dim import Dim, Expr, at_most, ceil_divide, product
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.dtype import BITS, is_float, is_integer, numpy_dtype
from ffcli.ir.fields import DType, Finite, Integer, Offset, Record, Scalar, Size, checked, plain, to_real
from ffcli.ir.initializer import InitializerField, layer_default
from ffcli.ir.op import Op
from ffcli.ir.piece import Piece
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import MAX_RANK, Contents, Element, Shape, TensorType, integer_shape, spell_shape
from ffcli.ir.values import is_small, typed
from ffcli.lazy import Array, np, torch


class Source(Op):
    family = "source"
    operands = ()
    saves = "nothing"

    def infer_dtype(self) -> str:
        return str(vars(self)["dtype"])


class Held(Record):
    """The items of a sequence or an optional. A null size varies among them."""

    shape: tuple[Size | None, ...] | None = None
    dtype: DType | None = None


class Input(Source):
    """A tensor that the caller supplies. A null shape is one of unknown rank."""

    name = "input"
    aliases = ("placeholder",)
    foldable = False

    shape: tuple[Size, ...] | None
    dtype: DType = "float32"
    #: What a sequence or an optional holds.
    holds: Held | None = None

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        contents = None if self.holds is None else Contents(self.holds.shape, self.holds.dtype)
        return [TensorType(self.shape, self.dtype, contents=contents)]

    def attrs(self) -> dict[str, Any]:
        return {"shape": None} | super().attrs()


class Weight(Source):
    """A tensor that the model stores. It has an initializer, but no values."""

    name = "weight"
    aliases = ("parameter",)
    settled = 1
    foldable = False

    shape: tuple[Size, ...]
    dtype: DType = "float32"
    initializer: InitializerField = Field(default_factory=layer_default)
    trainable: bool = True
    #: A running statistic, which is not counted as a parameter.
    statistic: bool = False
    #: How many numbers it holds, where several are packed into each element.
    packed: Size | None = None

    @property
    def parameters(self) -> Dim:
        return 0 if self.statistic else product(self.shape) if self.packed is None else self.packed

    def infer_shape(self, sizes: Sizes) -> Shape:
        return self.shape


def _to_element(value: object, dtype: str) -> Element:
    if isinstance(value, Expr) or (dtype == "string" and isinstance(value, str)):
        return value
    if dtype == "bool" and value in (0, 1):
        return bool(value)
    if dtype == "bool" and isinstance(value, str) and at_most(formula := to_dim(value), 1) and at_most(0, formula):
        return formula if isinstance(formula, Expr) else bool(formula)
    if is_float(dtype):
        try:
            return to_real(value)
        except Error:
            return size if isinstance(size := to_dim(value), Expr) else to_real(size)
    if not is_integer(dtype):
        raise Error(f"{quote(value)} is not a value of type {dtype}")
    number, bits = to_dim(value), BITS[dtype] or 0
    low = 0 if dtype.startswith("u") else -(1 << bits - 1)
    if isinstance(number, int) and not low <= number < low + (1 << bits):
        raise Error(f"{quote(number)} does not fit in {dtype}")
    return number


def _to_elements(values: list[Any], dtype: str) -> tuple[Element, ...]:
    kinds = set(map(type, values))
    if kinds == {float} and is_float(dtype) and not any(map(math.isnan, values)):
        return tuple(values)
    if kinds == {int} and is_integer(dtype):
        for extreme in (min(values), max(values)):
            _to_element(extreme, dtype)
        return tuple(values)
    return tuple(_to_element(value, dtype) for value in values)


def _flatten(value: Any) -> tuple[list[int], list[Any]]:
    """The shape and the elements of nested lists."""
    shape: list[int] = []
    level = [value.tolist() if hasattr(value, "tolist") else value]
    while level and all(isinstance(row, list | tuple) for row in level) and len(shape) <= MAX_RANK:
        if any(len(row) != len(level[0]) for row in level):
            raise ValueError("the rows of the value differ in length")
        shape.append(len(level[0]))
        level = [item for row in level for item in row]
    return shape, level


# `Constant` reads its value together with its type, so the field itself has nothing left to check.
_Elements = Annotated[
    tuple[int | float | Expr, ...] | None,
    PlainValidator(lambda value: value),
    PlainSerializer(plain),
    WithJsonSchema({"type": ["number", "boolean", "string", "array", "null"]}),
]


class _ConstantType(Record):
    shape: tuple[Size, ...]
    dtype: DType = "float32"


class Constant(Source):
    """A fixed tensor. `value` is a number or nested lists, and may hold formulas; a large one has none."""

    name = "constant"
    aliases = ("const",)
    foldable = False

    shape: tuple[Size, ...] = ()
    dtype: DType = "float32"
    #: In row-major order.
    value: _Elements = None

    @model_validator(mode="before")
    @classmethod
    def _read_value(cls, fields: Any) -> Any:
        if not isinstance(fields, dict) or fields.get("value") is None:
            return fields
        shape, elements = _flatten(fields["value"])
        given = {"shape": shape} | {key: fields[key] for key in ("shape", "dtype") if key in fields}
        kind = checked(lambda given: _ConstantType.parse(given, "attribute"))(given)
        sizes = integer_shape(kind.shape)
        if sizes is None or math.prod(sizes) != len(elements):
            advice = '; for one number throughout, use the operator "full"' * (not shape)
            cause = f"the value has {len(elements)} element{'s' * (len(elements) != 1)}"
            raise ValueError(f"{cause}, but the shape is {spell_shape(kind.shape)}{advice}")
        value = checked(lambda items: _to_elements(items, kind.dtype))(elements)
        return fields | {"shape": kind.shape, "value": value}

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        tensor = TensorType(self.shape, self.dtype)
        return [tensor._replace(value=self.value) if is_small(tensor) else tensor]

    def substitute(self, values: Mapping[str, Dim]) -> Self:
        bound = super().substitute(values)
        return (
            bound
            if bound is self
            else bound.model_copy(update={"value": bound.value and typed(bound.value, self.dtype)})
        )

    def attrs(self) -> dict[str, Any]:
        attrs: dict[str, Any] = {"shape": plain(self.shape), "dtype": self.dtype}
        if self.value is not None:
            nested = plain(self.value)
            for size in reversed((integer_shape(self.shape) or ())[1:] if nested else ()):
                nested = [nested[start : start + size] for start in range(0, len(nested), size)]
            attrs["value"] = nested if self.shape else nested[0]
        return attrs

    def numpy(self, at: Piece) -> Array:
        if self.value is None:
            raise Error("the constant's values were not kept")
        return np.array(self.value, dtype=float if is_float(self.dtype) else numpy_dtype(self.dtype)).reshape(
            at.output.size
        )

    def pytorch(self, at: Piece) -> Array:
        return torch.as_tensor(self.numpy(at))


class Full(Source):
    """A tensor with one value throughout."""

    name = "full"
    settled = 1

    shape: tuple[Size, ...]
    value: Scalar = 0
    dtype: DType = "float32"

    def infer_shape(self, sizes: Sizes) -> Shape:
        return self.shape

    def numpy(self, at: Piece) -> Array:
        return np.full(at.output.size, self.value)

    def pytorch(self, at: Piece) -> Array:
        return torch.full(at.output.size, self.value, dtype=getattr(torch, self.dtype))


class Arange(Source):
    """The integers from `start` up to, but not including, `end`."""

    name = "arange"
    aliases = ("range",)
    settled = 3

    end: Offset
    start: Offset = 0
    step: Integer = 1
    dtype: DType = "int64"

    @model_validator(mode="after")
    def _moves(self) -> Self:
        if self.step == 0:
            raise ValueError("the step cannot be 0")
        return self

    def infer_shape(self, sizes: Sizes) -> Shape:
        distance = self.end - self.start if self.step > 0 else self.start - self.end
        return (sizes.maximum(0, ceil_divide(distance, abs(self.step))),)

    def numpy(self, at: Piece) -> Array:
        steps: Array = np.arange(at.output.size[0])
        return steps * self.step + self.start

    def pytorch(self, at: Piece) -> Array:
        return torch.arange(at.output.size[0]) * self.step + self.start


class Linspace(Source):
    """`steps` evenly spaced numbers from `start` to `end`, both included."""

    name = "linspace"

    start: Finite
    end: Finite
    steps: Size
    dtype: DType = "float32"

    def infer_shape(self, sizes: Sizes) -> Shape:
        return (self.steps,)

    def numpy(self, at: Piece) -> Array:
        return np.linspace(self.start, self.end, at.output.size[0])

    def pytorch(self, at: Piece) -> Array:
        return torch.linspace(self.start, self.end, self.steps, dtype=torch.float64)


class ShapeOf(Op):
    """The sizes of a tensor's dimensions from `start` to `end`, counted as in a Python slice."""

    name = "shape"
    family = "source"
    saves = "nothing"
    foldable = False

    start: Integer = 0
    end: Integer | None = None

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        if operands[0].shape is None:
            return [TensorType(None, "int64")]
        value = operands[0].shape[self.start : self.end]
        return [TensorType((len(value),), "int64", value=value)]

    def numpy(self, at: Piece, x: Array) -> Array:
        return np.array(at.operands[0].logical[self.start : self.end], dtype=np.int64)

    def pytorch(self, at: Piece, x: Array) -> Array:
        return torch.as_tensor(self.numpy(at, x))
