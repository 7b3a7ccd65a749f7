"""The tensors that an exported file stores: weights, and whatever follows from weights and constants alone."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence

import numpy as np

from ffcli.errors import Error, within
from ffcli.ir.dtype import BITS, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.shards import LEFT_OUT, LocalShards, Region
from ffcli.ir.tensor import integer_shape, spell_shape
from ffcli.ir.values import MAX_ELEMENTS, is_known, is_symbolic, to_array
from ffcli.lazy import Array
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, Weight
from ffcli.run.whole import compute, widened
from ffcli.text import counted, listing, quote

#: The most elements that are stored of a tensor which one node makes from next to nothing, such as a mask.
MAX_GENERATED = 1 << 22

_GENERATORS = ("full", "arange", "broadcast", "Tile", "Expand", "ConstantOfShape", "Range")
#: Runtimes look for these pairs around a layer, and then run the layer on the integers.
_QUANTIZERS = ("QuantizeLinear", "DequantizeLinear")


class Stored:
    """Says which tensors are known before the model runs, and computes those that turn out to be read."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.names: set[str] = set()
        self._foreign: dict[str, Sequence[Array]] = {}
        for node in graph.nodes:
            if self._is_known(node):
                self.names.update(tensor.name for tensor in node.outputs)
        self._forgo_second_copies()

    def _forgo_second_copies(self) -> None:
        """Leave to the runtime what would store a large tensor twice, as the transpose of a tied embedding would."""
        running = [node for node in self.graph.nodes if node.outputs[0].name not in self.names]
        in_file = {name for node in running if node.op.name != "shape" for name in node.operands}
        for node in self.graph.nodes:
            if node.outputs[0].name not in self.names or _is_folded(node):
                continue
            operands, size = list(filter(None, node.operands)), self._elements(node.outputs[0].name)
            copies = any(name in in_file and MAX_ELEMENTS < self._elements(name) <= size for name in operands)
            if copies or not self.names.issuperset(operands):
                self.names.difference_update(tensor.name for tensor in node.outputs)

    def _elements(self, name: str) -> int:
        return math.prod(integer_shape(self.graph.tensors[name].type.shape) or ())

    def _is_known(self, node: Node) -> bool:
        op = node.op
        if isinstance(op, Weight) or (isinstance(op, Constant) and op.value is None):
            if integer_shape(op.shape) is None:
                cause = f"{quote(node.outputs[0].name)} is stored, but its shape is {spell_shape(op.shape)}"
                raise Error(cause, hint="give its sizes values with --dim")
            return True
        if isinstance(op, Constant):
            return not is_symbolic(op.value or ())
        if not op.foldable or op.title in _QUANTIZERS or not self.names.issuperset(filter(None, node.operands)):
            return False
        elements = 0
        for tensor in node.outputs:
            shape = integer_shape(tensor.type.shape)
            if shape is None or tensor.declared or not BITS.get(tensor.type.dtype or ""):
                return False
            elements += math.prod(shape)
        if op.symbols() or (op.title in _GENERATORS and elements > MAX_GENERATED):
            return False
        return op.family != "foreign" or _is_folded(node) or self._can_run(node)

    def _can_run(self, node: Node) -> bool:
        """Whether another library's operator can be run here is found out only by trying."""
        try:
            arrays = dict(self.arrays(list(filter(None, node.operands))))
            self._foreign[node.name] = self._results(node, [arrays.get(name) for name in node.operands])
        except Error:
            return False
        return True

    def check(self, wanted: Collection[str]) -> None:
        """Refuse tensors that follow from weights with no values."""
        sources = [node.outputs[0].name for node in self._needed(wanted) if _is_read(node)]
        if missing := [name for name in sources if name not in self.graph.values]:
            raise Error(
                f"there are no values for {counted(len(missing), 'stored tensor')}: {listing(map(quote, missing), 3)}",
                hint="add --weights with the ONNX, .pt2 or safetensors file that has them, or --random-weights",
            )

    def arrays(self, wanted: Collection[str]) -> Iterator[tuple[str, Array]]:
        """Each of the tensors with its value. No array is held for longer than it is needed."""
        self.check(wanted := set(wanted))
        nodes = self._needed(wanted)
        readers = Counter(name for node in nodes for name in self._operands(node))
        held: dict[str, Array] = {}
        for node in nodes:
            operands = [held.get(name) for name in self._operands(node)]
            for name in self._operands(node):
                readers[name] -= 1
                if name and not readers[name]:
                    del held[name]
            for tensor, array in zip(node.outputs, self._results(node, operands), strict=True):
                if readers[tensor.name]:
                    held[tensor.name] = array
                if tensor.name in wanted:
                    yield tensor.name, array

    def _operands(self, node: Node) -> Sequence[str]:
        return () if node.name in self._foreign or _is_folded(node) else node.operands

    def _needed(self, wanted: Collection[str]) -> list[Node]:
        """The nodes that some tensors are computed by, each after its operands and near to its first reader."""
        order: dict[str, Node] = {}
        stack = [(self.graph.producers[name], False) for name in sorted(wanted, reverse=True)]
        while stack:
            node, ready = stack.pop()
            if ready:
                order.setdefault(node.name, node)
            elif node.name not in order:
                stack.append((node, True))
                stack += [(self.graph.producers[name], False) for name in self._operands(node) if name]
        return list(order.values())

    def _results(self, node: Node, operands: Sequence[Array]) -> Sequence[Array]:
        op, first = node.op, node.outputs[0]
        if node.name in self._foreign:
            return self._foreign[node.name]
        if _is_folded(node):
            return [to_array(tensor.type) for tensor in node.outputs]
        if isinstance(op, Input) and op.default is not None:
            default = op.default.numpy(_piece(op.default)) if not _is_read(node) else self.graph.values[first.name]
            return [_as(default, first.dtype)]
        if _is_read(node):
            return [_as(self.graph.value_of(first.name), first.dtype)]
        types = self.graph.operand_types(node)
        regions = [Region.of(t) if name else LEFT_OUT for name, t in zip(node.operands, types, strict=True)]
        at = LocalShards(regions, [Region.of(tensor.type) for tensor in node.outputs])
        with within(str(node)):
            if op.view or op.name == "concat":  # these only move elements, so they need no wider copy
                result = op.numpy(at, *operands)
                results = result if isinstance(result, tuple) else (result,)
            else:
                results = tuple(compute(op, at, [widened(x, t.dtype) for x, t in zip(operands, types, strict=True)]))
        return [_as(array, tensor.dtype) for array, tensor in zip(results, node.outputs, strict=True)]


def _piece(constant: Constant) -> LocalShards:
    return LocalShards([], [Region.whole(integer_shape(constant.shape) or (), constant.dtype)])


def _is_read(node: Node) -> bool:
    """Whether a node's value is one of the graph's `values`."""
    op = node.op.default if isinstance(node.op, Input) else node.op
    return isinstance(op, Weight) or (isinstance(op, Constant) and op.value is None)


def _is_folded(node: Node) -> bool:
    return all(is_known(tensor.type) and not is_symbolic(tensor.type.value or ()) for tensor in node.outputs)


def _as(array: Array, dtype: str) -> Array:
    with np.errstate(all="ignore"):
        return np.asarray(array).astype(numpy_dtype(dtype), copy=False)
