"""The constant, and how its value is read."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Self

from pydantic import PlainSerializer, PlainValidator, WithJsonSchema, model_validator

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr, at_most
from ffcli.ir.dim_syntax import to_dim
from ffcli.ir.dtype import BITS, is_float, is_integer, numpy_dtype
from ffcli.ir.fields import DType, Record, Size, checked, plain, to_real
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import MAX_RANK, Element, TensorType, integer_shape, spell_shape
from ffcli.ir.values import is_small, typed
from ffcli.lazy import Array, np, torch
from ffcli.text import counted, quote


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


class Constant(Op):
    """A fixed tensor. `value` is a number or nested lists, and may hold formulas; a large one has none."""

    name = "constant"
    aliases = ("const",)
    family = "source"
    operands = ()
    saves = "nothing"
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
            cause = f"the value has {counted(len(elements), 'element')}"
            raise ValueError(f"{cause}, but the shape is {spell_shape(kind.shape)}{advice}")
        value = checked(lambda items: _to_elements(items, kind.dtype))(elements)
        return fields | {"shape": kind.shape, "value": value}

    @classmethod
    def decoded(cls, fields: Mapping[str, Any]) -> Self:
        """A constant whose flat `value` was decoded from a typed array, so that its elements need no checking."""
        value = fields.get("value")
        if len(fields["shape"]) > MAX_RANK or (value and is_float(fields["dtype"]) and str in map(type, value)):
            return cls.parse(dict(fields), "attribute")  # infinities are spelt as text
        return cls.model_construct(shape=tuple(fields["shape"]), dtype=fields["dtype"], value=value)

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

    def numpy(self, at: LocalShards) -> Array:
        if self.value is None:
            raise Error("the constant's values were not kept")
        return np.array(self.value, dtype=float if is_float(self.dtype) else numpy_dtype(self.dtype)).reshape(
            at.output.size
        )

    def pytorch(self, at: LocalShards) -> Array:
        return torch.as_tensor(self.numpy(at))
