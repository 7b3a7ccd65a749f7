"""Turning a graph's layers into leaves: the words on each tile, and the shapes on its edges.

Layers that compute the same thing get the very same `Appearance` object. Repeats are found by comparing those, so a
difference that is not written on the tile, such as a constant's value, must still give another object.
"""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

from ffcli.analysis.repeats import Read
from ffcli.ir.dim import Dim, product
from ffcli.ir.graph import Node, TaskAxis
from ffcli.ir.names import Names
from ffcli.ir.tensor import Role, Tensor, TensorType
from ffcli.render.picture.leaves.layers import Layer, Layers, is_quantized, is_quantizer
from ffcli.render.picture.leaves.leaf import Appearance, Leaf, PortLabel, Stroke

#: In a longer pipeline, stages that are alike fold as blocks do.
MAX_STAGES_APART = 8
#: A longer formula, or a longer symbol, gets a short name and a line in the picture's key.
MAX_FORMULA, MAX_SYMBOL = 18, 24


class PlanFacts(NamedTuple):
    """What a mesh or a plan adds to a graph's own facts, by the tensor's name."""

    #: The collectives that make a tensor, such as "all-reduce over tensor, 64.0 MiB".
    collectives: Mapping[str, str]
    #: The type that a tensor has when the plan runs, where that is not the graph's.
    dtypes: Mapping[str, str]


def graph_leaves(layers: Layers, remarks: PlanFacts, *, every_mapping: bool, apart: Container[str] = ()) -> list[Leaf]:
    """A leaf for each layer, in topological order. One whose head is in `apart` is like no other."""
    graph = layers.graph
    results, staged = frozenset(graph.outputs), any(node.stage for node in graph.nodes)
    appearances = _Appearances(layers, remarks, every_mapping)
    made_at: dict[str, Read] = {}
    claimed: set[str] = set()
    leaves: list[Leaf] = []
    for layer, (title, scope) in zip(layers.layers, layers.places(), strict=True):
        appearance = appearances.of(layer, is_unique=layer.head.name in apart or layer.head.error is not None)
        nodes = [layer.head, *layer.tail, *layer.peers]
        for node in nodes:  # it grows by the hidden nodes behind it that no earlier leaf has
            for name in node.inputs:
                if name in layers.hidden and (maker := graph.producers[name]).name not in claimed:
                    claimed.add(maker.name)
                    nodes.append(maker)
        tensors = tuple([tensor.name for tensor in _outputs(layer)])
        for port, name in enumerate(tensors):
            made_at[name] = Read(len(leaves), port)
        leaves.append(
            Leaf(
                title or appearance.operator,
                appearance,
                reads=tuple([made_at[name] for name in layer.sources]),
                nodes=tuple([node.name for node in nodes]),
                tensors=tensors,
                scope=scope,
                results=tuple([port for port, name in enumerate(tensors) if name in results]),
                stage=layer.head.stage if staged else None,
            )
        )
    return leaves


def _outputs(layer: Layer) -> Sequence[Tensor]:
    return (*layer.last.outputs, *(peer.outputs[0] for peer in layer.peers)) if layer.peers else layer.last.outputs


