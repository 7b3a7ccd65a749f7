"""The dataflow graph. It is made by an assembler, so every tensor in one has its type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from importlib import import_module
from typing import Any, NamedTuple

from ffcli.errors import Error
from ffcli.ir.arrays import Values
from ffcli.ir.constraints import Condition
from ffcli.ir.dim import symbols
from ffcli.ir.frozen import FrozenMap
from ffcli.ir.op import Op
from ffcli.ir.tensor import OMITTED, Role, Tensor, TensorType, spell_shape
from ffcli.lazy import Array
from ffcli.text import quote

MAX_NODES = 1_000_000
MAX_DEVICES = 1 << 20


class MeshAxis(NamedTuple):
    """One dimension of the grid of devices, such as `data` or `tensor`."""

    name: str
    size: int


Mesh = tuple[MeshAxis, ...]


def mesh_size(mesh: Mesh) -> int:
    """The number of devices in a mesh. No mesh is one device."""
    return math.prod(axis.size for axis in mesh)


class TaskAxis(NamedTuple):
    """One axis of an operator's grid of tasks, with the role that each operand and output has along it."""

    degree: int
    inputs: tuple[Role, ...]
    outputs: tuple[Role, ...]
    mesh_axes: tuple[str, ...] = ()


@dataclass(frozen=True, slots=True)
class Node:
    """An operator applied to tensors. An input that is `""` is an optional one, left out."""

    name: str
    op: Op
    inputs: tuple[str, ...]
    outputs: tuple[Tensor, ...]
    scope: tuple[str, ...] = ()
    mapping: tuple[TaskAxis, ...] = ()
    stage: int = 0
    #: Why its outputs are unknown, where inference was told to keep going past a fault.
    error: str | None = None

    @property
    def operands(self) -> Sequence[str]:
        """The inputs that the operator computes with."""
        return self.op.operands_among(self.inputs)

    def __str__(self) -> str:
        return f"node {quote(self.name)} ({self.op.name})"


@dataclass(frozen=True, repr=False)
class Graph:
    """Nodes in topological order, and the names of the tensors that are the model's results."""

    name: str
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    constraints: tuple[Condition, ...] = ()
    mesh: Mesh = ()
    #: The planner's record, which only the planner interprets.
    plan: FrozenMap | None = None
    #: What the model's file stores for its weights, large constants and inputs' defaults. Graph files hold none.
    values: Values = field(default_factory=Values, compare=False)
    #: What an exported model says of itself: its exporter, or an ONNX file's opset and its authors' notes.
    metadata: FrozenMap = field(default_factory=FrozenMap, compare=False)
    #: For each input, the symbol that each of its sizes was before `bind` gave it a value, or None.
    axis_names: FrozenMap = field(default_factory=FrozenMap, compare=False)

    def __repr__(self) -> str:
        return f"<Graph {quote(self.name)} of {len(self.nodes)} nodes>"

    def _repr_svg_(self) -> str:
        """What a notebook shows. Drawing is a layer above this one, so it is looked up only when asked for."""
        svg: str = import_module("ffcli").to_svg(self)
        return svg

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.__dataclass_fields__}

    @cached_property
    def tensors(self) -> Mapping[str, Tensor]:
        """Every tensor, by name."""
        return {tensor.name: tensor for node in self.nodes for tensor in node.outputs}

    @cached_property
    def producers(self) -> Mapping[str, Node]:
        """The node that makes each tensor."""
        return {tensor.name: node for node in self.nodes for tensor in node.outputs}

    @cached_property
    def consumers(self) -> Mapping[str, Sequence[Node]]:
        """The nodes that read each tensor, each one once."""
        readers: dict[str, list[Node]] = {name: [] for name in self.tensors}
        for node in self.nodes:
            for name in dict.fromkeys(filter(None, node.inputs)):
                readers[name].append(node)
        return readers

    @cached_property
    def symbols(self) -> tuple[str, ...]:
        """The symbols that have no value yet, in alphabetical order."""
        in_shapes = symbols(size for tensor in self.tensors.values() for size in tensor.type.shape or ())
        in_attrs = (op.symbols() for op in {id(node.op): node.op for node in self.nodes}.values())
        in_constraints = (constraint.symbols for constraint in self.constraints)
        return tuple(sorted(in_shapes.union(*in_constraints, *in_attrs)))

    def operand_types(self, node: Node) -> list[TensorType]:
        """The types of a node's operands, with `OMITTED` for each that is left out."""
        return [self.tensors[name].type if name else OMITTED for name in node.operands]

    def value_of(self, name: str) -> Array:
        """`values[name]`, held to the shape of the tensor of that name, since it may be from another file."""
        array, shape = self.values[name], self.tensors[name].type.shape
        if shape is None:
            return array
        sizes = zip(shape, array.shape, strict=False)
        if len(shape) != array.ndim or any(isinstance(ours, int) and ours != stored for ours, stored in sizes):
            cause = f"{quote(name)} is {spell_shape(shape)}, but its stored value is {spell_shape(array.shape)}"
            raise Error(cause, hint="values go by name; are they this model's, with the same --set?")
        return array

    def edges(self) -> Iterator[tuple[Node, Node]]:
        """Producer and consumer, once for each input of each node."""
        return ((self.producers[name], node) for node in self.nodes for name in node.inputs if name)
