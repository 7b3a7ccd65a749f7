"""Writing a step out as a parallel graph: the model, with parallel operators wherever a layout changes."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import Layout
from ffcli.ops.experts import Experts
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.redistribution import chain, parallel_of
from ffcli.parallel.routes import with_role
from ffcli.step.sharding import NodeLayouts
from ffcli.step.step import Step


def parallel_graph(step: Step) -> Graph:
    """The graph of a step. The assembler infers every layout again, and so checks them."""
    return _Writer(step).graph()


class _Writer:
    def __init__(self, step: Step) -> None:
        self.step, self.model, self.sharding, self.mesh = step, step.model, step.sharding, step.mesh
        self.partition, self._stage = step.pipeline.partition, step.pipeline.stage_of_node
        self.assembler = Assembler(self.mesh.axes)
        self.assembler.names.reserve([*self.model.graph.tensors, *(node.name for node in self.model.graph.nodes)])
        #: The name and the layout of each tensor of the model, as it is made or stored.
        self.made: dict[str, tuple[str, Layout]] = {}
        #: The name of each tensor in each other layout that a segment reads it in.
        self.moved: dict[tuple[str, Layout, int], str] = {}
        self._chain = cache(self._make_chain)

    def graph(self) -> Graph:
        model = self.model
        node_ids = {node.name: node_id for node_id, node in enumerate(model.nodes)}
        for node in model.graph.nodes:
            if node.name in node_ids:
                self._add_computation(node, node_ids[node.name])
            elif node.operands and node.operands[0] in model.makers:
                self._add_unpadding(node)
            else:
                self._add_source(node)
        built = self.assembler.finish(model.graph.name, model.graph.outputs)
        return replace(model.graph, nodes=built.nodes, mesh=built.mesh, constraints=built.constraints)

    def _add_source(self, node: Node) -> None:
        """A source is in the first stage that reads it. A weight is at once put as it is stored."""
        model, name = self.model, node.outputs[0].name
        read_as = next((padded for padded in (name, *self._padded(name)) if padded in model.readers), None)
        stage = min(self._stage(node_id) for node_id, _ in model.readers[read_as]) if read_as else 0
        self.assembler.copy(replace(node, stage=stage), node.operands)
        whole = Layout.of(len(node.outputs[0].shape))
        stored = self.step.stored_layout(name) if name in model.weights and name in model.readers else whole
        self.made[name] = self._move(name, name, whole, stored, node.scope, stage), stored

    def _padded(self, name: str) -> list[str]:
        return [reader.outputs[0].name for reader in self.model.graph.consumers[name] if reader.op.name == "pad"]

    def _add_computation(self, node: Node, node_id: int) -> None:
        stage, layouts = self._stage(node_id), self.sharding.nodes[node_id]
        written = self._as_written(node, layouts)
        inputs = [
            name and self._read(name, want, node_id) for name, want in zip(node.operands, written.inputs, strict=True)
        ]
        outputs = []
        for tensor, made in zip(node.outputs, written.outputs, strict=True):
            # An output that is not yet as the loss wants it passes its name on to the tensor that is.
            is_unfinished = tensor.name in self.model.graph.outputs and self.sharding.results[tensor.name] != made
            name = self.assembler.names.unused(f"{tensor.name}.partial") if is_unfinished else tensor.name
            outputs.append(Stated.of(tensor)._replace(name=name))
        added = self.assembler.add(node.name, node.op, inputs, outputs, scope=node.scope, stage=stage)
        for tensor, new, made in zip(node.outputs, added.outputs, written.outputs, strict=True):
            assert new.type.layout == made, node
            self.made[tensor.name] = new.name, made
            if new.name != tensor.name:
                *first, last = self._chain(made, self.sharding.results[tensor.name])
                nearly = self.assembler.redistribute(new.name, first, node.scope, stage)
                label = self.assembler.names.unused(f"{tensor.name}.{last.name}")
                self.assembler.add(label, last, [nearly], [Stated(tensor.name)], scope=node.scope, stage=stage)
                self.moved[tensor.name, self.sharding.results[tensor.name], self.partition.segment_of[node_id]] = (
                    tensor.name
                )

    def _as_written(self, node: Node, layouts: NodeLayouts) -> NodeLayouts:
        """In a graph, devices that share the experts each see all their tokens, and make partial sums of the results.

        That is the same arithmetic as the all-to-alls that the step has, which send a token only where it is needed.
        """
        axes, order = self.mesh.expert_axes, self.mesh.order
        if not (isinstance(node.op, Experts) and axes):
            return layouts
        count = len(node.op.operands)
        tokens = [with_role(layout, axes, "copy", order) for layout in layouts.inputs[:count]]
        return NodeLayouts((*tokens, *layouts.inputs[count:]), (with_role(layouts.outputs[0], axes, "sum", order),))

    def _add_unpadding(self, node: Node) -> None:
        """The logits without their padding. Training has no use for them: its loss reads the slices as they are."""
        name = node.operands[0]
        node_id, left = self.model.makers[name][0], self.sharding.results[name]
        whole = self._read(name, with_role(left, left.shard[-1], "copy", self.mesh.order), node_id)
        self.assembler.copy(replace(node, stage=self._stage(node_id)), [whole])

    def _read(self, name: str, want: Layout, node_id: int) -> str:
        start, have = self.made[name]
        if have == want:
            return start
        key = name, want, self.partition.segment_of[node_id]
        if key not in self.moved:
            self.moved[key] = self._move(name, start, have, want, self.model.nodes[node_id].scope, self._stage(node_id))
        return self.moved[key]

    def _move(self, name: str, start: str, have: Layout, want: Layout, scope: tuple[str, ...], stage: int) -> str:
        for op in self._chain(have, want):
            label = self.assembler.names.unused(f"{name}.{op.name}")
            start = self.assembler.add(label, op, [start], scope=scope, stage=stage).name
        return start

    def _make_chain(self, have: Layout, want: Layout) -> list[ParallelOp]:
        axes = self.mesh.axes
        return chain(parallel_of(have, axes), parallel_of(want, axes), axes)