class _Appearances:
    """Words a layer's appearance, once for all the layers that compute the same."""

    def __init__(self, layers: Layers, remarks: PlanFacts, every_mapping: bool) -> None:
        self._layers, self._graph, self._remarks, self._every_mapping = layers, layers.graph, remarks, every_mapping
        self._stages_differ = len({node.stage for node in self._graph.nodes}) <= MAX_STAGES_APART
        self._appearances: dict[Hashable, Appearance] = {}
        self._size_names: dict[str, str] = {}
        #: A number for each hidden tensor, equal for two that are computed alike.
        self._kinds: dict[str, int] = {}
        numbers: dict[Hashable, int] = {}
        for node in self._graph.nodes:
            if node.outputs and node.outputs[0].name in layers.hidden:
                computation = self._computation(node), node.op.name == "weight" and layers.is_shared(node)
                for port, tensor in enumerate(node.outputs):
                    key = (computation, port) if tensor.type.value is None else tensor.type
                    self._kinds[tensor.name] = numbers.setdefault(key, len(numbers) + 1)

    def of(self, layer: Layer, *, is_unique: bool) -> Appearance:
        """The appearance of a layer, which like layers share unless it `is_unique`."""
        key: list[Hashable] = [self._computation(layer.head), is_unique and layer.head.name]
        if layer.tail or layer.peers:
            by_type = is_quantized(layer.head)
            key += [self._computation(node, by_type=by_type) for node in (*layer.tail, *layer.peers)]
        if (appearance := self._appearances.get(tuple(key))) is None:
            appearance = self._appearances[tuple(key)] = self._appearance(layer)
        return appearance

    def _computation(self, node: Node, *, by_type: bool = False) -> Hashable:
        """Equal for two nodes only if they, and all that is hidden in them, do the same.

        Scales and zero points are data, like weights, so their values do not tell two layers apart.
        """
        tensors = self._graph.tensors
        if by_type or (node.op.family == "foreign" and (is_quantizer(node) or is_quantized(node))):
            operands: list[Hashable] = [tensors[name].type[:3] for name in node.operands if name]
        else:
            operands = [self._kinds.get(name) or tensors[name].type[:3] for name in node.operands if name]
        op = None if by_type and node.op.name == "scalar_mul" else node.op
        stage = self._stages_differ and node.stage
        return node.op.name, op, stage, node.mapping, node.outputs[0].type[:3], *operands

    def _appearance(self, layer: Layer) -> Appearance:
        head = layer.head
        operator, family = self._layers.operator(head)
        weights = list(self._weight_notes(layer))
        if head.op.family == "parallel":
            notes = [_parallel_note(node) for node in self._parallel_run(head)]
            collectives = self._remarks.collectives.get(head.outputs[0].name)
            operator = collectives or (head.op.name if len(notes) == 1 else "redistribute")
        elif layer.peers:
            operator, notes = f"{len(layer.peers) + 1} inputs", []
        else:
            operator = ", ".join(dict.fromkeys([operator, *_tail_names(layer)]))
            mapping = [axis for axis in head.mapping if self._every_mapping or not _is_told_by_edges(axis)]
            notes = [_window_note(head), *weights, self._quantization_note(layer), *map(task_axis, mapping)]
        # A type is written where it changes.
        known = {self._dtype(name) for name in layer.sources} or {"float32"}
        ports = []
        for tensor in _outputs(layer):
            dtype = self._dtype(tensor.name)
            ports.append(self._port(tensor.type, None if dtype in known else dtype))
        fault = (head.error or "").partition("\n")[0]
        is_layer = bool(weights) or family in ("matrix", "attention", "norm", "parallel") or head.op.name == "input"
        is_layer |= "rotary" in operator.lower()
        return Appearance(operator, family, tuple(filter(None, notes)), tuple(ports), is_layer or bool(fault), fault)

    def _dtype(self, name: str) -> str | None:
        return self._remarks.dtypes.get(name) or self._graph.tensors[name].type.dtype

    def _parallel_run(self, node: Node) -> list[Node]:
        """A parallel operator, after the hidden ones that form one redistribution with it."""
        run = [node]
        while run[-1].inputs[0] in self._layers.hidden:
            maker = self._graph.producers[run[-1].inputs[0]]
            if maker.op.family != "parallel":
                break
            run.append(maker)
        return run[::-1]

    def _weight_notes(self, layer: Layer) -> Iterator[str]:
        """One line for each shape: `weight, bias [768]`. A batch norm in a layer's tail needs none."""
        roles: dict[str, list[str]] = {}
        for node, index, weight in self._layers.weights_of(layer):
            if node is not layer.head and node.op.name == "batch_norm":
                continue
            name, role = node.operands[index], node.op.operand_name(index)
            if role not in node.op.weight_names():
                role = "bias" if node is not layer.head and node.op.name == "add" else "weight"
            words = list(self._port(_as_read(weight, self._graph.tensors[name].type, node is layer.head)).lines)
            if collectives := self._remarks.collectives.get(name):
                words.append(collectives)
            if self._layers.is_shared(weight):
                words.append("shared")
            roles.setdefault(", ".join(words), []).append(role)
        for shape, names in roles.items():
            are_few = len(set(names)) == len(names) < 3
            yield f"{', '.join(names) if are_few else f'{len(names)} weights'} {shape}"

    def _quantization_note(self, layer: Layer) -> str:
        """The integer types that a layer's operands and weights are held in."""
        head, codes = layer.head, []
        if head.op.family == "foreign" and (bits := head.op.attrs()["attributes"].get("bits")):
            return f"quantized: {bits}-bit"
        takes_codes = is_quantized(head) or any(map(is_quantizer, layer.tail))
        for name in filter(None, head.operands):
            maker = self._graph.producers[name]
            if name in self._layers.hidden and is_quantizer(maker):
                codes += [self._dtype(name), self._dtype(maker.inputs[0])]
            elif takes_codes and maker.op.name != "constant":
                codes.append(self._dtype(name))
        narrow = sorted({code for code in codes if code and not code.endswith(("32", "64", "float16"))})
        return f"quantized: {', '.join(narrow)}" if narrow else ""

    def _port(self, tensor: TensorType, dtype: str | None = None) -> PortLabel:
        """`[batch/2, 512]` for two slices along the batch, with a second line for partial sums and copies."""
        if tensor.shape is None:
            return PortLabel(("unknown shape" if tensor.lacks_shape else str(tensor.dtype),))
        pieces = tensor.degrees
        sizes, named = [], {}
        for size, slices in zip(tensor.shape, pieces.shard, strict=True):
            text = self._size_name(size)
            if text != str(size):
                named[text] = str(size)
            sizes.append(text if slices == 1 else f"({text})/{slices}" if " " in text else f"{text}/{slices}")
        lines = [f"[{', '.join(sizes)}]" + (f" {dtype}" if dtype else "")]
        replicas = ((pieces.sum, "partial sums"), (pieces.copy, "copies"))
        if counts := [f"{count} {noun}" for count, noun in replicas if count > 1]:
            lines.append(", ".join(counts))
        stroke: Stroke = "sums" if pieces.sum > 1 else "pieces" if pieces.pieces > 1 else "whole"
        return PortLabel(tuple(lines), stroke, tuple(named.items()))

    def _size_name(self, size: Dim) -> str:
        text = str(size)
        if isinstance(size, int) or len(text) <= (MAX_SYMBOL if text.isidentifier() else MAX_FORMULA):
            return text
        if text not in self._size_names:
            self._size_names[text] = Names(self._graph.symbols).unused(f"n{len(self._size_names) + 1}")
        return self._size_names[text]


