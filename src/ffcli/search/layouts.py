"""Choosing every node's split along the tensor axis at once, to make the sum of their costs least.

The data and context axes leave no choice: they follow the batch and the sequence. Along the tensor axis a node may
take any of its operator's factors, or make copies.

- **Variables.** One for each node of each kind of block, so that repeats are laid out alike. One for each weight that
  is read twice: how it is held. And one for each tensor with several readers: the layout that is made once for them.
- **Costs.** A node's kernels and its weights' gradients, and for each edge the redistribution, forward and backward.
  All are priced by lowering them, as a whole step is.
- **Constraints.** Unless the plan is `mixed`, this is tensor parallelism as Megatron-LM has it: layers slice their
  weights, nothing splits the batch, and only sequence parallelism slices activations anew. Whether a layer is sliced
  by columns or by rows is what is found here.

Variable elimination finds the least sum.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable
from functools import cache, partial
from itertools import pairwise
from typing import NamedTuple, TypeAlias

from ffcli.costs.hardware import Hardware
from ffcli.costs.segments import time_pass
from ffcli.costs.state import price_state
from ffcli.ir.tensor import Layout, Role
from ffcli.lazy import Array, np
from ffcli.ops.attention import Attending
from ffcli.ops.experts import Experts
from ffcli.ops.indexing import Lookup
from ffcli.parallel.splits import COPY, Split
from ffcli.search.elimination import Eliminator
from ffcli.step.choices import Choices
from ffcli.step.instructions import LocalTensor
from ffcli.step.lowering import Redistributor
from ffcli.step.mesh import TENSOR
from ffcli.step.model import Model, NodeKind, TensorInfo
from ffcli.step.operators import OperatorLowering
from ffcli.step.parameters import describe_parameter
from ffcli.step.segments import Partition
from ffcli.step.sharding import NodeLayouts, Sharding, dealt_out, expert_layouts, node_layouts, result_layout
from ffcli.step.tape import Tape

#: Seconds charged for a redistribution that the choices rule out. Finite, so that there is always an answer.
RULED_OUT = 1e4
#: Of layouts that are about as fast, the one that keeps less wins: a byte is charged this share of writing it.
_MEMORY_TIE_BREAK = 0.02


class Solution(NamedTuple):
    """The split of each node variable along the tensor axis, and the role there of each weight that is read twice."""

    splits: tuple[Split, ...]
    weights: tuple[Role, ...]


class _NodeTerm(NamedTuple):
    """A node's own cost. Its table is indexed by the node's option."""

    kind: NodeKind
    #: The operands that are weights of this node alone, and the outputs that are the model's.
    own_weights: tuple[int, ...]
    results: tuple[int, ...]


class _WeightTerm(NamedTuple):
    """The cost of holding a weight that is read twice. Its table is indexed by its role."""

    info: TensorInfo


class _End(NamedTuple):
    """One operand or output of a kind of node."""

    kind: NodeKind
    slot: int


class _SharedTerm(NamedTuple):
    """The redistribution that several readers share. Indexed by the maker's option and by the layout that is made."""

    maker: _End | _WeightTerm
    readers: tuple[_End, ...]


class _EdgeTerm(NamedTuple):
    """One read. Indexed by the maker's option, by the shared layout if there is one, and by the reader's option."""

    maker: _End | _WeightTerm
    reader: _End
    shared: _SharedTerm | None = None


_Term: TypeAlias = _NodeTerm | _WeightTerm | _SharedTerm | _EdgeTerm


class _Repeated(NamedTuple):
    """A term that the model has so many `times`. `axes` says which distinct variable indexes each axis of its table."""

    term: _Term
    times: int
    axes: tuple[int, ...]


