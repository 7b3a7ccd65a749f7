"""Where every tensor of a model lies on a mesh, and how that follows from one split for each kind of parallelism."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ffcli.ir.tensor import Layout, Role
from ffcli.ops.attention import Attending
from ffcli.parallel.routes import summed, with_role
from ffcli.parallel.splits import COPY, Split
from ffcli.step.choices import Choices
from ffcli.step.mesh import CONTEXT, DATA, TENSOR, DeviceMesh
from ffcli.step.model import Model, NodeKind, TensorInfo


class NodeLayouts(NamedTuple):
    """How a node reads its operands and makes its outputs.

    Under expert parallelism the tokens of an `experts` node are given as they lie before they are dispatched and
    after they are combined, which is as they lie in the nodes around it.
    """

    inputs: tuple[Layout, ...]
    outputs: tuple[Layout, ...]


@dataclass(frozen=True)
class Sharding:
    """The layouts of one model on one mesh."""

    model: Model
    mesh: DeviceMesh
    #: In the order of `model.nodes`.
    nodes: Sequence[NodeLayouts]
    #: The weights that are not simply held as their first reader reads them.
    weights: Mapping[str, Layout]
    #: How each of `model.results` that is computed is left, for the loss.
    results: Mapping[str, Layout]

    def made(self, name: str) -> Layout | None:
        """How a tensor is made, or a weight is held once gathered. Every device has the whole of another source."""
        if maker := self.model.makers.get(name):
            return self.nodes[maker[0]].outputs[maker[1]]
        if name in self.weights:
            return self.weights[name]
        if name in self.model.weights and name in self.model.readers:
            node_id, slot = self.model.readers[name][0]
            return self.nodes[node_id].inputs[slot]
        return None


def node_layouts(kind: NodeKind, choices: Choices, along_tensor: Split) -> NodeLayouts | None:
    """A node's layouts, given its split along the tensor axes. None if that split does not divide the work evenly.

    Along the data axes it splits the batch, and along the context axes the sequence, or under Ulysses attention's
    heads. Where it cannot, it makes copies.
    """
    mesh, copy = choices.mesh, kind.splits.allowed[COPY]
    along = dict.fromkeys(mesh.order, copy)
    along.update(dict.fromkeys(mesh.of(DATA), kind.batch or copy))
    along.update(dict.fromkeys(mesh.of(TENSOR), along_tensor))
    inner: tuple[str, ...] = ()
    if mesh.of(CONTEXT):
        by_heads = choices.context_style == "ulysses" and isinstance(kind.op, Attending)
        for split in [*(head_splits(kind) if by_heads else ()), kind.sequence or copy, copy]:
            along.update(dict.fromkeys(mesh.of(CONTEXT), split))
            if _divides(kind, along, mesh):
                # Ulysses deals out the heads that tensor parallelism left a device.
                inner = mesh.of(CONTEXT) if by_heads and split != kind.sequence else ()
                break
    if not _divides(kind, along, mesh):
        return None

    # The axes of one dimension nest as its factors do, and those of one factor as the mesh's do.
    factors = list(kind.splits.allowed)
    nested = sorted(along, key=lambda axis: (factors.index(along[axis].name), axis in inner))

    def layout(rank: int, roles: Mapping[str, Role]) -> Layout:
        sliced = [(axis, roles[axis]) for axis in nested if isinstance(roles[axis], int)]
        others = [(axis, role) for axis, role in roles.items() if not isinstance(role, int)]
        return Layout.of(rank, sliced + others)

    inputs = [
        layout(len(operand.shape), {axis: split.inputs[index] for axis, split in along.items()})
        for index, operand in enumerate(kind.operands)
    ]
    outputs = [
        layout(len(output.shape), {axis: split.outputs[index] for axis, split in along.items()})
        for index, output in enumerate(kind.outputs)
    ]
    for tensors, layouts in ((kind.operands, inputs), (kind.outputs, outputs)):
        for index, tensor in enumerate(tensors):
            layouts[index] = dealt_out(layouts[index], tensor, mesh)
    return NodeLayouts(tuple(inputs), tuple(outputs))


def dealt_out(layout: Layout, tensor: TensorInfo, mesh: DeviceMesh) -> Layout:
    """The layout with the experts dealt out over their axes, if the tensor holds any."""
    return with_role(layout, mesh.expert_axes, 0, mesh.order) if tensor.holds_experts and mesh.expert_axes else layout


def expert_layouts(kind: NodeKind, choices: Choices) -> NodeLayouts:
    """The layouts of an `experts` node whose experts stay whole: the tensor axes share out its tokens, if they can."""
    layouts = kind.sequence and node_layouts(kind, choices, kind.sequence)
    layouts = layouts or node_layouts(kind, choices, kind.splits.allowed[COPY])
    assert layouts  # copies always divide
    return layouts


def head_splits(kind: NodeKind) -> list[Split]:
    """The splits of attention by its heads: first by key heads, and then within each one's group of query heads."""
    splits = kind.splits.allowed
    return [splits[name] for name in ("k", "r", "h") if name in splits]


def result_layout(made: Layout, mesh: DeviceMesh, *, gathers_classes: bool) -> Layout:
    """How a result is left for the loss. Slices and copies stay, but partial sums are added up."""
    layout = summed(made, mesh.order)
    if gathers_classes and layout.shard and layout.shard[-1]:
        return with_role(layout, layout.shard[-1], "copy", mesh.order)
    return layout


def _divides(kind: NodeKind, along: Mapping[str, Split], mesh: DeviceMesh) -> bool:
    degrees: dict[str, int] = {}
    for axis, split in along.items():
        degrees[split.name] = degrees.get(split.name, 1) * mesh.sizes[axis]
    for name, degree in degrees.items():
        size = kind.splits.allowed[name].size
        if size is not None and (not isinstance(size, int) or size % degree):
            return False
        # A factor inside the batch's could be split only with one sample on each device, and so in no microbatches.
        if kind.batch and kind.batch.name in kind.splits.outer(name):
            return False
    return kind.splits.contiguous(degrees)
