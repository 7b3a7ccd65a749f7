"""The state of writing one graph's nodes: what each tensor is called in the file, and which ones exist yet."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ffcli.errors import Error
from ffcli.formats.onnx.writing.emitter import Emitter
from ffcli.formats.onnx.writing.sizes import RuntimeSizes
from ffcli.formats.onnx.writing.stored import Stored
from ffcli.ir.dim import Expr, symbols
from ffcli.ir.dtype import is_integer, numpy_dtype
from ffcli.ir.graph import Graph, Node
from ffcli.ir.names import Names
from ffcli.ir.tensor import Shape, TensorType, integer_shape
from ffcli.ir.values import is_known, is_symbolic, to_array
from ffcli.ops.constant import Constant
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx.table import TABLE
from ffcli.ops.source import Input


def needs_onnxruntime(graph: Graph) -> bool:
    """Whether a graph has operators of that runtime's own, so that writing more of them loses nothing."""
    return any(isinstance(node.op, Onnx) and node.op.domain == "com.microsoft" for node in graph.nodes)


class NodeWriter:
    """Writes nodes in order. A tensor that is known, as numbers or as formulas, is made when it is first read."""

    def __init__(self, graph: Graph, opset: int) -> None:
        self.graph = graph
        self.emitter = Emitter(opset, Names(graph.tensors, {node.name for node in graph.nodes}))
        self.emitter.dtypes.update((name, tensor.type.dtype) for name, tensor in graph.tensors.items())
        self.sizes = RuntimeSizes(self.emitter)
        self.stored = Stored(graph)
        self.for_onnxruntime = needs_onnxruntime(graph)
        self._spelt: dict[str, str] = {"": ""}
        #: The symbols in the inputs' shapes. Any other depends on data.
        self.given_symbols: frozenset[str] = frozenset()
        for node in graph.nodes:
            if isinstance(node.op, Input):
                self.note(node)
                self.given_symbols |= symbols(node.op.shape or ())

    def is_implied(self, node: Node) -> bool:
        """Whether a node needs none in the file, since its outputs are inputs, are stored, or follow from sizes."""
        if isinstance(node.op, Input | Constant) or node.outputs[0].name in self.stored.names:
            return True
        types = [tensor.type for tensor in node.outputs]
        return all(is_known(t) and (is_integer(t.dtype) or not is_symbolic(t.value or ())) for t in types)

    def note(self, node: Node) -> None:
        """Record that a node's outputs are in the file under their own names."""
        for tensor in node.outputs:
            self._spelt[tensor.name] = tensor.name
            self.sizes.note(tensor.name, tensor.type.shape)

    def tensor(self, name: str) -> str:
        """What the file calls one of the graph's tensors."""
        if name not in self._spelt:
            self._spelt[name] = self._known(name)
        return self._spelt[name]

    def is_stored(self, name: str) -> bool:
        """Whether the file reads a tensor whose numbers are still to be computed."""
        return name in self.stored.names and name not in self.emitter.constants and self._spelt.get(name) == name

    def operands(self, node: Node) -> list[str]:
        """What the file calls a node's operands."""
        return [self.tensor(name) for name in node.operands]

    def operand_type(self, node: Node, index: int = 0) -> TensorType:
        """The type of one of a node's operands."""
        return self.graph.tensors[node.operands[index]].type

    def write(self, node: Node, kind: str | None = None, inputs: Sequence[str] | None = None, /, **given: Any) -> None:
        """Write a node: by default as the table's type, on its own operands."""
        inputs = self.operands(node) if inputs is None else inputs
        outputs = [tensor.name for tensor in node.outputs]
        self.emitter.node(node.name, kind or TABLE[node.op.name].type, inputs, outputs, given)

    def _known(self, name: str) -> str:
        tensor, op = self.graph.tensors[name].type, self.graph.producers[name].op
        if isinstance(op, Constant):
            tensor = tensor._replace(value=op.value)
        if tensor.value is not None and is_known(tensor):
            if is_symbolic(tensor.value):
                return self._from_formulas(tensor, tensor.value)
            return self.emitter.constant(to_array(tensor), name)
        if name not in self.stored.names:
            raise Error("a constant has a shape that is not fixed")
        return name

    def _from_formulas(self, tensor: TensorType, elements: Sequence[Any]) -> str:
        emitter, dtype = self.emitter, str(tensor.dtype)
        shape: Shape = integer_shape(tensor.shape) or ()
        if not shape:
            return emitter.cast(emitter.tensor(self.sizes.scalar(elements[0])), dtype)
        fractions = [x if isinstance(x, float) else 0 for x in elements]
        sizes = [x if isinstance(x, Expr) else 0 if isinstance(x, float) else int(x) for x in elements]
        made = emitter.cast(emitter.tensor(self.sizes.vector(sizes)), dtype)
        if any(fractions):
            made = emitter.helper("Add", made, emitter.constant(np.array(fractions, numpy_dtype(dtype))))
        return made if len(shape) == 1 else emitter.helper("Reshape", made, shape=shape)
