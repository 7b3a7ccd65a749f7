"""A graph's nodes, or a plain DAG's, as the steps of a picture."""

from __future__ import annotations

from collections.abc import Container, Hashable, Iterator, Sequence

from ffcli.errors import Error
from ffcli.ir.dim import product
from ffcli.ir.graph import Graph, Node
from ffcli.ir.tensor import TensorType
from ffcli.parallel.collectives import Redistribution, redistributions
from ffcli.render.picture.absorption import Absorbed, absorbed, is_quantization
from ffcli.render.picture.steps import Face, Read, Step
from ffcli.render.picture.wording import port, task_axis
from ffcli.sp import Dag

#: In a longer pipeline, stages that are alike fold as blocks do.
MAX_STAGES_APART = 8


def dag_steps(dag: Dag, apart: Container[str] = ()) -> list[Step]:
    """In topological order. A node in `apart` is like no other."""
    costs = dag.cost_of()
    if len(set(map(str, dag.nodes))) < len(dag.nodes):
        raise Error('two nodes would be drawn with one name, as the ids 1 and "1" are', hint="rename one of them")
    faces: dict[Hashable, Face] = {}
    steps = []
    for node, before in zip(dag.order, dag.digraph.pred, strict=True):
        name = str(node)
        face = faces.setdefault((costs[node], name in apart and name), Face(f"cost {costs[node]:g}", "task"))
        steps.append(Step(name, face, tuple(map(Read, before)), (name,)))
    return steps


def graph_steps(graph: Graph, *, expand: bool = False, apart: Container[str] = ()) -> list[Step]:
    """In topological order. With `expand` each node is a step. A node in `apart` is a step, and like no other."""
    return _Steps(graph, Absorbed() if expand else absorbed(graph, apart), apart, every_mapping=expand).steps


