"""The forms of a model that the planner considers. All of them compute the same thing.

A model is first *prepared*: put in terms that split well. It is then *adapted* to a degree that its sizes do not
divide, in the two ways that trainers have: the vocabulary is padded, and key heads are copied.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from ffcli.builder.assembler import Assembler
from ffcli.builder.stated import Stated
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import Op, make_op
from ffcli.ops.attention import Attention
from ffcli.ops.norm import BatchNorm
from ffcli.parallel.routes import PADDED, is_padded_weight
from ffcli.rewrite.catalogue import Catalogue
from ffcli.rewrite.decompose import decompose_ops
from ffcli.rewrite.substitute import apply_rules, substitute, with_lost_weights
from ffcli.step.model import Model
from ffcli.step.reading import strip
from ffcli.step.roles import UNPADDED, before_unpadding, head_of, stays_whole

#: The name of the `take` node that copies key or value heads ends in this.
REPEATED = ".repeated_heads"
#: A model that has none of these does not spell out a linear layer, a norm, an activation or a size's arithmetic.
_PRIMITIVES = frozenset(
    {
        "matmul",
        "grouped_matmul",
        "einsum",
        "onnx",
        "rsqrt",
        "sqrt",
        "pow",
        "scalar_pow",
        "erf",
        "cos",
        "shape",
        "identity",
    }
)


def prepared(model: Graph, *, splits_batch: bool) -> Graph:
    """The model with no parallel operator, and with nothing in a form that hides how it can be split."""
    graph = restored(strip(model))
    if model.plan is None and not _is_in_layers(graph):
        graph = substitute(graph, ["recognize"])
    if model.plan is None and any(_is_fused_projection(graph, node) for node in graph.nodes):
        graph = substitute(graph, ["split-linear"])
    # A batch norm needs the whole batch. Its parts do not, and splitting them gives synchronized batch norm.
    if splits_batch and any(isinstance(node.op, BatchNorm) and node.op.statistics == "batch" for node in graph.nodes):
        graph = decompose_ops(graph, only=["batch_norm"])
    return replace(with_lost_weights(graph, model), axis_names=model.axis_names)


def _is_in_layers(graph: Graph) -> bool:
    """Whether a model is written in whole layers and has no dead node, so that there is nothing to recognize."""
    outputs, operators = set(graph.outputs), set()
    for node in graph.nodes:
        operators.add(node.op.name)
        if not any(graph.consumers[tensor.name] or tensor.name in outputs for tensor in node.outputs):
            return False
    return "attention" in operators and operators.isdisjoint(_PRIMITIVES)


def _is_fused_projection(graph: Graph, node: Node) -> bool:
    """Whether a layer makes, say, queries, keys and values at once. It cannot be sliced by heads through its split."""
    if node.op.name != "linear" or [reader.op.name for reader in graph.consumers[node.outputs[0].name]] != ["split"]:
        return False
    return not stays_whole(graph, node)


class Rewritten(NamedTuple):
    rule: str
    graph: Graph


def rewritten(graph: Graph, *, has_tensor_axis: bool) -> Iterator[Rewritten]:
    """The graph after each algebraic rule that changes it."""
    catalogue = Catalogue()
    for name in dict.fromkeys(rule.name for rule in catalogue.select(["algebraic"])):
        if has_tensor_axis and name == "merge-linears":
            continue  # it would undo what `prepared` did
        outcome = apply_rules(graph, catalogue.select([name]))
        if outcome.applied:
            yield Rewritten(name, replace(with_lost_weights(outcome.graph, graph), axis_names=graph.axis_names))


class Adaptation(NamedTuple):
    """What a model's sizes must be made multiples of. With 1 they stay as they are."""

    vocabulary: int = 1
    key_heads: int = 1


