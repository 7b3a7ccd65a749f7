"""What a rule for an ATen operator is written with: a graph under construction, and PyTorch's conventions on it.

To lower an operator is to express it in ours. Each rule takes a `Lowering` as its first argument, always called `c`
(the context). Its methods add nodes, and its attributes describe the operator that is being lowered.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import ffcli.ops  # noqa: F401
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error
from ffcli.formats.pytorch.program import TensorMeta
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import BITS, is_float
from ffcli.ir.graph import Node
from ffcli.ir.op import Op, make_op
from ffcli.ir.tensor import Shape, Tensor, axis_index

#: A tensor, or a Python number or a size in the place of one.
Operand: TypeAlias = "Tensor | Dim | float | complex"

_WITH_SCALAR = {"add": "scalar_add", "sub": "scalar_sub", "mul": "scalar_mul", "div": "scalar_div", "pow": "scalar_pow"}
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1, "pow": 1}


class Unsupported(Error):
    """A use of an operator that its rule does not cover."""


class Lowering:
    """Adds our operators for one ATen operator at a time. A step that would change nothing adds no node."""

    def __init__(self) -> None:
        self.assembler = Assembler()
        self.producers: dict[str, Node] = {}
        #: The sizes that come from a tensor's value, as by `item()`, with the scalar that holds each.
        self.item_tensors: dict[Dim, Tensor] = {}
        #: The tensors that a gradient could flow back from.
        self.differentiable: set[str] = set()

        # The operator that is being lowered.
        #: Its name without namespace, overload or a final underscore, such as `add`.
        self.name = ""
        #: What its nodes are named after, and the module that they are in.
        self.name_prefix = ""
        self.scope: tuple[str, ...] = ()
        #: The type of its first result. Promotion and autocast decide that, so it is taken as recorded.
        self.dtype = "float32"
        #: How many results it has.
        self.output_count = 1
        #: What is recorded of its first operand.
        self.operand_meta: TensorMeta | None = None

    def add_node(self, op: Op, inputs: Sequence[str], outputs: Sequence[Stated] | None = None) -> Node:
        """Add a node under a made-up name."""
        name = self.assembler.names.unused(f"{self.name_prefix}.{op.name}")
        node = self.assembler.add(name, op, inputs, outputs, scope=self.scope)
        if node.error:  # the user asked to go on past faults, but this one is only a rule that does not fit
            raise Unsupported(node.error.splitlines()[0])
        self.register(node)
        return node

    def register(self, node: Node) -> None:
        """Record what makes each output of a node that is in the assembler, and whether it requires a gradient."""
        flows = not self.differentiable.isdisjoint(node.inputs)
        for tensor in node.outputs:
            self.producers[tensor.name] = node
            if flows and tensor.create_grad and _kind(tensor.dtype) >= _kind("float32"):
                self.differentiable.add(tensor.name)

    def outputs(self, op: str, /, *operands: Tensor | None, **attrs: Any) -> tuple[Tensor, ...]:
        """Add one of our operators, and return its outputs. An operand that is None is left out."""
        inputs = [operand.name if operand else "" for operand in operands]
        while inputs and not inputs[-1]:
            inputs.pop()
        return self.add_node(make_op(op, attrs), inputs).outputs

    def op(self, op: str, /, *operands: Tensor | None, **attrs: Any) -> Tensor:
        """Add one of our operators, and return its first output."""
        return self.outputs(op, *operands, **attrs)[0]

    def detach(self, x: Tensor) -> Tensor:
        """The tensor, with no gradient flowing back through it."""
        if x.name not in self.differentiable:
            return x
        output = Stated(self.assembler.names.unused(f"{self.name_prefix}.detached"), create_grad=False)
        return self.add_node(make_op("identity"), [x.name], [output]).outputs[0]

    # Types and numbers

    def cast(self, x: Operand, dtype: str | None = None) -> Tensor:
        """A tensor of the given type, by default the result's, from a tensor or a number."""
        dtype = dtype or self.dtype
        if isinstance(x, Expr) and x in self.item_tensors:
            x = self.item_tensors[x]
        if isinstance(x, Tensor):
            return x if x.dtype == dtype else self.op("cast", x, dtype=dtype)
        if dtype.startswith("complex"):
            part = f"float{(BITS[dtype] or 0) // 2}"
            real, imaginary = (x.real, x.imag) if isinstance(x, complex) else (x, 0)
            return self.op("complex", self.cast(real, part), self.cast(imaginary, part))
        if isinstance(x, Expr):
            return self.cast(self.op("constant", value=x, dtype="int64"), dtype)
        if isinstance(x, complex):
            raise Unsupported("a complex number is converted to a real one")
        return self.op("constant", value=_converted(x, dtype), dtype=dtype)

    def optional(self, x: Tensor | None, dtype: str | None = None) -> Tensor | None:
        """`cast`, for an operand that may be absent."""
        return None if x is None else self.cast(x, dtype)

    def full(self, shape: Sequence[Dim], value: Operand, dtype: str | None = None) -> Tensor:
        """A tensor with one value throughout, which may be a number or a tensor to broadcast."""
        dtype = dtype or self.dtype
        if isinstance(value, int | float) and not dtype.startswith("complex"):
            return self.op("full", shape=shape, value=+_converted(value, dtype), dtype=dtype)
        return self.broadcast(self.cast(value, dtype), shape)

    def arange(self, end: Dim, rank: int = 1) -> Tensor:
        """The integers below `end`, along the first of `rank` axes."""
        return self.reshape(self.op("arange", end=end), (end, *[1] * (rank - 1)))

    # Arithmetic. Both operands have one type, or one is a number.

    def binary(self, op: str, a: Operand, b: Operand) -> Tensor:
        """A pointwise operator of two operands, in its `scalar_` form where the second is a number."""
        if not isinstance(a, Tensor) and op in ("add", "mul"):
            a, b = b, a
        dtype = a.dtype if isinstance(a, Tensor) else b.dtype if isinstance(b, Tensor) else self.dtype
        if isinstance(a, Tensor) and isinstance(b, int | float) and op in _WITH_SCALAR:
            if b == _NEUTRAL[op]:
                return a
            if is_float(dtype):
                return self.op(_WITH_SCALAR[op], a, value=+b)
        return self.op(op, self.cast(a, dtype), self.cast(b, dtype))

    def add(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("add", a, b)

    def sub(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("sub", a, b)

    def mul(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("mul", a, b)

    def div(self, a: Operand, b: Operand) -> Tensor:
        return self.binary("div", a, b)

    def where(self, condition: Tensor, a: Operand, b: Operand, dtype: str | None = None) -> Tensor:
        """`torch.where`, with both choices cast to one type, by default the result's."""
        return self.op("where", self.cast(condition, "bool"), self.cast(a, dtype), self.cast(b, dtype))

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int], keepdims: bool = False) -> Tensor:
        """`kind` is sum, mean, prod, max or min."""
        return self.op(f"reduce_{kind}", x, axes=axes, keepdims=keepdims) if axes and x.shape else x

    # Movement

    def reshape(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if tuple(shape) == x.shape else self.op("reshape", x, shape=shape)

    def unsqueeze(self, x: Tensor, *axes: int) -> Tensor:
        return self.op("unsqueeze", x, axes=axes) if axes else x

    def squeeze(self, x: Tensor, *axes: int) -> Tensor:
        return self.op("squeeze", x, axes=axes) if axes else x

    def broadcast(self, x: Tensor, shape: Sequence[Dim]) -> Tensor:
        return x if tuple(shape) == x.shape else self.op("broadcast", x, shape=shape)

    def permute(self, x: Tensor, order: Sequence[int]) -> Tensor:
        perm = [axis_index(axis, len(x.shape)) for axis in order]
        return x if perm == list(range(len(x.shape))) else self.op("transpose", x, perm=perm)

    def move(self, x: Tensor, sources: Sequence[int], places: Sequence[int]) -> Tensor:
        """`numpy.moveaxis`."""
        rank = len(x.shape)
        moved = {axis_index(place, rank): axis_index(axis, rank) for axis, place in zip(sources, places, strict=True)}
        rest = (axis for axis in range(rank) if axis not in moved.values())
        return self.permute(x, [moved[place] if place in moved else next(rest) for place in range(rank)])

    def slice(self, x: Tensor, axis: int, start: Dim | None = None, end: Dim | None = None, step: int = 1) -> Tensor:
        """`x[start:end:step]` along an axis."""
        if start in (None, 0) and end in (None, x.shape[axis]) and step == 1:
            return x
        return self.op("slice", x, axes=[axis], starts=[start], ends=[end], steps=None if step == 1 else [step])

    def select(self, x: Tensor, axis: int, index: Dim) -> Tensor:
        """`x[index]` along an axis. A slice of a symbolic size would have `min(size, 1)` elements."""
        if isinstance(index, int) and isinstance(x.shape[axis], int):
            return self.squeeze(self.slice(x, axis, index, index + 1 or None), axis)
        return self.op("take", x, self.cast(index, "int64"), axis=axis)

    def concat(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return tensors[0] if len(tensors) == 1 else self.op("concat", *tensors, axis=axis)

    def stack(self, tensors: Sequence[Tensor], axis: int) -> Tensor:
        return self.concat([self.unsqueeze(tensor, axis) for tensor in tensors], axis)

    def pad(self, x: Tensor, widths: dict[int, tuple[Dim, Dim]], mode: str = "constant", value: float = 0) -> Tensor:
        """`widths` has the numbers before and after each axis that is padded."""
        rank = len(x.shape)
        by_axis = {axis_index(axis, rank): pair for axis, pair in widths.items() if pair != (0, 0)}
        if not by_axis:
            return x
        before, after = zip(*(by_axis.get(axis, (0, 0)) for axis in range(rank)), strict=True)
        return self.op("pad", x, before=before, after=after, mode=mode, value=value)

    def common_shape(self, *shapes: Shape) -> Shape:
        """The shape that these broadcast to."""
        return self.assembler.sizes.broadcast(*shapes)


def promoted(*operands: Operand) -> str:
    """The type that PyTorch computes in. Within one kind, tensors outrank scalar tensors, which outrank numbers."""

    def priority(operand: Operand) -> tuple[int, int, int]:
        if isinstance(operand, Tensor):
            return _kind(operand.dtype), 2 if operand.shape else 1, BITS[operand.dtype] or 0
        return _kind(_dtype_of(operand)), 0, 0

    highest = max(map(priority, operands))
    dtype, *rivals = {_dtype_of(operand) for operand in operands if priority(operand) == highest}
    if rivals:  # neither of float16 and bfloat16 holds the other, nor of int8 and uint8
        return "float32" if is_float(dtype) else "int64"
    return dtype


def axes_of(x: Tensor, dims: int | Sequence[int] | None) -> list[int]:
    """The axes that a `dim` argument names: all of them, if it is None or empty."""
    rank = len(x.shape)
    given = [dims] if isinstance(dims, int) else dims
    return [axis_index(axis, rank) for axis in given] if given and rank else list(range(rank))


def _dtype_of(operand: Operand) -> str:
    if isinstance(operand, Tensor):
        return operand.dtype
    return {bool: "bool", float: "float32", complex: "complex64"}.get(type(operand), "int64")


def _kind(dtype: str) -> int:
    """PyTorch's categories of types, in the order of promotion."""
    if dtype.startswith("complex"):
        return 3
    if is_float(dtype):
        return 2
    return 0 if dtype == "bool" else 1


def _converted(number: float, dtype: str) -> float:
    return float(number) if is_float(dtype) else bool(number) if dtype == "bool" else int(number)
