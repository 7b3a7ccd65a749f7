"""Where sizes come from: the node that made each fresh symbol, and the path of a size that does not fit.

No operator says which axis of an operand an axis of its result follows. Its shape rule does: put a new symbol in
place of the operand's size, infer again, and see whether the symbol comes out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ffcli.builder.inference import infer
from ffcli.errors import Error, Mismatch
from ffcli.ir.dim import Dim, product, symbol, symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op
from ffcli.ir.sizes import Sizes
from ffcli.ir.tensor import OMITTED, Tensor, TensorType, with_size
from ffcli.ops.constant import Constant
from ffcli.ops.source import Input, ShapeOf, Weight
from ffcli.text import listing, quote

#: How many of a size's latest changes are listed.
MAX_CHANGES = 4
#: How many nodes a size is followed back through.
MAX_FOLLOWED = 2_000

_PROBE = "?probe"
#: How many operands of a node, and elements of an operand, are tried.
_MAX_PROBED = 16


class _Axis(NamedTuple):
    """One axis of one of a node's operands."""

    operand: int
    axis: int


def fresh_symbols(graph: Graph) -> dict[str, Node]:
    """Each symbol that no input or attribute brings in, with the node whose result first has it."""
    made: dict[str, Node] = {}
    seen: set[str] = set()
    shapes: set[object] = set()
    for node in graph.nodes:
        for tensor in node.outputs:
            if tensor.type.shape in shapes:
                continue
            shapes.add(tensor.type.shape)
            if new := symbols(tensor.type.shape or ()) - seen:
                seen |= new
                made.update(dict.fromkeys(sorted(new - node.op.symbols()), node))
    return made


def trace(error: Error, op: Op, inputs: Sequence[str], nodes: Mapping[str, Node]) -> list[str]:
    """Lines that say where the sizes in a node's error arose. `nodes` are those that come before it."""
    if not isinstance(error, Mismatch):
        return []
    tracer = _Tracer(nodes)
    names = op.operands_among(inputs)
    types = tracer.types(names)
    culprits: list[_Axis] = []
    for size in error.sizes:
        places = [place for place in _axes(types) if _size(types, place) == size and place not in culprits]
        matter = (place for place in places if _failure(op, _probed(types, place)) != error.cause)
        culprits += [place] if (place := next(matter, None)) else []
    if not culprits and len(types) == 1:  # the sizes are products, as in a reshape
        culprits = [place for place in _axes(types) if _size(types, place) != 1][-4:]
    return [line for place in culprits for line in tracer.lines(names[place.operand], place.axis)]


class _Tracer:
    def __init__(self, nodes: Mapping[str, Node]) -> None:
        self.producers = {tensor.name: (node, tensor) for node in nodes.values() for tensor in node.outputs}

    def types(self, names: Sequence[str]) -> list[TensorType]:
        """The types of tensors, each as if in one piece."""
        return [self.producers[name][1].type._replace(parallel=None) if name else OMITTED for name in names]

    def lines(self, name: str, axis: int) -> list[str]:
        """The history of one size, the latest change first."""
        heading = f"{self.producers[name][1].shape[axis]} is axis {axis} of {quote(name)}"
        if isinstance(self.producers[name][0].op, Input | Weight | Constant):
            return []  # the list of operands has said it all
        changes: list[str] = []
        for _ in range(MAX_FOLLOWED):
            node, tensor = self.producers[name]
            size, types = tensor.shape[axis], self.types(node.operands)
            sources = _sources(node, types, tensor, axis)
            if not sources and (measured := self._measured(node, tensor, axis)):
                name, axis = measured
                if (read := self.producers[name][1].shape[axis]) != size:
                    changes.append(f"{_label(node)} made {size} from {read}, which is axis {axis} of {quote(name)}")
                continue
            if not (sources := sources or _by_position(node, types, tensor, axis)):
                origin = _origin(node, tensor, axis)
                break
            before = [_size(types, place) for place in sources]
            if size not in before:
                changes.append(f"{_label(node)} made {size} from {listing(map(str, before))}")
            followed = sources[before.index(size) if size in before else -1]
            name, axis = node.operands[followed.operand], followed.axis
        else:
            origin = f"before that, it is axis {axis} of {quote(name)}"
        if len(changes) > MAX_CHANGES + 1:
            changes[MAX_CHANGES:] = [f"({len(changes) - MAX_CHANGES} earlier changes)"]
        if not changes:
            return [f"{heading}: {origin}"]
        return [f"{heading}:", *(f"  {line}" for line in (*changes, origin))]

    def _measured(self, node: Node, output: Tensor, axis: int) -> tuple[str, int] | None:
        """The tensor and the axis that an exporter read a size from, to compute the target of a reshape or the like."""
        from_end = axis - len(output.shape)
        for name in filter(None, node.inputs[len(node.operands) :]):
            target = self.producers[name][1].type.value or ()
            if len(target) >= -from_end and target[from_end] == output.shape[axis]:
                return self._read_from(name, len(target) + from_end)
        return None

    def _read_from(self, name: str, index: int) -> tuple[str, int] | None:
        """Follow one element of a tensor of sizes back to the `shape` node that it was computed from."""
        pending = [(name, index)]
        seen: set[tuple[str, int]] = set()
        while pending and len(seen) < MAX_FOLLOWED:
            if (element := pending.pop()) in seen:
                continue
            seen.add(element)
            node, tensor = self.producers[element[0]]
            types = self.types(node.operands)
            if isinstance(node.op, ShapeOf):
                return node.operands[0], range(len(types[0].dims))[node.op.start : node.op.end][element[1]]
            inner = _element_sources(node, types, tensor, element[1])
            pending += [(node.operands[operand], place) for operand, place in reversed(inner)]
        return None