class LayoutProblem:
    """The structure of the problem for one model, which is the same on every mesh."""

    def __init__(self, model: Model) -> None:
        self.model = model
        #: The variable of each node, and the kind of each such variable.
        self.variables: list[int] = []
        self.kinds: list[NodeKind] = []
        starts: dict[Hashable, int] = {}
        for start, stop in pairwise(model.bounds):
            first = starts.setdefault(model.signature(range(start, stop), model.kinds), len(self.kinds))
            if first == len(self.kinds):
                self.kinds += model.kinds[start:stop]
            self.variables += range(first, first + stop - start)
        self.blocks = Partition(model, [range(start, stop) for start, stop in pairwise(model.bounds)], self.variables)
        self._eliminator: Eliminator[_Repeated] | None = None

    def solve(self, choices: Choices, hardware: Hardware) -> Solution:
        """The best splits on one mesh."""
        shared = self.model.shared_weights
        if choices.tensor == 1:
            copied: Role = "copy"
            return Solution(tuple(kind.splits.allowed[COPY] for kind in self.kinds), (copied,) * len(shared))
        self._eliminator = self._eliminator or self._make_eliminator()
        tables = CostTables(self.model, choices, hardware)
        values = self._eliminator.minimize(tables.table)
        splits = [tables.options(kind)[value][0] for kind, value in zip(self.kinds, values, strict=False)]
        held = zip(shared, values[len(self.kinds) :], strict=False)
        return Solution(
            tuple(splits), tuple(_weight_roles(self.model.info[name], choices)[value] for name, value in held)
        )

    def sharding(self, solution: Solution, choices: Choices) -> Sharding:
        """The layouts that a solution gives on a mesh. A node whose split does not divide there makes copies."""
        model, mesh = self.model, choices.mesh
        layouts_of = cache(partial(_layouts, choices))
        by_variable = [layouts_of(kind, split) for kind, split in zip(self.kinds, solution.splits, strict=True)]
        nodes = [by_variable[variable] for variable in self.variables]
        weights = {}
        for name, role in zip(model.shared_weights, solution.weights, strict=True):
            weights[name] = _held(model.info[name], role, choices)
        results = {}
        for name in model.results.values():
            if maker := model.makers.get(name):
                gathers = name == model.logits and not choices.loss_parallel
                results[name] = result_layout(nodes[maker[0]].outputs[maker[1]], mesh, gathers_classes=gathers)
        return Sharding(model, mesh, nodes, weights, results)

    def _make_eliminator(self) -> Eliminator[_Repeated]:
        model = self.model
        weight_variables = {name: len(self.kinds) + index for index, name in enumerate(model.shared_weights)}
        counts: Counter[tuple[_Term, tuple[int, ...]]] = Counter()
        shared_variables: dict[Hashable, int] = {}
        for name, variable in weight_variables.items():
            counts[_WeightTerm(model.info[name]), (variable,)] += 1
        for segment, count in zip(self.blocks.examples, self.blocks.counts, strict=True):
            reads: dict[str, list[tuple[_End, int]]] = {}
            for node_id in segment.nodes:
                counts[self._node_term(node_id), (self.variables[node_id],)] += count
                for slot, name in enumerate(model.operands[node_id]):
                    reads.setdefault(name, []).append((_End(model.kinds[node_id], slot), self.variables[node_id]))
            for name, readers in reads.items():
                maker: _End | _WeightTerm
                if name in weight_variables:
                    maker, source = _WeightTerm(model.info[name]), weight_variables[name]
                elif name in model.makers and model.kinds[model.makers[name][0]].traits.worth_sharding:
                    node_id, slot = model.makers[name]
                    maker, source = _End(model.kinds[node_id], slot), self.variables[node_id]
                else:  # it is whole on every device, and going from a copy to any slice is local
                    continue
                if len(readers) == 1:
                    counts[_EdgeTerm(maker, readers[0][0]), (source, readers[0][1])] += count
                    continue
                shared = _SharedTerm(maker, tuple(dict.fromkeys(end for end, _ in readers)))
                fresh = len(self.kinds) + len(weight_variables) + len(shared_variables)
                variable = shared_variables.setdefault((source, maker, *readers), fresh)
                counts[shared, (source, variable)] += count
                for end, reader in readers:
                    counts[_EdgeTerm(maker, end, shared), (source, variable, reader)] += count
        terms = []
        for (term, scope), count in counts.items():
            distinct = tuple(dict.fromkeys(scope))
            terms.append((_Repeated(term, count, tuple(map(distinct.index, scope))), distinct))
        return Eliminator(len(self.kinds) + len(weight_variables) + len(shared_variables), terms)

    def _node_term(self, node_id: int) -> _NodeTerm:
        model = self.model
        own = [
            slot
            for slot, name in enumerate(model.operands[node_id])
            if name in model.weights and len(model.readers[name]) == 1
        ]
        results = [
            slot for slot, tensor in enumerate(model.nodes[node_id].outputs) if tensor.name in model.results.values()
        ]
        return _NodeTerm(model.kinds[node_id], tuple(own), tuple(results))