class Adapter:
    """Adapts one model."""

    def __init__(self, model: Model) -> None:
        self._graph = model.graph
        self._attention = {
            _heads(kind.operands[0].shape, kind.operands[1].shape)
            for kind in model.distinct_kinds
            if isinstance(kind.op, Attention)
        }
        #: The weights that have a row for each word, and the nodes from the last layer to the logits.
        self._tables: set[str] = set()
        self._head: list[Node] = []
        if model.is_language_model:
            self._find_vocabulary(model)

    def needed(self, tensor: int, head_degree: int) -> Adaptation:
        """The adaptation for a tensor degree, where attention's heads are to be split `head_degree` ways."""
        pads = any(self._graph.tensors[name].shape[0] % tensor for name in self._tables)
        repeats = any(_repeats(*heads, head_degree) > 1 for heads in self._attention)
        return Adaptation(tensor if pads else 1, head_degree if repeats else 1)

    def adapted(self, adaptation: Adaptation) -> Graph:
        """The model with its vocabulary padded with zeros, which are cut off the logits again, and its heads copied."""
        graph, assembler = self._graph, Assembler()
        assembler.names.reserve([*graph.tensors, *(node.name for node in graph.nodes)])
        tables = {name for name in self._tables if graph.tensors[name].shape[0] % adaptation.vocabulary}
        head = {node.name for node in self._head} if self._head and self._head[0].operands[1] in tables else set()
        for node in graph.nodes:
            inputs = [name + PADDED if name in tables else name for name in node.inputs]
            if isinstance(node.op, Attention):
                inputs[1:3] = self._with_repeated_heads(assembler, node, adaptation.key_heads)
            if node.name in head or not tables.isdisjoint(node.inputs):
                self._add_widened(assembler, node, inputs)
            else:
                assembler.copy(node, inputs)
            if (name := node.outputs[0].name) in tables:
                shape = node.outputs[0].shape
                after = [-shape[0] % adaptation.vocabulary, *[0] * (len(shape) - 1)]
                pad = make_op("pad", {"before": [0] * len(shape), "after": after})
                assembler.add(name + PADDED, pad, [name], scope=node.scope)
        return replace(graph, nodes=assembler.finish(graph.name, graph.outputs).nodes)

    def _find_vocabulary(self, model: Model) -> None:
        graph = self._graph
        tables = [node.operands[1] for node in model.nodes if node.op.name == "embedding"]
        longest = max((graph.tensors[name].shape[0] for name in tables), default=0)  # type: ignore[type-var]
        candidates = {name for name in tables if graph.tensors[name].shape[0] == longest}
        head = head_of(graph, model.logits) if model.logits else []
        is_plain = all(len(graph.consumers[node.outputs[0].name]) == (node is not head[-1]) for node in head)
        is_plain = is_plain and not any(node.op.view for node in head)
        if head and is_plain and head[0].op.name == "linear" and head[0].outputs[0].shape[-1] == longest:
            self._head = head
            candidates.update(head[0].operands[1:])

        def is_paddable(name: str) -> bool:
            readers = graph.consumers[name]
            plainly_read = all(node.op.name == "embedding" or node in self._head[:1] for node in readers)
            return name in model.weights and name not in graph.outputs and plainly_read

        if self._head and not all(map(is_paddable, self._head[0].operands[1:])):
            self._head = []
        self._tables = set(filter(is_paddable, candidates))

    def _add_widened(self, assembler: Assembler, node: Node, inputs: list[str]) -> None:
        """Add a node that reads a padded table, or the padded logits."""
        op, name = node.op, node.outputs[0].name
        if op.name in ("embedding", "linear"):
            op = _with_rows(op, assembler.tensors[inputs[1]].shape[0])
        if not self._head or node is not self._head[-1]:
            assembler.add(node.name, op, inputs, [Stated(name)], scope=node.scope)
            return
        assembler.add(node.name, op, inputs, [Stated(name + PADDED)], scope=node.scope)
        cut = make_op("slice", {"axes": [-1], "starts": [0], "ends": [node.outputs[0].shape[-1]]})
        assembler.add(node.name + UNPADDED, cut, [name + PADDED], [Stated(name)], scope=node.scope)

    def _with_repeated_heads(self, assembler: Assembler, node: Node, degree: int) -> list[str]:
        """The keys and values of an attention node, with each head as often as lets `degree` divide them."""
        heads, key_heads = _heads(*(self._graph.tensors[name].shape for name in node.inputs[:2]))  # type: ignore[arg-type]
        repeats = _repeats(heads, key_heads, degree)
        if repeats == 1:
            return list(node.inputs[1:3])
        order = [head for head in range(key_heads) for _ in range(repeats)]
        constant = make_op("constant", {"value": order, "dtype": "int64"})
        indices = assembler.add(f"{node.name}.head_order{REPEATED}", constant, scope=node.scope).name
        take = make_op("take", {"axis": -3})
        names = []
        for role, name in zip(("key", "value"), node.inputs[1:3], strict=True):
            names.append(assembler.add(f"{node.name}.{role}{REPEATED}", take, [name, indices], scope=node.scope).name)
        return names


def restored(graph: Graph) -> Graph:
    """The model that a graph with no parallel operator was adapted from."""
    origin = {}
    for node in graph.nodes:
        if is_padded_weight(graph, node) or (node.name.endswith(REPEATED) and node.op.name in ("take", "constant")):
            origin[node.outputs[0].name] = node.inputs[0] if node.inputs else ""
    if not origin:
        return graph
    logits = {before_unpadding(graph, name): name for name in graph.outputs if before_unpadding(graph, name) != name}
    assembler = Assembler()
    for node in graph.nodes:
        name = node.outputs[0].name
        if name in origin or name in logits.values():
            continue
        op, inputs = node.op, [origin.get(operand, operand) for operand in node.inputs]
        if op.name in ("embedding", "linear") and node.inputs[1] in origin:
            op = _with_rows(op, assembler.tensors[inputs[1]].shape[0])
        outputs = [Stated.of(x)._replace(name=logits.get(x.name, x.name), binding=False) for x in node.outputs]
        assembler.add(node.name, op, inputs, outputs, scope=node.scope)
    return replace(graph, nodes=assembler.finish(graph.name, graph.outputs).nodes)


def _heads(query: tuple[int, ...], key: tuple[int, ...]) -> tuple[int, int]:
    return query[-3], key[-3]


def _repeats(heads: int, key_heads: int, degree: int) -> int:
    """How often each key head must be there for a degree to divide them. One head is broadcast, and needs no copy."""
    needed = math.lcm(key_heads, degree)
    return needed // key_heads if key_heads > 1 and heads % needed == 0 else 1


def _with_rows(op: Op, rows: object) -> Op:
    return op.model_copy(update={"num_embeddings" if op.name == "embedding" else "out_features": rows})
