"""Running a graph in NumPy with every tensor in one piece.

Floating-point tensors of every width are computed in float64. Two graphs that are equal on paper then
agree far more closely than any type's rounding, however deep they are. Two things that a narrow type does are
kept, since they are part of what a model means: a cast to it rounds, and a number past its range is infinite.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

from ffcli.errors import CannotRun, Error
from ffcli.ir.dim import Expr, substitute
from ffcli.ir.dtype import BITS, is_float, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.shards import LocalShards, Region
from ffcli.ir.tensor import Tensor, TensorType, integer_shape, spell_shape
from ffcli.ir.values import is_symbolic, to_array
from ffcli.lazy import Array
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, Weight
from ffcli.ops.unary import Cast
from ffcli.run.schedule import schedule
from ffcli.text import quote

#: Makes a node's generator, in the same state each time.
Random: TypeAlias = Callable[[], np.random.Generator]


class Evaluation(NamedTuple):
    """A node that has just run, with any data-dependent sizes in its attributes filled in."""

    node: Node
    #: None stands for an operand that is left out.
    operands: Sequence[Array]
    #: As computed, before a cast rounds them or they overflow.
    results: Sequence[Array]
    random: Random | None = None


class Run:
    """One pass over a graph, a step at a time. `arrays` holds the tensors that are still needed.

    `random` has a generator for each node that is to draw, by the node's name; without one, dropout is the
    identity. `adjust` gives the results to go on with in place of a step's own.
    """

    def __init__(
        self,
        graph: Graph,
        values: Mapping[str, Array],
        random: Mapping[str, Random] | None = None,
        adjust: Callable[[Evaluation], Sequence[Array]] | None = None,
    ) -> None:
        self.graph, self.values = graph, values
        self.turns = schedule(graph, graph.outputs)
        self.arrays: dict[str, Array] = {}
        self._random, self._adjust = random or {}, adjust
        self._sizes: dict[str, int] = {}

    def __iter__(self) -> Iterator[Evaluation]:
        for node, freed in self.turns:
            yield self._step(node)
            for name in freed:
                del self.arrays[name]

    def outputs(self) -> dict[str, Array]:
        """Run to the end, and return the graph's outputs."""
        for _ in self:
            pass
        return self.arrays

    def _step(self, node: Node) -> Evaluation:
        if self._sizes and node.op.symbols():
            node = replace(node, op=node.op.substitute(self._sizes))
        operands = [self.arrays[name] if name else None for name in node.operands]
        try:
            step = Evaluation(node, operands, self.results(node, operands), self._random.get(node.name))
            for tensor, array in zip(node.outputs, self._adjust(step) if self._adjust else step.results, strict=True):
                self._check_shape(tensor, array)
                self.arrays[tensor.name] = self._as_stored(node, tensor.type.dtype, array)
        except Error as error:
            raise error.within(str(node)) from None
        return step

    def _as_stored(self, node: Node, dtype: str | None, array: Array) -> Array:
        if not is_float(dtype) or dtype in (None, "float64") or node.op.view or not node.operands:
            return array
        if isinstance(node.op, Cast):
            source = self.graph.tensors[node.operands[0]].type.dtype
            exact = source == dtype or (dtype == "float32" and is_float(source) and source != "float64")
            return array if exact else rounded(array, dtype)
        largest = float(ml_dtypes.finfo(numpy_dtype(dtype)).max)
        if not array.size or -largest <= array.min() <= array.max() <= largest:
            return array
        return np.where(np.abs(array) > largest, rounded(array, dtype), array)

    def results(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        """What a node makes of these operands, at this point of the run."""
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
        return compute(node.op, LocalShards(read, made, self._random.get(node.name)), operands)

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


def compute(op: Op, at: LocalShards, operands: Sequence[Array]) -> list[Array]:
    """An operator's reference on one piece, with operands and results in the types that runs compute in."""
    if op.family == "foreign":  # its reference is someone else's, and goes by the types that it is given
        operands = [narrowed(array, region.dtype) for array, region in zip(operands, at.operands, strict=True)]
    try:
        with np.errstate(all="ignore"):
            result = op.numpy(at, *operands)
            results = result if isinstance(result, tuple) else (result,)
            return [widened(array, region.dtype) for array, region in zip(results, at.outputs, strict=True)]
    except CannotRun:
        raise
    except Error as error:
        raise CannotRun(": ".join([*error.places, error.cause]), hint=error.hint) from None
    except (ArithmeticError, IndexError, TypeError, ValueError) as error:
        raise CannotRun(f"it cannot be computed: {error}") from None


def working_dtype(dtype: str) -> Any:
    """The NumPy type that runs compute a tensor of this type in."""
    return numpy_dtype("float64" if is_float(dtype) else "complex128" if dtype == "complex64" else dtype)


def widened(array: Array, dtype: str | None) -> Array:
    """An array in the type that runs compute in."""
    return np.asarray(array).astype(working_dtype(dtype), copy=False) if dtype and BITS[dtype] else array


def rounded(array: Array, dtype: str | None) -> Array:
    """The nearest numbers that a type has, in the type that runs compute in."""
    return widened(narrowed(np.asarray(array), dtype), dtype) if is_float(dtype) else widened(array, dtype)


def narrowed(array: Array, dtype: str | None) -> Array:
    """An array in its tensor's own type."""
    with np.errstate(all="ignore"):
        return array.astype(numpy_dtype(dtype)) if dtype and (is_float(dtype) or dtype == "complex64") else array
