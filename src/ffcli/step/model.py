"""What a training step needs to know of a model, whatever the strategy.

That is: which tensors have gradients and which the backward pass needs, where the batch and the sequence go, which
output the loss reads, and where the layers begin. Nodes that are alike in all this share one `NodeKind`, so that
whatever is worked out for one layer serves for its repeats.
"""

from __future__ import annotations

import bisect
import math
import re
from collections import Counter
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import groupby, pairwise
from typing import NamedTuple

from ffcli.analysis.blocks import block_bounds, narrow_cuts
from ffcli.analysis.measures import node_macs
from ffcli.builder.binding import require_bound
from ffcli.errors import Error, within
from ffcli.ir.dtype import BITS, CONTAINERS, is_float
from ffcli.ir.graph import Graph, Node
from ffcli.ir.op import OPERATORS, Op
from ffcli.ir.tensor import MAX_SIZE, integer_shape
from ffcli.ops.attention import Attending
from ffcli.ops.indexing import Lookup
from ffcli.ops.source import Input, Weight
from ffcli.parallel.routes import is_padded_weight
from ffcli.parallel.splits import Split, Splits, splits_of
from ffcli.step import roles
from ffcli.step.axes import AxisTracer
from ffcli.step.workload import Workload
from ffcli.text import quote


class TensorInfo(NamedTuple):
    """A tensor as it is trained."""

    shape: tuple[int, ...]
    dtype: str
    requires_grad: bool
    #: Whether its size grows with the batch, so that a microbatch has only a share of it.
    batched: bool
    #: Whether it is a weight, or made from weights alone.
    from_weights: bool
    #: Whether it holds a mixture's experts along its first axis.
    holds_experts: bool = False


_LEFT_OUT = TensorInfo((0,), "bool", False, False, False)


class Traits(NamedTuple):
    """What a node's place in the model says of it, beyond its operator and its types."""

    #: Whether it depends on a weight or a product. The rest, such as masks, are not worth splitting.
    worth_sharding: bool
    #: Whether it leads from the last layer to the logits.
    in_head: bool
    #: Whether LoRA adds an adapter to it.
    has_adapter: bool
    #: Whether trainers keep its weight whole, as they do a router's.
    stays_whole: bool
    #: Whether only elementwise nodes read its output, so that a fusing stack never stores that.
    fusible: bool
    #: Whether it is one of the parts that a batch norm was decomposed into, which every stack runs as one.
    in_batch_norm: bool


@dataclass(frozen=True, eq=False)
class NodeKind:
    """What nodes that cost the same have in common. A model has one object for each kind."""

    op: Op
    operands: tuple[TensorInfo, ...]
    outputs: tuple[TensorInfo, ...]
    splits: Splits
    #: The splits that divide the batch and the sequence, if there are any.
    batch: Split | None
    sequence: Split | None
    macs: int
    traits: Traits

    @cached_property
    def requires_grad(self) -> bool:
        return any(output.requires_grad for output in self.outputs)

    @cached_property
    def saved(self) -> tuple[int, ...]:
        """The operands that the backward pass needs.

        The gradient of an operand that the operator is linear in needs the others, but not that one itself.
        """
        if self.op.saves != "operands" or not self.requires_grad:
            return ()
        linear_groups = []
        for split in (*self.splits.allowed.values(), *self.splits.barred.values()):
            if split.size is None:
                linear_groups.append({index for index, role in enumerate(split.inputs) if role == "sum"})
        needed: set[int] = set()
        for index, operand in enumerate(self.operands):
            if operand.requires_grad:
                spared = [group for group in linear_groups if index in group]
                needed |= set(range(len(self.operands))).difference(*spared)
        return tuple(sorted(needed))

    @cached_property
    def saves_output(self) -> bool:
        """Whether the backward pass needs the output, as it does for some fused activations too."""
        fused = self.op.fused
        return self.requires_grad and (self.op.saves == "output" or bool(fused and OPERATORS[fused].saves == "output"))

    @cached_property
    def is_layer(self) -> bool:
        """Whether it multiplies by a weight, or looks each sample's indices up in one."""
        looks_up = isinstance(self.op, Lookup) and (self.outputs[0].batched or self.sequence is not None)
        return (self.macs > 0 or looks_up) and any(operand.from_weights for operand in self.operands)

    @cached_property
    def backward_products(self) -> int:
        """How many products like the forward one the backward pass has: one for each factor with a gradient."""
        if not self.requires_grad:
            return 0
        activations = sum(x.requires_grad and not x.from_weights for x in self.operands)
        weights = any(x.requires_grad and x.from_weights for x in self.operands)
        return 2 if isinstance(self.op, Attending) else min(2, activations + weights)


