"""From layouts to a parallel graph, and back."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.ir.graph import Graph, Mesh, Node
from ffcli.ir.op import make_op
from ffcli.ops.parallel import ParallelOp
from ffcli.parallel.collectives import Placement, parallel_of, placement_of, redistributions
from ffcli.parallel.redistribution import chain
from ffcli.plan.ledger import Copy, copy_read
from ffcli.plan.program import Layouts, Program


def parallel_graph(program: Program, layouts: Layouts, stages: Sequence[int], mesh: Mesh) -> Graph:
    """The program with parallel operators put in. The assembler infers every layout again, and so checks them."""
    return _Writer(program, layouts, stages, mesh).graph()


class _Writer:
    def __init__(self, program: Program, layouts: Layouts, stages: Sequence[int], mesh: Mesh) -> None:
        self.program, self.layouts, self.stages, self.mesh = program, layouts, stages, mesh
        self.assembler = Assembler(mesh)
        self.assembler.names.reserve([*program.graph.tensors, *(node.name for node in program.graph.nodes)])
        self.names: dict[Copy, str] = {}
        #: The first stage that needs each tensor, and each copy of one.
        self.needed: dict[str | Copy, int] = {}
        for place, node in enumerate(program.nodes):
            for name, want in zip(node.operands, layouts.read[place], strict=True):
                for key in (name, copy_read(program, name, want, place)) if name else ():
                    self.needed[key] = min(stages[place], self.needed.get(key, stages[place]))

    def graph(self) -> Graph:
        places = {node.name: place for place, node in enumerate(self.program.nodes)}
        for node in self.program.graph.nodes:
            if node.operands:
                self._add_task(node, places[node.name])
            else:
                self._add_source(node)
        return self.assembler.finish(self.program.graph.name, self.program.graph.outputs)

    def _add_source(self, node: Node) -> None:
        name = node.outputs[0].name
        node = self.assembler.copy(replace(node, stage=self.needed.get(name, 0)), ())
        if (stored := self.layouts.made.get(name)) is not None:
            self.names[Copy(name, stored)] = self._move(name, name, (), stored, node.scope, node.stage)

    def _add_task(self, node: Node, place: int) -> None:
        made, left, stage = self.layouts.made, self.layouts.left, self.stages[place]
        inputs = [
            name and self._read(name, want, place)
            for name, want in zip(node.operands, self.layouts.read[place], strict=True)
        ]
        # An output that is made as partial sums passes its name on to their total.
        unfinished = {t.name for t in node.outputs if left.get(t.name, made[t.name]) != made[t.name]}
        outputs = [
            Stated.of(t)._replace(name=self.assembler.names.unused(f"{t.name}.partial"))
            if t.name in unfinished
            else Stated.of(t)
            for t in node.outputs
        ]
        added = self.assembler.add(node.name, node.op, inputs, outputs, scope=node.scope, stage=stage)
        for tensor, piece in zip(node.outputs, added.outputs, strict=True):
            name = tensor.name
            assert placement_of(piece.type.parallel) == made[name], node
            self.names[Copy(name, made[name])] = piece.name
            if name in unfinished:
                *first, last = self._chain(name, made[name], left[name])
                reduced = self.assembler.redistribute(piece.name, first, node.scope, stage)
                label = self.assembler.names.unused(f"{name}.{last.name}")
                self.assembler.add(label, last, [reduced], [Stated(name)], scope=node.scope, stage=stage)
                self.names[Copy(name, left[name])] = name

    def _read(self, name: str, want: Placement, place: int) -> str:
        have, copy = self.layouts.made.get(name), copy_read(self.program, name, want, place)
        if have == want:
            return self.names[Copy(name, want)]
        if copy not in self.names:
            start = name if have is None else self.names[Copy(name, have)]
            self.names[copy] = self._move(
                name, start, have or (), want, self.program.nodes[place].scope, self.needed[copy]
            )
        return self.names[copy]

    def _chain(self, name: str, have: Placement, want: Placement) -> list[ParallelOp]:
        rank = len(self.program.data[name].shape)
        return chain(parallel_of(have, rank, self.mesh), parallel_of(want, rank, self.mesh), self.mesh)

    def _move(self, name: str, start: str, have: Placement, want: Placement, scope: tuple[str, ...], stage: int) -> str:
        for op in self._chain(name, have, want):
            start = self.assembler.add(
                self.assembler.names.unused(f"{name}.{op.name}"), op, [start], scope=scope, stage=stage
            ).name
        return start


def strip(graph: Graph) -> Graph:
    """The graph without its parallel operators, mesh and stages. Outputs keep their names."""
    origin = {"": ""}
    for node in graph.nodes:
        parallel = isinstance(node.op, ParallelOp)
        origin.update((tensor.name, origin[node.inputs[0]] if parallel else tensor.name) for tensor in node.outputs)
    renamed = {name: name for name in graph.outputs if origin[name] == name}
    for name in graph.outputs:
        if graph.producers[origin[name]].operands:
            renamed.setdefault(origin[name], name)
    names = {name: renamed.get(source, source) for name, source in origin.items()}

    assembler, results = Assembler(), set(graph.outputs)
    assembler.sizes.reserve(graph.symbols)
    for constraint in graph.constraints:
        assembler.assume(constraint)
    for node in graph.nodes:
        inputs = [names[name] for name in node.inputs]
        if not isinstance(node.op, ParallelOp):
            outputs = [Stated.of(tensor)._replace(name=names[tensor.name]) for tensor in node.outputs]
            assembler.add(node.name, node.op, inputs, outputs, scope=node.scope)
        elif (name := node.outputs[0].name) in results and names[name] != name:
            assembler.add(node.name, make_op("identity"), inputs, [Stated(name)], scope=node.scope)
    return assembler.finish(graph.name, graph.outputs)


def read_layouts(graph: Graph) -> tuple[Program, Layouts, list[int]]:
    """The program, layouts and stages that a parallel graph on a mesh stands for."""
    base = strip(graph)
    program, nodes = Program(base), {node.name: node for node in graph.nodes}

    def placement(name: str) -> Placement:
        return placement_of(graph.tensors[name].type.parallel) if name else ()

    made: dict[str, Placement] = dict.fromkeys(program.weights, ())
    made.update((run.source, run.have) for run in redistributions(graph) if run.source in program.weights)
    read = []
    for task in program.nodes:
        node = nodes[task.name]
        made.update((new.name, placement(old.name)) for new, old in zip(task.outputs, node.outputs, strict=True))
        read.append(tuple(map(placement, [node.outputs[0].name] if isinstance(node.op, ParallelOp) else node.operands)))
    left = {name: placement(name) for name in graph.outputs if base.producers[name].operands}
    return program, Layouts(made, read, left), [nodes[task.name].stage for task in program.nodes]
