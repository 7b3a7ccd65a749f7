"""Running a graph in NumPy with every tensor in one piece.

Floating-point tensors of every width are computed in float64. Two graphs that are equal on paper then
agree far more closely than any type's rounding, however deep they are.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from ffcli.errors import CannotRun, Error
from ffcli.ir.dim import Expr, substitute
from ffcli.ir.dtype import BITS, is_float, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.piece import Piece, Region
from ffcli.ir.tensor import Tensor, TensorType, integer_shape, spell_shape
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import Array
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, Weight
from ffcli.run.schedule import schedule
from ffcli.text import quote


class Step(NamedTuple):
    """A node that has just run, with any data-dependent sizes in its attributes filled in."""

    node: Node
    #: None stands for an operand that is left out.
    operands: Sequence[Array]
    results: Sequence[Array]


class Run:
    """One pass over a graph, a step at a time. `arrays` holds the tensors that are still needed."""

    def __init__(self, graph: Graph, values: Mapping[str, Array]) -> None:
        self.graph, self.values = graph, values
        self.turns = schedule(graph, graph.outputs)
        self.arrays: dict[str, Array] = {}
        self._sizes: dict[str, int] = {}

    def __iter__(self) -> Iterator[Step]:
        for node, spent in self.turns:
            yield self._step(node)
            for name in spent:
                del self.arrays[name]

    def _step(self, node: Node) -> Step:
        if self._sizes and node.op.symbols():
            node = replace(node, op=node.op.substitute(self._sizes))
        operands = [self.arrays[name] if name else None for name in node.operands]
        try:
            results = self._results(node, operands)
            for tensor, array in zip(node.outputs, results, strict=True):
                self._check_shape(tensor, array)
                self.arrays[tensor.name] = array
        except Error as error:
            raise error.within(str(node)) from None
        return Step(node, operands, results)

    def _results(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        first = node.outputs[0]
        if is_supplied(node.op):
            return [widened(self.values[first.name], first.type.dtype)]
        types = [tensor.type for tensor in node.outputs]
        if is_folded(node):
            return [widened(to_array(t), t.dtype) for t in types]
        read = [
            Region.whole(array.shape if isinstance(array, np.ndarray) else (), t.dtype or "")
            for array, t in zip(operands, self.graph.operand_types(node), strict=True)
        ]
        made = [Region.whole(self._shape(t) or (), t.dtype or "") for t in types]
        return compute(node.op, Piece(read, made), operands)

    def _shape(self, tensor: TensorType) -> tuple[int, ...] | None:
        return integer_shape(tensor.shape and tuple(substitute(size, self._sizes) for size in tensor.shape))

    def _check_shape(self, tensor: Tensor, array: Array) -> None:
        """Learn the symbols that this result settles, and hold it to its shape rule."""
        if tensor.type.shape is None or not isinstance(array, np.ndarray):
            return
        for size, found in zip(tensor.shape, array.shape, strict=False):
            if isinstance(size, Expr) and str(size) in size.symbols:
                self._sizes.setdefault(str(size), found)
        expected = self._shape(tensor.type)
        if expected is not None and expected != array.shape and not tensor.declared:
            found_shape = spell_shape(array.shape)
            raise CannotRun(f"{quote(tensor.name)} came out as {found_shape}, but must be {spell_shape(expected)}")


def is_supplied(op: Op) -> bool:
    """Whether a graph has no values for this operator's output."""
    return isinstance(op, Input | Weight) or (isinstance(op, Constant) and op.value is None)


def is_folded(node: Node) -> bool:
    """Whether inference computed the results, in their own types. Sizes were derived from those, so they stand."""
    values = (tensor.type.value for tensor in node.outputs)
    return bool(node.operands) and all(value is not None and not is_symbolic(value) for value in values)


def compute(op: Op, at: Piece, operands: Sequence[Array]) -> list[Array]:
    """An operator's reference on one piece, with operands and results in the types that runs compute in."""
    if op.family == "foreign":  # its reference is someone else's, and goes by the types that it is given
        operands = [narrowed(array, region.dtype) for array, region in zip(operands, at.operands, strict=True)]
    try:
        with np.errstate(all="ignore"):
            result = op.numpy(at, *operands)
            results = result if isinstance(result, tuple) else (result,)
            return [widened(array, region.dtype) for array, region in zip(results, at.outputs, strict=True)]
    except Error as error:
        raise CannotRun(error.cause, hint=error.hint) from None
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise CannotRun(f"it cannot be computed: {error}") from None


def working_dtype(dtype: str) -> Any:
    return numpy_dtype("float64" if is_float(dtype) else "complex128" if dtype == "complex64" else dtype)


def widened(array: Array, dtype: str | None) -> Array:
    return np.asarray(array).astype(working_dtype(dtype), copy=False) if dtype and BITS[dtype] else array


def narrowed(array: Array, dtype: str | None) -> Array:
    with np.errstate(over="ignore"):
        return array.astype(numpy_dtype(dtype)) if dtype and (is_float(dtype) or dtype == "complex64") else array
