"""A graph while it is being rewritten. An edit costs time in what it touches, not in the size of the graph."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ffcli.builder.assembler import Assembler
from ffcli.ir.dim import Dim, Expr, symbols
from ffcli.ir.graph import Graph, Node
from ffcli.ir.order import topological_order
from ffcli.ops.constant import Constant
from ffcli.ops.parallel import ParallelOp
from ffcli.ops.source import Input, Weight
from ffcli.rewrite.rebuilding import rebuilt


class Draft(Assembler):
    """An assembler that starts from a graph, and can also rewire and remove nodes."""

    def __init__(self, graph: Graph) -> None:
        super().__init__(graph.mesh)
        self.graph = graph
        for constraint in graph.constraints:
            self.sizes.assume(constraint)
        self.sizes.reserve(graph.symbols)
        for size in dict.fromkeys(size for tensor in graph.tensors.values() for size in tensor.type.shape or ()):
            if isinstance(size, Expr):
                self.sizes.observe(size)
        self.outputs = frozenset(graph.outputs)
        given = (node.op for node in graph.nodes if isinstance(node.op, Input | Weight))
        #: The symbols in the shapes of inputs and weights. Any other may depend on data.
        self.given_symbols = symbols(size for op in given for size in op.shape or ())
        #: The nodes added since `begin`.
        self.made: list[str] = []
        #: The tensors that follow from weights and constants alone, so that an export can evaluate them.
        self.fixed: set[str] = set()
        #: The fresh symbols that have turned out to be other sizes. `result` replaces them.
        self.found: dict[str, Dim] = {}
        self._producer: dict[str, str] = {}
        self._readers: dict[str, dict[str, None]] = {}
        # Both are kept by tensor. A depth never falls along an edge, which bounds the search for a cycle.
        self._depth: dict[str, int] = {}
        self._place: dict[str, int] = {}
        self._here = self._assumed = 0
        for place, node in enumerate(graph.nodes):
            self._here = place
            self._link(node, step=1)
        self.names.reserve([*self.nodes, *self.tensors])

    def producer(self, tensor: str) -> Node:
        return self.nodes[self._producer[tensor]]

    def readers(self, tensor: str) -> list[Node]:
        return [self.nodes[name] for name in self._readers[tensor]]

    def uses(self, tensor: str) -> int:
        """How many nodes read a tensor. Being an output of the graph counts as one."""
        return len(self._readers[tensor]) + (tensor in self.outputs)

    def is_stored(self, tensor: str) -> bool:
        """Whether a tensor is an input or a weight, or lies on its leading run of raising operators."""
        node = self.producer(tensor)
        while is_raising(node):
            node = self.producer(node.inputs[0])
        return isinstance(node.op, Input | Weight)

    def depends(self, tensors: Iterable[str], on: Sequence[str]) -> bool:
        """Whether any of `tensors` is computed from any of `on`."""
        floor, targets = min(self._depth[name] for name in on), set(on)
        stack = list(tensors)
        seen = set(stack)
        while stack:
            if (tensor := stack.pop()) in targets:
                return True
            for name in self.producer(tensor).inputs:
                if name and name not in seen and self._depth[name] >= floor:
                    seen.add(name)
                    stack.append(name)
        return False

    def begin(self, at: Node) -> None:
        """Start a replacement, whose nodes will stand where `at` does."""
        self.made, self._here, self._assumed = [], self._place[at.outputs[0].name], len(self.sizes.constraints)

    def add(self, *args: Any, **options: Any) -> Node:
        node = super().add(*args, **options)
        self._link(node, step=0)
        self.made.append(node.name)
        return node

    @property
    def assumed_more(self) -> bool:
        """Whether the nodes added since `begin` brought a new constraint."""
        return len(self.sizes.constraints) > self._assumed

    def abandon(self) -> None:
        """Take back all that was added since `begin`."""
        while self.made:
            self._unlink(self.nodes[self.made.pop()])
        while self.assumed_more:
            self.sizes.constraints.popitem()
            self._inferred.clear()  # a remembered inference would not ask for its constraint again

    def rewire(self, node: Node, inputs: Sequence[str]) -> None:
        """Give a node other inputs, from which the same outputs follow."""
        for name in filter(None, node.inputs):
            self._readers[name].pop(node.name, None)
        self.nodes[node.name] = replace(node, inputs=tuple(inputs))
        for name in filter(None, inputs):
            self._readers[name][node.name] = None

    def redirect(self, old: str, new: str) -> None:
        """Make the readers of one tensor read another."""
        readers = self.readers(old)
        for reader in readers:
            inputs = list(reader.inputs)
            for _ in range(inputs.count(old)):
                inputs[inputs.index(old)] = new
            self.nodes[reader.name] = replace(reader, inputs=tuple(inputs))
        self._readers[new].update(self._readers[old])
        self._readers[old] = {}
        self._deepen(readers, self._depth[new])

    def take_over(self, successors: Mapping[str, str]) -> None:
        """Have the producer of each new tensor make the old one instead.

        The old one's producer is left with the new, which nothing reads.
        """
        partners = {**successors, **{new: old for old, new in successors.items()}}
        for old, new in successors.items():
            if self.tensors[new].type.value is not None:
                self.tensors[old] = replace(self.tensors[old], type=self.tensors[new].type)
        for node in [self.nodes[name] for name in dict.fromkeys(map(self._producer.__getitem__, partners))]:
            outputs = tuple(self.tensors[partners[t.name]] if t.name in partners else t for t in node.outputs)
            self.nodes[node.name] = replace(node, outputs=outputs)
            self._producer.update((tensor.name, node.name) for tensor in outputs)
        for old, new in successors.items():
            self._place[old] = self._place[new]
            if new in self.fixed:
                self.fixed.add(old)
            if self._depth[new] > self._depth[old]:
                self._depth[old] = self._depth[new]
                self._deepen(self.readers(old), self._depth[old])
            self.redirect(new, old)

    def rename(self, node: Node, like: Node) -> None:
        """Give a node the name and the scope of one that is gone."""
        self.rewire(node, ())
        del self.nodes[node.name]
        self.rewire(replace(node, name=like.name, scope=like.scope), node.inputs)
        self._producer.update((tensor.name, like.name) for tensor in node.outputs)

    def collect(self, names: Iterable[str]) -> list[Node]:
        """Remove those of the named nodes that nothing needs, and then all that only they needed. Inputs stay."""
        removed, stack = [], list(names)
        while stack:
            node = self.nodes.get(stack.pop())
            if node and not isinstance(node.op, Input) and not any(self.uses(t.name) for t in node.outputs):
                stack += [self._producer[name] for name in node.inputs if name]
                self._unlink(node)
                removed.append(node)
        return removed

    def in_order(self) -> list[Node]:
        """The nodes in topological order, as near as can be to the order that they came in."""
        nodes = sorted(self.nodes.values(), key=lambda node: self._place[node.outputs[0].name])
        index = {node.name: position for position, node in enumerate(nodes)}
        needs = [[index[self._producer[name]] for name in node.inputs if name] for node in nodes]
        return [nodes[position] for position in topological_order(needs, lambda position: nodes[position].name)]

    def result(self) -> Graph:
        """The graph as it stands. It has no plan, since a plan prices the graph that it was made for."""
        self.nodes = {node.name: node for node in self.in_order()}
        graph = self.finish(self.graph.name, self.graph.outputs)
        graph = replace(self.graph, nodes=graph.nodes, constraints=graph.constraints, plan=None)
        return rebuilt(graph, self.found) if self.is_stale() else graph

    def is_stale(self) -> bool:
        """Whether inference would now know more than it did of some size that depends on data."""
        if self.found:
            return True
        for before in self.graph.nodes:
            if before.op.family == "foreign" and (node := self.nodes.get(before.name)) and node.op is before.op:
                for old, new in zip(before.inputs, node.inputs, strict=False):
                    if old and self.graph.tensors[old].type.value is None and self.tensors[new].type.value is not None:
                        return True
        return False

    def _link(self, node: Node, step: int) -> None:
        self.nodes[node.name] = node
        depth = 0
        for name in filter(None, node.inputs):
            self._readers[name][node.name] = None
            depth = max(depth, self._depth[name] + step)
        for tensor in node.outputs:
            name = tensor.name
            self.tensors[name], self._producer[name], self._readers[name] = tensor, node.name, {}
            self._depth[name], self._place[name] = depth, self._here
        if self._is_fixed(node):
            self.fixed.update(tensor.name for tensor in node.outputs)

    def _is_fixed(self, node: Node) -> bool:
        """Another library's operators are left out, as a weight must stay quantized up to its layer."""
        op = node.op
        if not self.fixed.issuperset(filter(None, node.operands)) or op.family in ("foreign", "parallel"):
            return False
        return (op.foldable or isinstance(op, Weight | Constant)) and not op.symbols()

    def _unlink(self, node: Node) -> None:
        for name in filter(None, node.inputs):
            self._readers[name].pop(node.name, None)
        del self.nodes[node.name]
        for tensor in node.outputs:
            name = tensor.name
            del self.tensors[name], self._producer[name], self._readers[name], self._depth[name], self._place[name]
            self.fixed.discard(name)

    def _deepen(self, nodes: Iterable[Node], depth: int) -> None:
        stack = list(nodes)
        while stack:
            for tensor in stack.pop().outputs:
                if self._depth[tensor.name] < depth:
                    self._depth[tensor.name] = depth
                    stack += self.readers(tensor.name)


def given_operands(node: Node) -> list[str]:
    """A node's operands, up to the last that is not left out."""
    names = list(node.operands)
    while names and not names[-1]:
        names.pop()
    return names


def is_raising(node: Node) -> bool:
    return isinstance(node.op, ParallelOp) and node.op.raises


def is_lowering(node: Node) -> bool:
    return isinstance(node.op, ParallelOp) and not node.op.raises