class Model:
    """A graph with no parallel operator and no symbol, analysed once for a workload.

    A node's *id* is its index in `nodes`, and a *slot* is an index among its operands or its outputs.
    """

    def __init__(self, graph: Graph, workload: Workload) -> None:
        require_bound(graph, "planning")
        _require_shapes(graph)
        self.graph, self.workload = graph, workload
        #: For each tensor that is read as a weight, the weight that it is, which may have been padded.
        self.weights: dict[str, Node] = {}
        #: For each of the model's outputs, the tensor that training ends in. It has the vocabulary's padding still.
        self.results = {name: roles.before_unpadding(graph, name) for name in graph.outputs}
        #: The nodes that compute, in order. The rest are sources, which any device can read as it likes.
        self.nodes: list[Node] = []
        for node in graph.nodes:
            output = node.outputs[0].name
            if isinstance(node.op, Weight):
                self.weights[output] = node
            elif is_padded_weight(graph, node):
                self.weights[output] = self.weights.pop(node.inputs[0])
            elif node.operands and self.results.get(output, output) == output:
                self.nodes.append(node)
        if not self.nodes:
            raise Error("the model computes nothing, so there is nothing to plan")

        self.operands = [tuple(node.operands) for node in self.nodes]
        #: For each computed tensor, the id of the node that makes it and the output's slot.
        self.makers: dict[str, tuple[int, int]] = {}
        #: For each tensor, the id of each node that reads it and the operand's slot.
        self.readers: dict[str, list[tuple[int, int]]] = {}
        for node_id, node in enumerate(self.nodes):
            for slot, name in enumerate(self.operands[node_id]):
                self.readers.setdefault(name, []).append((node_id, slot))
            for slot, tensor in enumerate(node.outputs):
                self.makers[tensor.name] = node_id, slot

        splits, macs = self._splits_and_macs()
        tracer = AxisTracer(graph, splits, macs)
        self.batch = tracer.batch(workload.batch_axes)
        self.sequence = tracer.sequence(self.batch)
        #: The tensor that cross-entropy reads, if it reads one, and the nodes from the last layer to there.
        self.logits, self._head = roles.find_logits(graph, list(self.results.values()), workload.loss)
        self._adapted = roles.adapted_layers(graph, workload, self._head)
        self.info = self._describe_tensors()
        self._worth_sharding = self._find_worth_sharding(macs)
        self._batch_norms = roles.batch_norm_parts(graph, self._pooling())
        self.kinds = self._find_kinds(splits, macs)

        #: The ids before which a pipeline may be cut, those at which blocks begin, and the blocks that are layers.
        self.cuts = narrow_cuts(self.nodes, {name for name in self._worth_sharding if not self.info[name].from_weights})
        self.bounds, self.layers = self._find_blocks()
        #: The block of each node.
        self.blocks = [bisect.bisect(self.bounds, node_id) - 1 for node_id in range(len(self.nodes))]

    @cached_property
    def distinct_kinds(self) -> list[NodeKind]:
        return list(dict.fromkeys(self.kinds))

    @cached_property
    def shared_weights(self) -> list[str]:
        """The weights that are read more than once, as tied embeddings are."""
        return [name for name in self.weights if len(self.readers.get(name, ())) > 1]

    @cached_property
    def unused_weights(self) -> list[str]:
        """The weights that nothing reads, such as those of a module that is never called."""
        return [name for name in self.weights if name not in self.readers]

    @cached_property
    def mixing_node(self) -> Node | None:
        """A node that computes across the batch, and so rules out microbatches. Batch norms are let pass."""
        gathering = {node.name for node in self.batch.gathering}
        for node, kind in zip(self.nodes, self.kinds, strict=True):
            adds_samples_up = kind.batch is not None and "sum" in kind.batch.outputs
            if adds_samples_up and not kind.traits.in_batch_norm:
                return node
            if node.name in gathering and any(name in self._from_samples for name in node.operands):
                return node
        return None

    @cached_property
    def has_batch_norm(self) -> bool:
        """Whether a batch norm would see one microbatch's statistics."""
        return bool(self._batch_norms)

    @cached_property
    def replicas_are_independent(self) -> bool:
        """Whether one replica's forward and backward passes are the same however many replicas there are."""
        for kind in self.distinct_kinds:
            if kind.batch is None:
                if any(tensor.batched for tensor in (*kind.operands, *kind.outputs)):
                    return False
                continue
            read_as = zip(kind.operands, kind.batch.inputs, strict=True)
            slices_a_weight = any(operand.from_weights and role != "copy" for operand, role in read_as)
            if slices_a_weight or "sum" in kind.batch.outputs:
                return False
        return True

    @cached_property
    def is_transformer(self) -> bool:
        """Whether it is a stack of layers that each have attention."""
        attending = {self.blocks[node_id] for node_id, kind in enumerate(self.kinds) if isinstance(kind.op, Attending)}
        return bool(self.layers) and attending.issuperset(self.layers)

    @cached_property
    def is_language_model(self) -> bool:
        """Whether it is a transformer that looks its tokens up in a table."""
        return self.is_transformer and any(
            kind.is_layer and isinstance(kind.op, Lookup) for kind in self.distinct_kinds
        )

    def signature(self, node_ids: Iterable[int], labels: Sequence[Hashable]) -> tuple[Hashable, ...]:
        """Some nodes' labels and their wiring, with tensors numbered as they are met so that names do not matter."""
        numbers: dict[str, int] = {}
        signature: list[Hashable] = []
        for node_id in node_ids:
            signature.append(labels[node_id])
            for name in self.operands[node_id]:
                signature.append(numbers.setdefault(name, len(numbers)))
            for tensor in self.nodes[node_id].outputs:
                numbers[tensor.name] = len(numbers)
        return tuple(signature)

    def _splits_and_macs(self) -> tuple[dict[str, Splits], dict[str, int]]:
        known: dict[tuple[object, ...], tuple[Splits, int]] = {}
        splits, macs = {}, {}
        for node in self.nodes:
            operands, outputs = self.graph.operand_types(node), [tensor.type for tensor in node.outputs]
            key = (node.op, *operands, *outputs)
            if (found := known.get(key)) is None:
                with within(str(node)):
                    count = node_macs(self.graph, node)
                assert isinstance(count, int)  # there are no symbols
                found = known[key] = splits_of(node.op, operands, outputs), count
            splits[node.name], macs[node.name] = found
        return splits, macs

    def _describe_tensors(self) -> dict[str, TensorInfo]:
        info = {"": _LEFT_OUT}
        from_inputs: set[str] = set()
        experts = roles.expert_weights(self.graph)
        # In a model that is written in 16 bits, float32 is there on purpose.
        widths = Counter(node.outputs[0].dtype for node in self.weights.values() if is_float(node.outputs[0].dtype))
        is_narrow = bool(widths) and BITS[widths.most_common(1)[0][0]] == 16
        for node in self.graph.nodes:
            operands = [info[name] for name in node.operands]
            if isinstance(node.op, Weight):
                requires_grad, from_weights = node.op.trainable and not self.workload.lora, True
            else:
                requires_grad = node.name in self._adapted or any(x.requires_grad for x in operands)
                from_weights = any(x.from_weights for x in operands)
            if isinstance(node.op, Input) or not from_inputs.isdisjoint(node.operands):
                from_inputs.update(tensor.name for tensor in node.outputs)
                from_weights = False
            for tensor in node.outputs:
                dtype, floating = tensor.dtype, is_float(tensor.dtype)
                if floating and not (is_narrow and dtype == "float32"):
                    dtype = self.workload.dtype
                info[tensor.name] = TensorInfo(
                    integer_shape(tensor.shape) or (),
                    dtype,
                    requires_grad and floating and tensor.create_grad,
                    tensor.name in self.batch.scaled,
                    from_weights,
                    from_weights and tensor.name in experts,
                )
        return info

    def _find_worth_sharding(self, macs: dict[str, int]) -> set[str]:
        found = set(self.weights)
        for node in self.nodes:
            if macs[node.name] or not found.isdisjoint(node.operands):
                found.update(tensor.name for tensor in node.outputs)
        return found or set(self.makers)

    @cached_property
    def _from_samples(self) -> set[str]:
        """The tensors whose values come of the samples' own numbers, as against masks made from their count."""
        found = {name for name in self.batch.inputs if is_float(self.info[name].dtype)} | self._worth_sharding
        for node in self.nodes:
            if node.op.family != "source" and not found.isdisjoint(node.operands):
                found.update(tensor.name for tensor in node.outputs)
        return {name for name in found if self.info[name].batched}

    def _pooling(self) -> list[Node]:
        """The nodes that add the samples up."""
        chosen = self.batch.splits
        return [node for node in self.nodes if node.name in chosen and "sum" in chosen[node.name].outputs]

    def _find_kinds(self, splits: dict[str, Splits], macs: dict[str, int]) -> list[NodeKind]:
        known: dict[tuple[object, ...], NodeKind] = {}
        kinds = []
        for node, names in zip(self.nodes, self.operands, strict=True):
            operands = tuple([self.info[name] for name in names])
            outputs = tuple([self.info[tensor.name] for tensor in node.outputs])
            batch, sequence = self.batch.splits.get(node.name), self.sequence.splits.get(node.name)
            traits = Traits(
                worth_sharding=node.outputs[0].name in self._worth_sharding,
                in_head=node.name in self._head,
                has_adapter=node.name in self._adapted,
                stays_whole=macs[node.name] > 0 and roles.stays_whole(self.graph, node),
                fusible=roles.is_fusible(self.graph, node),
                in_batch_norm=node.name in self._batch_norms,
            )
            key = (id(splits[node.name]), operands, outputs, batch, sequence, traits)
            if (kind := known.get(key)) is None:
                kind = NodeKind(node.op, operands, outputs, splits[node.name], batch, sequence, macs[node.name], traits)
                known[key] = kind
            kinds.append(kind)
        return kinds

    def _find_blocks(self) -> tuple[list[int], list[int]]:
        """Numbered scopes such as `layers.7` are the blocks that trainers know. Without them, repeats are."""
        heavy = [kind.macs > 0 for kind in self.kinds]
        best = None
        for depth in (1, 2):
            found = self._numbered_blocks(depth, heavy)
            best = found or best
            if found and (len(found[1]) == 1 or self._repeating(found[0])):
                break
        if best:
            return best
        bounds = block_bounds(self.cuts, self.kinds, heavy)
        return bounds, self._repeating(bounds)

    def _repeating(self, bounds: Sequence[int]) -> list[int]:
        """The blocks whose operators some other block has too."""
        operators = [tuple(kind.op.name for kind in self.kinds[start:stop]) for start, stop in pairwise(bounds)]
        counts = Counter(operators)
        return [block for block, names in enumerate(operators) if counts[names] > 1]

    def _numbered_blocks(self, depth: int, heavy: Sequence[bool]) -> tuple[list[int], list[int]] | None:
        """Blocks by the scopes with `depth` numbers in their path, if each is contiguous and they have most work."""
        activations = [
            node_id
            for node_id, kind in enumerate(self.kinds)
            if kind.traits.worth_sharding and not kind.outputs[0].from_weights
        ]
        labels = {scope: _numbered_scope(scope, depth) for scope in {node.scope for node in self.nodes}}
        bounds, layers, seen = [0], [], set()
        for label, group in groupby(activations, lambda node_id: labels[self.nodes[node_id].scope]):
            stop = max(group) + 1
            if label is not None:
                if label in seen or sum(heavy[bounds[-1] : stop]) < 2:
                    return None
                seen.add(label)
                layers.append(len(bounds) - 1)
            bounds.append(stop)
        bounds[-1] = len(self.nodes)
        in_layers = sum(sum(heavy[bounds[block] : bounds[block + 1]]) for block in layers)
        return (bounds, layers) if layers and 2 * in_layers >= sum(heavy) else None


def _numbered_scope(scope: tuple[str, ...], depth: int) -> tuple[str, ...] | None:
    """The scope as far as its `depth`th part that ends in a number, or its last such part if it has fewer."""
    ends = [index + 1 for index, part in enumerate(scope) if re.search(r"(^|[._])\d+$", part)]
    return scope[: ends[:depth][-1]] if ends else None


def _require_shapes(graph: Graph) -> None:
    checked = set()
    for node in graph.nodes:
        for tensor in node.outputs:
            if id(tensor.type) in checked:
                continue
            checked.add(id(tensor.type))
            if tensor.type.dtype in CONTAINERS:
                cause = f"only tensors can be planned for, but {quote(tensor.name)} is an ONNX {tensor.type.dtype}"
                raise Error(cause).within(str(node))
            if tensor.type.shape is None or tensor.type.dtype is None:
                cause = f"planning needs every shape and type, but those of {quote(tensor.name)} are unknown"
                raise Error(cause, hint="`ffcli infer-shapes` says why").within(str(node))
            if math.prod(integer_shape(tensor.shape) or ()) > MAX_SIZE:
                raise Error(f"{quote(tensor.name)} is past the planner's limit of 2^63 elements").within(str(node))