def _tail_names(layer: Layer) -> Iterator[str]:
    """What follows the head's operator. A bias and a rescaling are told by the notes."""
    for node in (layer.head, *layer.tail):
        if (
            node is not layer.head
            and not is_quantizer(node)
            and node.op.name not in ("add", "mul", "scalar_mul", "cast")
        ):
            yield node.op.title
        if node.op.fused:
            yield node.op.fused


def _window_note(node: Node) -> str:
    """`3x3, stride 2, 32 groups` for a convolution or a pooling."""
    if node.op.family == "foreign":
        given = node.op.attrs()["attributes"]
        names = {"kernel": "kernel_shape", "stride": "strides", "dilation": "dilations", "groups": "group"}
        attrs = {ours: given.get(theirs) for ours, theirs in names.items()}
    else:
        attrs = vars(node.op)
    if not isinstance(kernel := attrs.get("kernel"), list | tuple):
        return ""
    rank = len(node.outputs[0].type.shape or ()) - 2
    sides = list(kernel) * rank if len(kernel) == 1 and rank > 1 else kernel
    words = ["x".join(map(str, sides)) if len(sides) > 1 else f"kernel {sides[0]}"] if sides else []
    # A pooling of ours with no stride moves by its window.
    stride = attrs.get("stride") or (kernel if node.op.family == "reduction" else None)
    for name, steps in (("stride", stride), ("dilation", attrs.get("dilation"))):
        if isinstance(steps, list | tuple) and any(step != 1 for step in steps):
            words.append(f"{name} {steps[0] if all(s == steps[0] for s in steps) else 'x'.join(map(str, steps))}")
    if attrs.get("groups") not in (None, 1):
        words.append(f"{attrs['groups']} groups")
    return ", ".join(words)


def _as_read(weight: Node, read: TensorType, by_head: bool) -> TensorType:
    """A weight as its layer sees it, unless that is a broadcast or a part of it."""
    stored = weight.outputs[0].type
    is_whole = read.shape is not None and product(read.shape) == product(stored.dims)
    return read if is_whole and by_head else stored


def _is_told_by_edges(axis: TaskAxis) -> bool:
    """Whether all operands are split alike, or the first passes through as it is split and the rest are replicated."""
    if "sum" in axis.outputs:
        return False
    first = axis.inputs[:1]
    passes_through = set(axis.outputs) == set(first) and set(axis.inputs) <= {*first, "copy"}
    return passes_through or len(set(axis.inputs)) <= 1


def _parallel_note(node: Node) -> str:
    attrs = node.op.attrs()
    axis = f" axis {attrs['axis']}," if "axis" in attrs else ""
    over = f" over {', '.join(attrs['mesh_axes'])}" if attrs.get("mesh_axes") else ""
    return f"{node.op.name}{axis} {attrs['degree']}-way{over}"


def task_axis(axis: TaskAxis) -> str:
    """`tensor 4-way: copy, axis 0 → axis 2`: the role of each operand, then of each output."""
    return f"{' '.join(axis.mesh_axes)} {axis.degree}-way: {_roles(axis.inputs)} → {_roles(axis.outputs)}".lstrip()


def _roles(roles: Sequence[Role]) -> str:
    return ", ".join(f"axis {role}" if isinstance(role, int) else role for role in roles)