class CostTables:
    """The seconds of each term under each of its options, on one mesh, for one microbatch."""

    def __init__(self, model: Model, choices: Choices, hardware: Hardware) -> None:
        self.model, self.choices, self.hardware, self.mesh = model, choices, hardware, choices.mesh
        self.microbatches = choices.microbatches(model.batch.size)
        self.options = cache(self._options)
        self._move = cache(self._price_move)
        self._term_table = cache(self._make_table)
        self._byte_seconds = _MEMORY_TIE_BREAK / hardware.machine.memory_bandwidth

    def table(self, repeated: _Repeated) -> Array:
        """The table of a term, with one axis for each of its distinct variables."""
        table = repeated.times * self._term_table(repeated.term)
        if len(set(repeated.axes)) == len(repeated.axes):
            return table
        return np.einsum(table, list(repeated.axes), sorted(set(repeated.axes)))

    def node_seconds(self, kind: NodeKind, layouts: NodeLayouts, own_weights: tuple[int, ...] = ()) -> float:
        """The time of a node alone, forward and backward, with that of reducing and updating some of its weights."""
        tape, lowering, shapes = self._scratch()
        operands = []
        for info, layout in zip(kind.operands, layouts.inputs, strict=True):
            operands.append(LocalTensor("", shapes.local_shape(info, layout), info.dtype, info.requires_grad))
            operands[-1].is_weight = info.from_weights
        made = [shapes.local_shape(info, layout) for info, layout in zip(kind.outputs, layouts.outputs, strict=True)]
        seconds = self._both_ways(tape, lowering.lower(kind, layouts, operands, made))
        for slot in own_weights:
            seconds += self._holding(kind.operands[slot], layouts.inputs[slot])
        return seconds + self._byte_seconds * sum(operands[slot].bytes for slot in kind.saved)

    def _options(self, kind: NodeKind) -> list[tuple[Split, NodeLayouts]]:
        """A node's splits along the tensor axis, with copies first if they are allowed."""
        choices, copy = self.choices, kind.splits.allowed[COPY]
        if isinstance(kind.op, Experts) and (choices.expert > 1 or not choices.mixed):
            return [(copy, expert_layouts(kind, choices))]
        found = {}
        for split in (
            (copy, *kind.splits.allowed.values())
            if kind.traits.worth_sharding and not kind.outputs[0].holds_experts
            else (copy,)
        ):
            if self._may_take(kind, split) and (layouts := node_layouts(kind, choices, split)):
                found[split] = layouts
        splits = list(found) if choices.mixed else self._in_megatron_style(kind, list(found))
        return [(split, found[split]) for split in splits]

    def _may_take(self, kind: NodeKind, split: Split) -> bool:
        choices = self.choices
        if split == kind.batch:
            return choices.shares_batch
        if split == kind.sequence:  # layers and attention on a sliced sequence would be context parallelism
            works_on_it = isinstance(kind.op, Attending) or (kind.is_layer and not kind.traits.stays_whole)
            return (choices.mixed or choices.sequence_parallel) and not works_on_it
        return True

    def _in_megatron_style(self, kind: NodeKind, splits: list[Split]) -> list[Split]:
        """Layers slice their weights, and under sequence parallelism norms are sliced too, wherever sizes divide."""
        slicing = [split for split in splits if slices_weight(kind, split)]
        by_columns = [split for split in slicing if isinstance(split.outputs[0], int)]
        if isinstance(kind.op, Lookup) and kind.is_layer and self.model.is_language_model:
            if kind.operands[1].shape[0] < _vocabulary(self.model):
                return [split for split in splits if split not in slicing and "sum" not in split.outputs]
            return [split for split in slicing if split not in by_columns] or slicing or splits
        if kind.traits.stays_whole:
            return [split for split in splits if split == kind.sequence] or splits[:1]
        if kind.is_layer and kind.traits.in_head and self.model.logits:
            return by_columns or splits
        if kind.is_layer:
            return slicing if by_columns or (slicing and isinstance(kind.op, Attending)) else splits
        if self.choices.sequence_parallel and is_norm(kind):
            return [split for split in splits if split.size is not None] or splits
        return splits

    def _make_table(self, term: _Term) -> Array:
        if isinstance(term, _NodeTerm):
            return np.array([self._node(term, layouts) for _, layouts in self.options(term.kind)])
        if isinstance(term, _WeightTerm):
            return np.array([self._holding(term.info, layout) for layout in self._made(term)])
        info, haves = _info(term.maker), self._made(term.maker)
        if isinstance(term, _SharedTerm):  # its first value is to share nothing
            return np.array(
                [[0, *(self._move(info, have, want) for want in self._wanted(*term.readers))] for have in haves]
            )
        wants = [layouts.inputs[term.reader.slot] for _, layouts in self.options(term.reader.kind)]
        moving = np.array([[self._move(info, have, want) for want in wants] for have in haves])
        barred = RULED_OUT * np.array([[self._is_ruled_out(term, have, want) for want in wants] for have in haves])
        if term.shared is None:
            return moving + barred
        served = [[offer == want for want in wants] for offer in (None, *self._wanted(*term.shared.readers))]
        return np.where(served, 0, moving[:, None]) + barred[:, None]

    def _node(self, term: _NodeTerm, layouts: NodeLayouts) -> float:
        seconds = self.node_seconds(term.kind, layouts, term.own_weights)
        for slot in term.results:
            made = layouts.outputs[slot]
            seconds += self._move(term.kind.outputs[slot], made, result_layout(made, self.mesh, gathers_classes=False))
        return seconds

    def _made(self, maker: _End | _WeightTerm) -> list[Layout]:
        if isinstance(maker, _WeightTerm):
            return [_held(maker.info, role, self.choices) for role in _weight_roles(maker.info, self.choices)]
        return [layouts.outputs[maker.slot] for _, layouts in self.options(maker.kind)]

    def _wanted(self, *readers: _End) -> list[Layout]:
        return list(dict.fromkeys(layouts.inputs[end.slot] for end in readers for _, layouts in self.options(end.kind)))

    def _is_ruled_out(self, edge: _EdgeTerm, have: Layout, want: Layout) -> bool:
        """Activations are never made into partial sums. They are sliced anew only with sequence parallelism, which
        always reduce-scatters in place of an all-reduce.
        """
        axis = self.mesh.of(TENSOR)[0]
        if have == want or isinstance(edge.maker, _WeightTerm) or _info(edge.maker).from_weights:
            return False
        reader = edge.reader.kind
        if axis in want.copy:
            could_be_sliced = reader.sequence is not None and not reader.macs
            return axis in have.sum and could_be_sliced and self.choices.sequence_parallel and not self.choices.mixed
        if axis in want.sum:
            return axis not in have.sum
        if self.choices.mixed or self.choices.sequence_parallel or reader.is_layer:
            return False
        return have.roles[axis] != want.roles[axis] and not (edge.maker.kind.op.view and axis in have.copy)

    def _holding(self, info: TensorInfo, layout: Layout) -> float:
        """The time that a weight's gradient and update take, spread over the microbatches."""
        tensor = LocalTensor("", layout.local_shape(info.shape, self.mesh.sizes), info.dtype, info.requires_grad)
        parameter = describe_parameter(tensor, layout, self.choices, is_expert=False)
        cost = price_state([parameter], self.model.workload, self.choices, self.hardware)
        # Gradients travel together, so one weight adds its bytes to a collective but not a latency.
        empty = parameter._replace(shape=(0,))
        latency = price_state([empty], self.model.workload, self.choices, self.hardware).reduction
        return (cost.reduction - latency + cost.update) / self.microbatches + self._byte_seconds * cost.weights

    def _price_move(self, info: TensorInfo, have: Layout, want: Layout) -> float:
        if have == want:
            return 0.0
        tape, _, redistributor = self._scratch()
        source = LocalTensor("", redistributor.local_shape(info, have), info.dtype, info.requires_grad)
        moved = redistributor.move(source, info, have, want, redistributor.local_shape(info, want), None)
        return self._both_ways(tape, [moved])

    def _scratch(self) -> tuple[Tape, OperatorLowering, Redistributor]:
        tape = Tape()
        lowering = OperatorLowering(tape, self.model.workload, self.choices)
        return tape, lowering, Redistributor(lowering, self.microbatches)

    def _both_ways(self, tape: Tape, outputs: list[LocalTensor]) -> float:
        outputs = [tape.stored(output) for output in outputs]
        forward = tape.instructions
        backward = tape.run_backward([(output, tape.new_gradient(output)) for output in outputs])
        timed = time_pass([*forward, *backward], self.hardware, self.mesh)
        return timed.computing + timed.waiting


