"""The builder that replacements are written on. Each call gives a tensor whose exact shape is already known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from ffcli.errors import Error
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.dtype import is_float
from ffcli.ir.graph import Node
from ffcli.ir.op import OPERATORS, Op, make_op
from ffcli.ir.tensor import OMITTED, Shape, TensorType, axis_index
from ffcli.ops.source import Input, Weight
from ffcli.parallel.redistribution import chain
from ffcli.parallel.solver import solve
from ffcli.rewrite.draft import Draft
from ffcli.text import quote

Operand: TypeAlias = "Value | float | Expr"

#: Each arithmetic operator's twin, which holds its right operand as an attribute.
WITH_SCALAR = {name: f"scalar_{name}" for name in ("add", "sub", "mul", "div", "pow")}


def _arithmetic(name: str, *, reflected: bool = False) -> Callable[[Value, Operand], Value]:
    def method(self: Value, other: Operand) -> Value:
        result: Value = self.builder.call(name, *((other, self) if reflected else (self, other)))
        return result

    return method


@dataclass(frozen=True, slots=True)
class Value:
    """A tensor in a formula."""

    builder: Builder
    name: str

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", reflected=True)
    __truediv__, __rtruediv__ = _arithmetic("div"), _arithmetic("div", reflected=True)
    __pow__, __matmul__ = _arithmetic("pow"), _arithmetic("matmul")

    def __neg__(self) -> Value:
        return self._then("neg")

    def __str__(self) -> str:
        return f"tensor {quote(self.name)}"

    @property
    def type(self) -> TensorType:
        return self.builder.draft.tensors[self.name].type

    @property
    def shape(self) -> Shape:
        return self.builder.draft.tensors[self.name].shape

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def dtype(self) -> str:
        return self.builder.draft.tensors[self.name].dtype

    @property
    def node(self) -> Node:
        return self.builder.draft.producer(self.name)

    @property
    def op(self) -> str:
        """The name of the operator that makes it."""
        return self.node.op.name

    @property
    def uses(self) -> int:
        return self.builder.draft.uses(self.name)

    # A call that would change nothing adds no node.

    def cast(self, dtype: str) -> Value:
        return self if dtype == self.dtype else self._then("cast", dtype=dtype)

    def reshape(self, *shape: Dim) -> Value:
        return self if shape == self.type.shape else self._then("reshape", shape=shape)

    def broadcast(self, *shape: Dim) -> Value:
        return self if shape == self.type.shape else self._then("broadcast", shape=shape)

    def unsqueeze(self, *axes: int) -> Value:
        return self._then("unsqueeze", axes=axes) if axes else self

    def permute(self, *perm: int) -> Value:
        return self if list(perm) == sorted(perm) else self._then("transpose", perm=perm)

    def swap(self, first: int = -2, second: int = -1) -> Value:
        """With two axes exchanged."""
        perm = list(range(self.rank))
        perm[first], perm[second] = perm[second], perm[first]
        return self.permute(*perm)

    def reduce(self, how: str, axes: Sequence[int], *, keepdims: bool = True) -> Value:
        """The sum, mean or max over `axes`."""
        return self._then(f"reduce_{how}", axes=tuple(axes), keepdims=keepdims)

    def along(self, axes: Sequence[int], of: Value) -> Value:
        """With axes of size 1 put in, so that it broadcasts along `axes` of another tensor."""
        kept = [axis_index(axis, of.rank) for axis in axes]
        first = min(kept, default=of.rank)
        return self.unsqueeze(*(axis - first for axis in range(first, of.rank) if axis not in kept))

    def split(self, sizes: Sequence[Dim], axis: int) -> tuple[Value, ...]:
        return self.builder.apply(make_op("split", {"sizes": tuple(sizes), "axis": axis}), [self])

    def _then(self, name: str, **attrs: Any) -> Value:
        result: Value = self.builder.call(name, self, **attrs)
        return result


class Builder:
    """Adds the nodes that are to replace a match. Every operator is a method, and numbers stand for constants."""

    def __init__(self, draft: Draft, node: Node) -> None:
        self.draft = draft
        #: The node that the match ends in.
        self.node = node
        #: What the names of new nodes start with.
        self.stem = node.name

    def __getattr__(self, name: str) -> Callable[..., Value]:
        if name not in OPERATORS:
            raise AttributeError(name)
        return partial(self.call, name)

    def value(self, name: str) -> Value:
        return Value(self, name)

    def number(self, number: float | Expr, dtype: str) -> Value:
        return self.constant(value=number, dtype=dtype)

    def call(self, name: str, /, *operands: Operand | None, **attrs: Any) -> Any:
        """An operator's output, or a tuple of several. Operands that are None are left out."""
        given = [operand for operand in operands if operand is not None]
        tensors = [operand for operand in given if isinstance(operand, Value)]
        if len(tensors) < len(given):
            if not tensors or not all(isinstance(operand, Value | int | float | Expr) for operand in given):
                raise Error(f"{name} takes tensors, but is given {quote(given)}")
            dtype = tensors[-1].dtype
            if name in WITH_SCALAR and len(given) == 2 and isinstance(given[1], int | float) and is_float(dtype):
                return self.call(WITH_SCALAR[name], given[0], value=given[1])
            tensors = [x if isinstance(x, Value) else self.number(x, dtype) for x in given]
        outputs = self.apply(make_op(name, attrs), tensors)
        return outputs[0] if len(outputs) == 1 else outputs

    def apply(self, op: Op, operands: Sequence[Value | None]) -> tuple[Value, ...]:
        """The outputs of an operator that is already made."""
        if isinstance(op, Input | Weight):
            raise Error("a rule makes no inputs or weights")
        if op.weight_names() and len(operands) < len(op.operands) + len(op.weight_names()):
            raise Error(f"{op.name} is not given its {op.operand_name(len(operands))}, and a rule makes no weights")
        inputs = self._spread(op, operands)
        moves_old_tensor = (
            op.family == "parallel" and inputs and self.draft.producer(inputs[0]).name not in self.draft.made
        )
        name = self.draft.names.unused(f"{inputs[0] if moves_old_tensor else self.stem}.{op.name}")
        node = self.draft.add(name, op, inputs, scope=self.node.scope, stage=self.node.stage)
        return tuple(Value(self, tensor.name) for tensor in node.outputs)

    def _spread(self, op: Op, operands: Sequence[Value | None]) -> list[str]:
        """The operands, with those that the formula has just made in one piece laid out to meet the others."""
        draft, names = self.draft, [x.name if x else "" for x in operands]
        types = [x.type if x else OMITTED for x in operands]
        if not any(tensor.parallel for tensor in types):
            return names
        fixed = [i for i, x in enumerate(operands) if x and (x.type.parallel or x.node.name not in draft.made)]
        if len(fixed) == len(operands) - names.count(""):
            return names
        wanted = solve(op, types, op.infer(draft.sizes, types), fixed, draft.mesh, draft.sizes).operands
        steps = (
            chain(have.degrees, want or have.degrees, draft.mesh) for have, want in zip(types, wanted, strict=True)
        )
        return [draft.redistribute(*pair, self.node.scope, self.node.stage) for pair in zip(names, steps, strict=True)]
