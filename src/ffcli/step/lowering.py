"""Lowering one segment of a model to what one device does with one microbatch.

A node becomes *instructions*: kernels, and the collectives that redistribute its operands, on the local shards of its
tensors. They are recorded on a tape, which gives the backward pass. Time is then a sum over the instructions, and
memory is the liveness of their tensors.

Gathering sharded weights and reducing gradients happen around a segment, not within it; `parameters.py` has those.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from ffcli.ir.tensor import Layout
from ffcli.ops.attention import Attending
from ffcli.ops.experts import Experts
from ffcli.parallel.routes import Transition, adjoint, route
from ffcli.step.choices import Choices
from ffcli.step.instructions import Collective, Instruction, LocalTensor
from ffcli.step.mesh import CONTEXT, TENSOR
from ffcli.step.model import NodeKind, TensorInfo
from ffcli.step.operators import OperatorLowering
from ffcli.step.parameters import Parameter, describe_parameter
from ffcli.step.segments import Segment
from ffcli.step.sharding import Sharding
from ffcli.step.tape import Tape
from ffcli.step.workload import Workload

#: A chunked loss works on the logits of this many tokens at a time.
LOSS_CHUNK = 1024


@dataclass
class LoweredSegment:
    """The instructions of one segment, and the tensors at its ends."""

    forward: list[Instruction]
    #: The forward instructions that run a second time, just before the backward pass.
    recompute: list[Instruction]
    backward: list[Instruction]
    #: The part of `backward` that is selective recomputation.
    selectively_recomputed: list[Instruction]
    #: In the order of the segment's outputs.
    outputs: list[LocalTensor]
    #: The gradients that arrive from later segments.
    incoming: list[LocalTensor]
    #: What is still live when the backward pass ends: the gradients that it made, and lasting outputs.
    outgoing: list[LocalTensor]
    #: In the order of the segment's weights, then LoRA's adapters, and in the first segment the unused weights.
    parameters: list[Parameter]
    #: The bytes of the buffers that its kernels keep for good, by a key that is the same where they can be shared.
    workspaces: dict[tuple[float, float], float]
    #: How many mixtures of experts it has.
    routings: int
    #: The tensors, each in a layout, that are dropped after the forward pass and gathered again for the backward pass.
    regathered: set[tuple[str, Layout]]


def lower(segment: Segment, sharding: Sharding, choices: Choices) -> LoweredSegment:
    """What a device does for one segment and one microbatch."""
    return _SegmentLowering(segment, sharding, choices).run()


class Redistributor:
    """Lowers redistributions onto a tape."""

    def __init__(self, operators: OperatorLowering, microbatches: int) -> None:
        self.tape, self.stack, self.choices = operators.tape, operators.stack, operators.choices
        self.mesh, self.microbatches = self.choices.mesh, microbatches
        self._gathers_in_8_bits = operators.workload.precision == "fp8" and self.stack.fuses_activations

    def local_shape(self, info: TensorInfo, layout: Layout, batch_axis: int | None = None) -> tuple[float, ...]:
        """The shape of one device's shard of one microbatch."""
        shape: list[float] = list(layout.local_shape(info.shape, self.mesh.sizes))
        if info.batched and shape:
            shape[batch_axis or 0] /= self.microbatches
        return tuple(shape)

    def is_regathered(self, have: Layout, want: Layout) -> bool:
        """Whether a node that saves what this gathers would rather gather it again. Ring attention always would."""
        if self.choices.recompute == "full":
            return False
        for transition in route(have, want, self.mesh.order):
            if transition.kind == "all_gather":
                return self.stack.regathers_sequence or transition.axes[0] in self.mesh.of(CONTEXT)
        return False

    def move(
        self,
        source: LocalTensor,
        info: TensorInfo,
        have: Layout,
        want: Layout,
        shape: tuple[float, ...],
        reader: NodeKind | None,
    ) -> LocalTensor:
        """The tensor in another layout, where it has this local shape. Its gradient comes back by the adjoint route."""
        tape, transitions = self.tape, route(have, want, self.mesh.order)
        source = tape.stored(source)
        elements = math.prod(info.shape) / (self.microbatches if info.batched else 1)
        if not any(transition.kind for transition in transitions):
            result = tape.view(source, shape, source.requires_grad)
        else:
            result = tape.tensor(shape, source.dtype, source.requires_grad)
            result.is_weight = source.is_weight
            for transition in transitions:
                self._send(transition, elements, source, result, self._beside(transition, reader, backward=False))

        def backward(gradients: list[LocalTensor]) -> None:
            gradient = gradients[0] if result.base else tape.new_gradient(source)
            for transition in adjoint(transitions):
                self._send(
                    transition, elements, gradients[0], gradient, self._beside(transition, reader, backward=True)
                )
            tape.accumulate(source, gradient)

        tape.record([result], backward)
        return result

    def gather_again(self, result: LocalTensor, instructions: Sequence[Instruction]) -> None:
        """Have the backward pass repeat the instructions that made a tensor, in place of keeping it."""
        again = []
        for instruction in instructions:
            if isinstance(instruction, Collective) and self.stack.overlaps_input_gradients:
                instruction = replace(instruction, beside=instruction.beside or "matmul")
            again.append(instruction)
        result.remake = tuple(again)

    def _send(
        self,
        transition: Transition,
        elements: float,
        source: LocalTensor,
        result: LocalTensor,
        beside: Literal["matmul", "attention"] | None,
    ) -> None:
        if (kind := transition.kind) is None:
            return
        tape, size = self.tape, elements / transition.share(self.mesh.sizes)
        # Transformer Engine narrows what sequence parallelism gathers for an 8-bit product before it is sent.
        is_narrowed = self._gathers_in_8_bits and kind == "all_gather" and transition.axes[0] in self.mesh.of(TENSOR)
        dtype = "float8_e4m3fn" if is_narrowed and not source.is_weight else source.dtype
        collective = Collective(tape.node, (source,), (result,), kind, transition.axes, size, dtype, beside)
        tape.emit(collective)
        last = len(source.shape) - 1
        if kind == "all_to_all" or (last > 0 and last in (transition.before, transition.after)):
            tape.kernel([result], [], traffic=2 * collective.bytes)  # the shards are interleaved in memory

    def _beside(
        self, transition: Transition, reader: NodeKind | None, *, backward: bool
    ) -> Literal["matmul", "attention"] | None:
        """The kernels that a collective can run beside."""
        if transition.kind == "all_to_all" or reader is None:
            return None
        if transition.axes[0] in self.mesh.of(CONTEXT):
            return "attention" if isinstance(reader.op, Attending) else None
        if transition.axes[0] in self.mesh.of(TENSOR):
            is_input_gradient = backward and transition.before == "sum" and self.stack.overlaps_input_gradients
            if is_input_gradient or (self.choices.tensor_overlap and transition.kind != "all_reduce"):
                return "matmul"
        return None


