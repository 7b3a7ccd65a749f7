"""The builder that models are written on."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, Protocol

import ffcli.ops  # noqa: F401
from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.errors import Error, unknown, within
from ffcli.ir.dim import Dim
from ffcli.ir.dim_syntax import to_constraint
from ffcli.ir.graph import Graph, MeshAxis
from ffcli.ir.initializer import to_initializer
from ffcli.ir.op import OPERATORS, Op, find_operator
from ffcli.ir.tensor import Tensor
from ffcli.text import quote


class Layer(Protocol):
    """The type of a builder's method for an operator, such as `b.linear`."""

    def __call__(self, *args: Any, name: str | None = None, **attrs: Any) -> Tensor: ...


class GraphBuilder:
    """Builds a graph layer by layer, and infers each one's shape as it is added.

    Every operator is a method: `b.linear(x, 128, activation="relu", name="up")`. Tensors come first, then
    attributes, by position or by name. Weights that are left out are made, and `initializers` may map
    their names to something other than PyTorch's defaults. Several outputs come back as a tuple.
    """

    def __init__(self, name: str = "model", *, mesh: Mapping[str, int] | None = None) -> None:
        self._name = name
        self._assembler = Assembler(tuple(MeshAxis(*axis) for axis in (mesh or {}).items()))
        self._scope: tuple[str, ...] = ()

    @contextmanager
    def scope(self, *parts: str | int) -> Iterator[None]:
        """Put `parts` in front of the names made in the block. Tables and pictures group by them."""
        outer = self._scope
        self._scope += tuple(map(str, parts))
        try:
            yield
        finally:
            self._scope = outer

    def apply(
        self,
        op: str,
        /,
        *args: Any,
        name: str | None = None,
        initializers: Mapping[str, Any] | None = None,
        create_grad: bool = True,
        **attrs: Any,
    ) -> tuple[Tensor, ...]:
        """Add an operator by its name, and return all of its outputs."""
        kind = find_operator(op)
        path = ".".join((*self._scope, name or kind.name))
        path = path if name else self._assembler.names.unused(path)
        with within(f"node {quote(path)} ({kind.name})"):
            inputs, values = self._operands(args)
            operator = kind.parse_attributes(_named(kind, values, attrs))
            chosen = {weight: to_initializer(value) for weight, value in (initializers or {}).items()}
            for weight in chosen:
                if weight not in operator.weight_names():
                    raise unknown("weight", weight, operator.weight_names())
        count = operator.output_count
        outputs = [Stated(path if count == 1 else f"{path}.{i}", create_grad=create_grad) for i in range(count)]
        node = self._assembler.add(path, operator, inputs, outputs, scope=self._scope, initializers=chosen, spelt=op)
        return node.outputs

    def split(
        self, x: Tensor, sizes: Sequence[Dim | str], axis: int = 0, *, name: str | None = None
    ) -> tuple[Tensor, ...]:
        """The parts of `x` along `axis`, one for each of `sizes`."""
        return self.apply("split", x, sizes, axis, name=name)

    def assume(self, constraint: str) -> None:
        """Record what the model needs of its symbols, such as `"seq <= 1024"`. Binding them may not break it."""
        self._assembler.assume(to_constraint(constraint))

    def build(self, *outputs: Tensor) -> Graph:
        """The graph so far. By default its outputs are the tensors that nothing reads."""
        return self._assembler.finish(self._name, self._operands(outputs)[0] or None)

    def __getattr__(self, op: str) -> Layer:
        if op not in OPERATORS:
            raise AttributeError(str(unknown("operator", op, OPERATORS, hint="`ffcli list-ops` lists them")))
        return partial(self._layer, op)

    def __dir__(self) -> list[str]:
        return [*super().__dir__(), *OPERATORS]

    def _layer(self, op: str, /, *args: Any, **attrs: Any) -> Any:
        outputs = self.apply(op, *args, **attrs)
        return outputs[0] if len(outputs) == 1 else outputs

    def _operands(self, args: Sequence[Any]) -> tuple[list[str], list[Any]]:
        """The names of the tensors among the arguments, alone or in lists, and the other arguments."""
        inputs, values = [], []
        for arg in args:
            items = arg if isinstance(arg, list | tuple) else [arg]
            tensors = [item for item in items if isinstance(item, Tensor)]
            if not tensors or len(tensors) < len(items):
                values.append(arg)
                continue
            for tensor in tensors:
                if self._assembler.tensors.get(tensor.name) is not tensor:
                    raise Error(f"tensor {quote(tensor.name)} was made by another builder")
                inputs.append(tensor.name)
        return inputs, values


def _named(kind: type[Op], values: Sequence[Any], attrs: Mapping[str, Any]) -> dict[str, Any]:
    if len(values) > len(kind.model_fields):
        raise Error(f"expected at most {len(kind.model_fields)} attributes, found {len(values)}")
    positional = dict(zip(kind.model_fields, values, strict=False))
    for key in attrs:
        if key in positional:
            raise Error(f"attribute {quote(key)} is given twice")
    return positional | dict(attrs)
