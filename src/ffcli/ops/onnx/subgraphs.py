"""Inference through a subgraph, and what may be said outside it of the types found inside."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeVar

from ffcli.errors import Error, within
from ffcli.ir import dim
from ffcli.ir.constraints import Condition
from ffcli.ir.dim import Dim, Expr
from ffcli.ir.ratio import Ratio
from ffcli.ir.tensor import OMITTED, Contents, TensorType
from ffcli.ops.foreign import Onnx
from ffcli.ops.onnx import rules
from ffcli.ops.onnx.call import Call
from ffcli.ops.onnx.standard import inner_call
from ffcli.text import quote

T = TypeVar("T")


class Result(NamedTuple):
    """The types of a subgraph's outputs, and the multiply-accumulates of one pass through it."""

    outputs: Sequence[TensorType]
    macs: Dim | None


def inner_operator(node: Mapping[str, Any]) -> Onnx:
    """The operator of a subgraph's node. Its inputs are the node's `inputs` and then its `captures`."""
    fields = {key: node[key] for key in ("domain", "type", "opset", "attributes", "captures") if key in node}
    return Onnx.parse(fields | {"outputs": [place for place, name in enumerate(node["outputs"]) if name]}, "field")


class Body:
    """A subgraph of a node. Sizes that only have a meaning inside it are symbols of its own `sizes`."""

    def __init__(self, n: Call, attribute: str) -> None:
        self.outer, self.attribute, self.graph = n, attribute, n[attribute]["graph"]
        self.sizes = n.sizes.scratch()

    def run(self, arguments: Sequence[TensorType]) -> Result:
        n = self.outer
        types = dict(zip(n.captures, n.operands[len(n.operands) - len(n.captures) :], strict=True))
        if len(arguments) != len(self.graph["inputs"]):
            raise Error(f"its {self.attribute} takes {len(self.graph['inputs'])} inputs, but gets {len(arguments)}")
        types |= {"": OMITTED} | dict(zip(self.graph["inputs"], arguments, strict=True))
        total: Dim | None = 0
        for node in self.graph["nodes"]:
            with within(f"{self.attribute}: node {quote(node['name'])} ({node['type']})"):
                operands = [types[name] for name in (*node["inputs"], *node.get("captures", ()))]
                call = replace(inner_call(node, operands, n), sizes=self.sizes)
                outputs = rules.infer(call)
                count = rules.macs(call, outputs[0].shape)
            types.update(zip(filter(None, node["outputs"]), outputs, strict=True))
            total = None if total is None or count is None else total + count
        return Result([types[name] for name in self.graph["outputs"]], self.outside(total))

    def pass_on(self, constraints: Iterable[Condition]) -> None:
        """Demand outside what was assumed inside, of a subgraph that is sure to run."""
        for constraint in constraints:
            if constraint.symbols.isdisjoint(self.sizes.fresh_symbols):
                self.outer.sizes.require(constraint, f"its {self.attribute} needs {quote(str(constraint))}")

    def outside(self, size: T) -> T | None:
        """A size or an element, unless it has a meaning only inside."""
        parts = (size.numerator, size.denominator) if isinstance(size, Ratio) else (size,)
        return size if dim.symbols(parts).isdisjoint(self.sizes.fresh_symbols) else None

    def exported(self, tensor: TensorType) -> TensorType:
        """A type as it is outside, with a fresh symbol for each size that has a meaning only inside."""
        shape = tensor.shape and self.outer.filled([self.outside(size) for size in tensor.shape])
        value = tensor.value and tuple(map(self.outside, tensor.value))
        return TensorType(shape, tensor.dtype, value=value, contents=self.exported_contents(tensor.contents))

    def exported_contents(self, contents: Contents | None) -> Contents | None:
        if contents is None:
            return None
        shape = contents.shape and tuple(map(self.outside, contents.shape))
        inner = (part for item in contents.items or () for part in (*(item.shape or ()), *(item.value or ())))
        plain = all(self.outside(part) is part for part in inner if isinstance(part, Expr | Ratio))
        return Contents(shape, contents.dtype, self.outside(contents.length), contents.items if plain else None)