class _SegmentLowering:
    def __init__(self, segment: Segment, sharding: Sharding, choices: Choices) -> None:
        self.segment, self.sharding, self.choices, self.model = segment, sharding, choices, sharding.model
        self.workload: Workload = self.model.workload
        self.tape = Tape()
        self.operators = OperatorLowering(self.tape, self.workload, choices)
        self.redistributor = Redistributor(self.operators, choices.microbatches(self.model.batch.size))
        self.is_recomputed = choices.recompute == "full" and segment.is_recomputable
        self.regathered: set[tuple[str, Layout]] = set()
        #: Each tensor in each layout that the segment has it in.
        self.tensors: dict[tuple[str, Layout], LocalTensor] = {}
        #: Inputs and weights, as they arrive.
        self.arrived: dict[str, LocalTensor] = {}
        #: For each redistribution, the instructions that it took.
        self.moves: dict[tuple[str, Layout], list[Instruction]] = {}

    def run(self) -> LoweredSegment:
        tape, segment = self.tape, self.segment
        for node_ids in self._kernel_groups():
            self._lower_nodes(node_ids)
        outputs = [tape.stored(self._as_made(name)) for name in segment.outputs]
        seeds = self._losses()
        forward = tape.instructions

        incoming = []
        for output in outputs:
            if output.requires_grad:
                incoming.append(tape.new_gradient(output))
                seeds.append((output, incoming[-1]))
        backward = tape.run_backward(seeds)

        arrived = [*self.arrived.values(), *(adapter for adapter, _, _ in self.operators.adapters)]
        outgoing = [gradient for tensor in arrived if (gradient := tape.gradient(tensor))]
        outgoing += [x for name, x in zip(segment.outputs, outputs, strict=True) if name in segment.lasting_outputs]
        recompute = self._recomputation(forward, backward) if self.is_recomputed else []
        if recompute:  # a checkpoint holds its inputs until its backward pass is over
            outgoing += [self.arrived[name] for name in segment.inputs if name in self.arrived]
        routings = sum(isinstance(self.model.kinds[node_id].op, Experts) for node_id in segment.nodes)
        return LoweredSegment(
            forward=forward,
            recompute=recompute,
            backward=backward,
            selectively_recomputed=tape.repeated if self.choices.recompute == "selective" else [],
            outputs=outputs,
            incoming=incoming,
            outgoing=outgoing,
            parameters=self._parameters([*recompute, *backward]),
            workspaces=self.operators.workspaces,
            routings=routings,
            regathered=self.regathered,
        )

    def _kernel_groups(self) -> list[list[int]]:
        """The segment's nodes in order, with the linear layers that the stack makes one product of together."""
        model, groups = self.model, dict[object, list[int]]()
        for node_id in self.segment.nodes:
            kind, key = model.kinds[node_id], object()
            if self.operators.stack.merges_linears and kind.op.name == "linear":
                names, layouts = model.operands[node_id], self.sharding.nodes[node_id]
                if all(name in model.weights for name in names[1:]):
                    key = names[0], layouts.inputs[:2], kind.traits.in_head, kind.traits.stays_whole
            groups.setdefault(key, []).append(node_id)
        return list(groups.values())

    def _lower_nodes(self, node_ids: list[int]) -> None:
        """Lower one node, or several linear layers that are one kernel."""
        model, tape = self.model, self.tape
        kinds = [model.kinds[node_id] for node_id in node_ids]
        tape.node = model.nodes[node_ids[0]].name
        operands, shapes = [], []
        for node_id, kind in zip(node_ids, kinds, strict=True):
            layouts = self.sharding.nodes[node_id]
            read = enumerate(zip(model.operands[node_id], layouts.inputs, strict=True))
            operands.append([self._read(name, want, kind, slot) for slot, (name, want) in read])
            for tensor, layout in zip(model.nodes[node_id].outputs, layouts.outputs, strict=True):
                shapes.append(self._shape(tensor.name, layout))

        if kinds[0].traits.in_head and model.logits:
            self._begin_loss(shapes[0])
        if len(node_ids) == 1:
            outputs = self.operators.lower(kinds[0], self.sharding.nodes[node_ids[0]], operands[0], shapes)
        else:
            infos = [kind.outputs[0] for kind in kinds]
            outputs = [tape.tensor(shape, x.dtype, x.requires_grad) for shape, x in zip(shapes, infos, strict=True)]
            outputs = self.operators.linears(kinds, operands, outputs)
        tape.use, tape.chunks = "activations", 1

        results = iter(outputs)
        for node_id in node_ids:
            for tensor, layout in zip(model.nodes[node_id].outputs, self.sharding.nodes[node_id].outputs, strict=True):
                self.tensors[tensor.name, layout] = next(results)

    def _begin_loss(self, logits: tuple[float, ...]) -> None:
        self.tape.use = "loss"
        if self.workload.loss == "chunked":
            self.tape.chunks = max(1, math.ceil(math.prod(logits[:-1]) / LOSS_CHUNK))

    def _shape(self, name: str, layout: Layout) -> tuple[float, ...]:
        return self.redistributor.local_shape(self.model.info[name], layout, self.model.batch.axes.get(name))

    def _as_made(self, name: str) -> LocalTensor:
        layout = self.sharding.made(name)
        assert layout is not None
        return self.tensors[name, layout]

    def _read(self, name: str, want: Layout, reader: NodeKind | None, slot: int = 0) -> LocalTensor:
        """A tensor in the layout that a node wants. Readers that want the same one share a redistribution."""
        if not name:  # an optional operand that is left out
            return LocalTensor(name, (0,), "bool")
        have = self.sharding.made(name) or want
        if (name, have) not in self.tensors:
            self.tensors[name, have] = self.arrived[name] = self._arrival(name, have)
        if have == want:
            return self.tensors[name, have]
        if (name, want) not in self.tensors:
            source, start = self.tape.stored(self.tensors[name, have]), len(self.tape.instructions)
            shape = self._shape(name, want)
            self.tensors[name, want] = self.redistributor.move(source, self.model.info[name], have, want, shape, reader)
            self.moves[name, want] = self.tape.instructions[start:]
        if reader and _saves(reader, slot) and self.redistributor.is_regathered(have, want):
            self.regathered.add((name, want))
            self.redistributor.gather_again(self.tensors[name, want], self.moves[name, want])
        return self.tensors[name, want]

    def _arrival(self, name: str, layout: Layout) -> LocalTensor:
        """A weight, a source, or what an earlier segment made."""
        model = self.model
        info, maker = model.info[name], model.makers.get(name)
        tensor = LocalTensor(name, self._shape(name, layout), info.dtype, info.requires_grad)
        tensor.is_weight = name in model.weights
        is_saved_by_maker = maker and model.kinds[maker[0]].saves_output and self.choices.recompute != "full"
        if name not in self.segment.own_inputs or is_saved_by_maker:
            tensor.resident = 0
        return tensor

    def _losses(self) -> list[tuple[LocalTensor, LocalTensor]]:
        """Lower the loss on each result that is made here. Returns where the backward pass starts, with gradients."""
        tape, model, seeds = self.tape, self.model, []
        for name, layout in self.sharding.results.items():
            if model.makers[name][0] not in self.segment.nodes:
                continue
            tape.node = model.nodes[model.makers[name][0]].name
            if name == model.logits:
                self._begin_loss(self._shape(name, layout))
            result = tape.stored(self._read(name, layout, None))
            tape.node, tape.use = None, "loss"
            if name == model.logits:
                loss = self.operators.cross_entropy(result, layout.shard[-1])
            elif result.requires_grad and model.logits is None:  # the user's own loss, which keeps what it reads
                loss = tape.tensor((), "float32", True)
                tape.record([loss], partial(self._backward_from_user_loss, result))
            else:
                continue
            seeds.append((loss, tape.tensor((), "float32")))
            tape.use, tape.chunks = "activations", 1
        return seeds

    def _backward_from_user_loss(self, result: LocalTensor, gradients: list[LocalTensor]) -> None:
        gradient = self.tape.new_gradient(result)
        self.tape.kernel([result], [gradient])
        self.tape.accumulate(result, gradient)

    def _recomputation(self, forward: list[Instruction], backward: list[Instruction]) -> list[Instruction]:
        """The forward instructions to run again. PyTorch stops at the last whose result the backward pass needs."""
        needed = {tensor.base or tensor for instruction in backward for tensor in instruction.reads}
        stop = len(forward)
        while stop and needed.isdisjoint(forward[stop - 1].writes):
            stop -= 1
        return forward[:stop] if self.operators.stack.stops_recomputing_early or not stop else list(forward)

    def _parameters(self, later: list[Instruction]) -> list[Parameter]:
        model, operators = self.model, self.operators
        needed = {tensor.base or tensor for instruction in later for tensor in instruction.reads}
        parameters = []
        for name in self.segment.weights:
            tensor, layout = self.arrived[name], self.sharding.made(name)
            assert layout is not None
            reader = model.kinds[model.readers[name][0][0]]
            is_matrix, is_expert = len(tensor.shape) > 1, model.info[name].holds_experts
            is_quantized = operators.is_quantized(reader) or is_expert
            parameter = describe_parameter(tensor, layout, self.choices, is_expert=is_expert)
            parameters.append(
                parameter._replace(
                    bits=self.workload.base_bits if is_matrix and is_quantized else None,
                    is_owned=name in self.segment.own_weights,
                    is_needed_backward=tensor in needed,
                    is_accumulated_in_place=tensor in operators.accumulated_in_place,
                )
            )
        for adapter, weight, dimension in operators.adapters:
            adapted = self.sharding.made(weight.name) or Layout.of(2)
            shard = tuple(axes if index == dimension else () for index, axes in enumerate(adapted.shard))
            parameter = describe_parameter(adapter, Layout(shard), self.choices, is_expert=False)
            parameters.append(
                parameter._replace(
                    is_adapter=True,
                    is_needed_backward=True,
                    is_accumulated_in_place=adapter in operators.accumulated_in_place,
                )
            )
        if self.segment.nodes[0] == 0:
            for name in model.unused_weights:
                shape, dtype = model.info[name].shape, model.info[name].dtype
                parameters.append(Parameter(name, shape, dtype, False, frozenset(), False, is_used=False))
        return parameters


def _saves(reader: NodeKind, slot: int) -> bool:
    """Whether the backward pass needs an operand. An adapter needs its layer's input, although the layer does not."""
    return slot in reader.saved or (slot == 0 and reader.traits.has_adapter)
