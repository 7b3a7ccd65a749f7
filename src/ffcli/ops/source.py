"""Operators that read no tensor's values: inputs, weights, ranges and shapes."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from ffcli.ir.dim import Dim, ceil_divide, product
from ffcli.ir.fields import DType, Finite, Integer, Offset, Record, Scalar, Size
from ffcli.ir.initializer import InitializerField, layer_default
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import Contents, Shape, TensorType
from ffcli.lazy import Array, np, torch
from ffcli.ops.constant import Constant


class Source(Op):
    """The base of the operators that have no operands."""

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
    #: What it is when the caller gives nothing. It settles no size, since the caller may give something else.
    default: Constant | None = None
    #: What an imported file calls each size, where that is not the size's own text. `--dim` takes these names too.
    size_names: tuple[str | None, ...] | None = None

    def infer(self, sizes: Sizes, operands: Sequence[TensorType]) -> Sequence[TensorType]:
        contents = None if self.holds is None else Contents(self.holds.shape, self.holds.dtype)
        return [TensorType(self.shape, self.dtype, contents=contents)]

    def attrs(self) -> dict[str, Any]:
        attrs = {"shape": None} | super().attrs()
        if self.default is not None:
            attrs["default"] = self.default.attrs()
        return attrs


class Weight(Source):
    """A tensor that the model stores. It has an initializer, but no values."""

    name = "weight"
    aliases = ("parameter",)
    folded_inputs = 1
    foldable = False

    shape: tuple[Size, ...]
    dtype: DType = "float32"
    initializer: InitializerField = Field(default_factory=layer_default)
    trainable: bool = True
    #: A running statistic, which is not counted as a parameter.
    statistic: bool = False
    #: How many numbers it holds, where several are packed into each element.
    packed: Size | None = None
    #: The bytes that a quantized checkpoint holds it in, with its scales and zero points. It computes in `dtype`.
    stored_bytes: Size | Literal["unknown"] | None = None

    @property
    def parameters(self) -> Dim:
        return 0 if self.statistic else product(self.shape) if self.packed is None else self.packed

    def infer_shape(self, sizes: Sizes) -> Shape:
        return self.shape


class Full(Source):
    """A tensor with one value throughout."""

    name = "full"
    folded_inputs = 1

    shape: tuple[Size, ...]
    value: Scalar = 0
    dtype: DType = "float32"

    def infer_shape(self, sizes: Sizes) -> Shape:
        return self.shape

    def numpy(self, at: LocalShards) -> Array:
        return np.full(at.output.size, self.value)

    def pytorch(self, at: LocalShards) -> Array:
        return torch.full(at.output.size, self.value, dtype=getattr(torch, self.dtype))


class Arange(Source):
    """The integers from `start` up to, but not including, `end`."""

    name = "arange"
    aliases = ("range",)
    folded_inputs = 3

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

    def numpy(self, at: LocalShards) -> Array:
        steps: Array = np.arange(at.output.size[0])
        return steps * self.step + self.start

    def pytorch(self, at: LocalShards) -> Array:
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

    def numpy(self, at: LocalShards) -> Array:
        return np.linspace(self.start, self.end, at.output.size[0])

    def pytorch(self, at: LocalShards) -> Array:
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

    def numpy(self, at: LocalShards, x: Array) -> Array:
        return np.array(at.operands[0].logical[self.start : self.end], dtype=np.int64)

    def pytorch(self, at: LocalShards, x: Array) -> Array:
        return torch.as_tensor(self.numpy(at, x))