def slices_weight(kind: NodeKind, split: Split) -> bool:
    """Whether a split slices a weight matrix, as against a bias."""
    pairs = zip(kind.operands, split.inputs, strict=True)
    return any(x.from_weights and len(x.shape) > 1 and isinstance(role, int) for x, role in pairs)


def is_norm(kind: NodeKind) -> bool:
    """Whether it is a normalization layer, as against a softmax."""
    return kind.op.family == "norm" and kind.op.saves == "operands"


def _layouts(choices: Choices, kind: NodeKind, split: Split) -> NodeLayouts:
    if isinstance(kind.op, Experts) and split.name == COPY and (choices.expert > 1 or not choices.mixed):
        return expert_layouts(kind, choices)
    layouts = node_layouts(kind, choices, split) or node_layouts(kind, choices, kind.splits.allowed[COPY])
    assert layouts  # copies always divide
    return layouts


def _info(maker: _End | _WeightTerm) -> TensorInfo:
    return maker.info if isinstance(maker, _WeightTerm) else maker.kind.outputs[maker.slot]


def _weight_roles(info: TensorInfo, choices: Choices) -> list[Role]:
    if info.holds_experts:
        return ["copy"]
    return ["copy", *(dimension for dimension, size in enumerate(info.shape) if size % choices.tensor == 0)]


def _held(info: TensorInfo, role: Role, choices: Choices) -> Layout:
    mesh = choices.mesh
    roles = [(axis, role if axis in mesh.of(TENSOR) else "copy") for axis in mesh.order]
    return dealt_out(Layout.of(len(info.shape), roles), info, mesh)


def _vocabulary(model: Model) -> int:
    """The rows of the longest table. Shorter ones, such as that of positions, stay whole."""
    return max(
        kind.operands[1].shape[0] for kind in model.distinct_kinds if kind.is_layer and isinstance(kind.op, Lookup)
    )