class _Steps:
    def __init__(self, graph: Graph, inside: Absorbed, apart: Container[str], *, every_mapping: bool) -> None:
        self.steps: list[Step] = []
        self._graph, self._inside, self._apart, self._every = graph, inside, apart, every_mapping
        stages = {node.stage for node in graph.nodes}
        self._staged, self._stages_differ = any(stages), len(stages) <= MAX_STAGES_APART
        self._results = frozenset(graph.outputs)
        self._runs = {run.result: run for run in redistributions(graph)} if graph.mesh else {}
        self._reads: dict[str, Read] = {}
        self._faces: dict[Hashable, Face] = {}
        self._kinds: dict[Hashable, int] = {}
        self._kind_of: dict[str, int] = {}
        self._claimed: set[str] = set()
        for node in graph.nodes:
            if node.name in inside.fixed or node.name in inside.passing:
                self._note_kind(node)
            else:
                self._add(node)

    def _computation(self, node: Node) -> Hashable:
        """Equal for two nodes only if they, and all that is drawn inside them, do the same."""
        tensors, kinds = self._graph.tensors, self._kind_of
        operands = [kinds.get(name) or tensors[name].type[:3] for name in node.operands if name]
        if self._reads_calibration(node):
            operands = [tensors[name].type[:3] for name in node.operands if name]
        return (
            node.op.name,
            node.op,
            self._stages_differ and node.stage,
            node.mapping,
            node.outputs[0].type[:3],
            *operands,
        )

    def _reads_calibration(self, node: Node) -> bool:
        """Scales and zero points are data, like weights: their values do not tell two layers apart."""
        if node.op.name != "mul":
            return node.op.family == "foreign" and is_quantization(node)
        return any(is_quantization(self._graph.producers[name]) for name in node.operands)

    def _note_kind(self, node: Node) -> None:
        computation = self._computation(node)
        for index, tensor in enumerate(node.outputs):
            known = tensor.type.value is not None
            key = tensor.type if known else (computation, index, self._is_shared(node))
            self._kind_of[tensor.name] = self._kinds.setdefault(key, len(self._kinds) + 1)

    def _is_shared(self, node: Node) -> bool:
        if node.op.name != "weight":
            return False
        return sum(reader.op.name != "shape" for reader in self._graph.consumers[node.outputs[0].name]) > 1

    def _add(self, node: Node) -> None:
        run = self._run(node)
        key = (self._computation(node), node.name in self._apart and node.name)
        face = self._faces.get(key) or self._faces.setdefault(key, self._face(run))
        reads = tuple(self._reads[name] for name in run[0].inputs if name in self._reads)
        names = [node.name]
        for inner in self._claim(node):
            names.append(inner.name)
            if inner.name in self._inside.fixed and inner.op.family != "source":
                reads += tuple(self._reads[name] for name in inner.operands if name in self._reads)
        stage = node.stage if self._staged else None
        results = tuple(i for i, tensor in enumerate(node.outputs) if tensor.name in self._results)
        self._reads.update((tensor.name, Read(len(self.steps), i)) for i, tensor in enumerate(node.outputs))
        self.steps.append(Step(node.name, face, reads, tuple(names), node.scope, results, stage))

    def _run(self, node: Node) -> list[Node]:
        """A node, after the parallel operators that form one redistribution with it."""
        run = [node]
        while run[-1].op.family == "parallel":
            maker = self._graph.producers[run[-1].inputs[0]]
            if maker.name not in self._inside.passing:
                break
            run.append(maker)
        return run[::-1]

    def _claim(self, node: Node) -> Iterator[Node]:
        """The absorbed nodes behind one, less those that an earlier step has."""
        stack = [node]
        while stack:
            for name in stack.pop().inputs:
                if name in self._kind_of and (maker := self._graph.producers[name]).name not in self._claimed:
                    self._claimed.add(maker.name)
                    stack.append(maker)
                    yield maker

    def _face(self, run: Sequence[Node]) -> Face:
        node = run[-1]
        operator = node.op.title + (f", {node.op.fused}" if node.op.fused else "")
        notes = [*self._weight_notes(node), *(map(task_axis, node.mapping) if self._every or _mixes(node) else ())]
        if node.op.family == "parallel":
            operator = _collectives(self._runs.get(node.outputs[0].name)) or node.op.name
            notes = [_parallel_note(part) for part in run]
        return Face(operator, node.op.family, tuple(notes), tuple(port(tensor.type) for tensor in node.outputs))

    def _weight_notes(self, node: Node) -> Iterator[str]:
        """One line for each shape: `weight, bias [768]`."""
        roles: dict[str, list[str]] = {}
        for index, name in enumerate(node.operands):
            if name in self._kind_of and (weight := (self._inside.weights or {}).get(self._graph.producers[name].name)):
                role = node.op.operand_name(index)
                remarks = (_collectives(self._runs.get(name)), "shared" * self._is_shared(weight))
                shape = ", ".join(
                    filter(None, (*port(_as_read(weight, self._graph.tensors[name].type)).lines, *remarks))
                )
                roles.setdefault(shape, []).append(role if role in node.op.weight_names() else "weight")
        for shape, names in roles.items():
            yield f"{', '.join(names) if len(set(names)) == len(names) < 3 else f'{len(names)} weights'} {shape}"


def _as_read(weight: Node, read: TensorType) -> TensorType:
    """A weight as its layer sees it, unless that is a broadcast or a part of it."""
    stored = weight.outputs[0].type
    return read if read.shape is not None and product(read.shape) == product(stored.dims) else stored


def _mixes(node: Node) -> bool:
    """Whether a node's mapping says more than its edges do: that operands play different roles on some axis."""
    return any(len(set(axis.inputs)) > 1 or "sum" in axis.outputs for axis in node.mapping)


def _collectives(run: Redistribution | None) -> str:
    """`all-reduce over tensor`, or nothing if no data moves."""
    steps = run.steps if run else ()
    return ", ".join(f"{step.kind.replace('_', '-')} over {step.axis}" for step in steps if step.kind)


def _parallel_note(node: Node) -> str:
    attrs = node.op.attrs()
    axis = f" axis {attrs['axis']}," if "axis" in attrs else ""
    over = f" over {', '.join(attrs['mesh_axes'])}" if attrs.get("mesh_axes") else ""
    return f"{node.op.name}{axis} {attrs['degree']}-way{over}"