def _element_sources(node: Node, types: Sequence[TensorType], output: Tensor, index: int) -> list[tuple[int, int]]:
    """The operands' elements that one element of a small result follows from, by the same probing as for axes."""
    which = node.outputs.index(output)
    found = []
    for operand, tensor in enumerate(types[:_MAX_PROBED]):
        value = tensor.value or ()
        for place in range(min(len(value), _MAX_PROBED)):
            probed = list(types)
            probed[operand] = tensor._replace(value=(*value[:place], symbol(_PROBE), *value[place + 1 :]))
            try:
                result = infer(node.op, probed, (), Sizes()).outputs[which].value or ()
            except Error:
                continue
            if index < len(result) and _PROBE in str(result[index]):
                found.append((operand, place))
    return found


def _label(node: Node) -> str:
    return f"node {quote(node.name)} ({node.op.title})"


def _origin(node: Node, tensor: Tensor, axis: int) -> str:
    size = tensor.shape[axis]
    if isinstance(node.op, Input | Weight | Constant):
        return f"the {node.op.name} {quote(tensor.name)} has {size} along axis {axis}"
    return f"{_label(node)} set it to {size}"


def _sources(node: Node, types: Sequence[TensorType], output: Tensor, axis: int) -> list[_Axis]:
    """The operands' axes that an axis of a node's result follows from."""
    which = node.outputs.index(output)
    found = []
    for place in _axes(types):
        try:
            shape = node.op.infer(Sizes(), _probed(types, place))[which].shape
        except Error:
            continue
        if shape is not None and len(shape) == len(output.shape) and _PROBE in symbols([shape[axis]]):
            found.append(place)
    return found


def _by_position(node: Node, types: Sequence[TensorType], output: Tensor, axis: int) -> list[_Axis]:
    """For rules that take a size from elsewhere too: from the other side of a sum, or from a reshape's target."""
    shape = output.shape
    for place in _axes(types):
        operand = types[place.operand].dims
        same = _size(types, place) == shape[axis]
        if node.op.name == "reshape":
            if same and product(operand[: place.axis]) == product(shape[:axis]):
                return [place]
            continue
        aligned = node.op.family != "matrix" and place.axis - len(operand) == axis - len(shape)
        if aligned and (same or node.op.name == "resize"):
            return [place]
    return []


def _axes(types: Sequence[TensorType]) -> Iterator[_Axis]:
    for operand, tensor in enumerate(types[:_MAX_PROBED]):
        for axis in range(len(tensor.shape or ())):
            yield _Axis(operand, axis)


def _size(types: Sequence[TensorType], place: _Axis) -> Dim:
    return types[place.operand].dims[place.axis]


def _probed(types: Sequence[TensorType], place: _Axis) -> list[TensorType]:
    """The types, with a new symbol in one place."""
    probed = list(types)
    tensor = types[place.operand]
    probed[place.operand] = TensorType(with_size(tensor.dims, place.axis, symbol(_PROBE)), tensor.dtype)
    return probed


def _failure(op: Op, types: Sequence[TensorType]) -> str | None:
    try:
        infer(op, [None if tensor is OMITTED else tensor for tensor in types], (), Sizes())
    except Error as error:
        return error.cause
    return None
