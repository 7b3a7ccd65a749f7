"""The kernels of one node, forward and backward.

Most operators are one kernel each way, bound by memory, and need nothing here: what they save follows from their
declaration. Products, attention, lookups and mixtures of experts have kernels of their own kinds.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

from ffcli.ir.tensor import integer_shape
from ffcli.ops.attention import Attending, Attention
from ffcli.ops.experts import Experts
from ffcli.ops.indexing import Lookup
from ffcli.step import eager
from ffcli.step.choices import Choices
from ffcli.step.instructions import Collective, FlashAttention, LocalTensor, Matmul
from ffcli.step.model import NodeKind
from ffcli.step.sharding import NodeLayouts
from ffcli.step.stacks import STACKS
from ffcli.step.tape import Tape, stored_tensors
from ffcli.step.workload import Workload

Shape = tuple[float, ...]

#: To merge one more partial result of ring attention, a 16-bit element is read and a float32 one read and written.
_MERGE_BYTES = 10


class OperatorLowering:
    """Lowers nodes onto a tape, under one workload and strategy."""

    def __init__(self, tape: Tape, workload: Workload, choices: Choices) -> None:
        self.tape, self.workload, self.choices = tape, workload, choices
        self.stack = STACKS[workload.stack]
        #: LoRA's new weights, each with the weight that it adapts and the dimension that they share.
        self.adapters: list[tuple[LocalTensor, LocalTensor, int]] = []
        #: The weights whose gradients go straight into their buffers.
        self.accumulated_in_place: set[LocalTensor] = set()
        #: Transformer Engine hands autograd a stand-in for such a gradient, and keeps one of each shape: its bytes.
        self.workspaces: dict[tuple[float, float], float] = {}

    def lower(
        self, kind: NodeKind, layouts: NodeLayouts, operands: Sequence[LocalTensor], shapes: Sequence[Shape]
    ) -> list[LocalTensor]:
        """A node's outputs, which have these local shapes."""
        tape, op = self.tape, kind.op
        if op.view or (op.name == "cast" and kind.operands[0].dtype == kind.outputs[0].dtype):
            return self._view(kind, tape.stored(operands[0]), shapes)
        if op.name in self.stack.unfused:
            return [eager.CHAINS[op.name](tape, *operands)]
        outputs = []
        for shape, info in zip(shapes, kind.outputs, strict=True):
            outputs.append(tape.tensor(shape, info.dtype, info.requires_grad))
        if isinstance(op, Experts):
            self._experts(op, layouts, operands, outputs[0])
        elif isinstance(op, Attending):
            self._attention(kind, operands, outputs[0])
        elif op.name == "linear":
            return self.linears([kind], [operands], outputs)
        elif kind.macs:
            return self._product(kind, layouts, operands, outputs)
        elif isinstance(op, Lookup):
            self._lookup(op, kind, operands, outputs[0])
        else:
            self._elementwise(kind, operands, outputs)
        return outputs

    def linears(
        self, kinds: Sequence[NodeKind], operands: Sequence[Sequence[LocalTensor]], outputs: Sequence[LocalTensor]
    ) -> list[LocalTensor]:
        """Linear layers that read one tensor, as one product."""
        x = self.tape.stored(operands[0][0])
        weights = [weight for layer in operands for weight in layer[1:]]
        columns = sum(output.shape[-1] for output in outputs)
        work = Matmul(math.prod(x.shape[:-1]), columns, x.shape[-1], self._product_dtype(kinds[0], x))
        self._multiply(x, weights, outputs, work, is_quantized=self.is_quantized(kinds[0]))
        results = list(outputs)
        adapted = [index for index, kind in enumerate(kinds) if kind.traits.has_adapter]
        if adapted:
            updated = self._adapted(x, [operands[index][1] for index in adapted], [outputs[index] for index in adapted])
            for index, result in zip(adapted, updated, strict=True):
                results[index] = result
        return [self._activated(kind, result) for kind, result in zip(kinds, results, strict=True)]

    def cross_entropy(self, logits: LocalTensor, class_axes: tuple[str, ...]) -> LocalTensor:
        """The loss. Where `class_axes` slice the vocabulary, devices combine their parts by log-sum-exp."""
        tape = self.tape
        for _ in ("maximum", "sum of exponentials", "target's logit") if class_axes else ():
            statistic = tape.tensor(logits.shape[:-1], "float32")
            tape.emit(
                Collective(None, (logits,), (statistic,), "all_reduce", class_axes, statistic.elements, "float32")
            )
        if "cross_entropy" in self.stack.unfused and self.workload.loss != "chunked":
            return eager.cross_entropy(tape, logits)
        # A fused loss reads the logits twice, and writes their gradient over them.
        loss = tape.tensor((), "float32", logits.requires_grad)
        tape.kernel([logits], [loss], traffic=3 * logits.bytes)

        def backward(gradients: list[LocalTensor]) -> None:
            tape.kernel([logits], [], traffic=2 * logits.bytes)
            tape.accumulate(logits, tape.view(logits, logits.shape))

        tape.record([loss], backward)
        return loss

    def is_quantized(self, kind: NodeKind) -> bool:
        """Whether QLoRA stores this node's weight in fewer bits."""
        return bool(self.workload.base_bits) and _is_block_layer(kind)

    def _product_dtype(self, kind: NodeKind, x: LocalTensor) -> str:
        if self.workload.precision == "fp8" and _is_block_layer(kind):
            return "float8"
        return "float32" if x.dtype == "float32" else self.workload.dtype

    def _view(self, kind: NodeKind, x: LocalTensor, shapes: Sequence[Shape]) -> list[LocalTensor]:
        outputs = [
            self.tape.view(x, shape, info.requires_grad) for shape, info in zip(shapes, kind.outputs, strict=True)
        ]
        if len(outputs) == 1 and outputs[0].bytes == x.bytes:
            self.tape.pass_through(x, outputs[0])
        else:
            self.tape.record_kernel([x], outputs)
        return outputs

    def _elementwise(self, kind: NodeKind, operands: Sequence[LocalTensor], outputs: list[LocalTensor]) -> None:
        tape, op, traits = self.tape, kind.op, kind.traits
        if (traits.fusible and self.stack.fuses_activations) or (traits.in_batch_norm and op.family == "elementwise"):
            outputs[0].sources = stored_tensors(operands)
            return
        is_fused = any(operand.sources for operand in operands)
        if op.name in ("add", "sub") and not is_fused:
            tape.add(operands, outputs[0])
            return
        saved = list(operands) if is_fused else [operands[index] for index in kind.saved]
        written = list(outputs)
        if kind.saves_output:
            saved += outputs
        if op.saves == "mask" and kind.requires_grad:
            written.append(tape.tensor(outputs[0].shape, "bool"))
            saved.append(written[-1])
        elif op.name == "max_pool" and kind.requires_grad:
            written.append(tape.tensor(outputs[0].shape, "int64"))  # where each maximum was
            saved.append(written[-1])
        tape.kernel(operands, written)
        tape.record_kernel(operands, outputs, saved)

    def _lookup(self, op: Lookup, kind: NodeKind, operands: Sequence[LocalTensor], output: LocalTensor) -> None:
        """It touches only the rows that it picks, but its gradient is as large as the table."""
        which_indices, which_table, axis = op.indexing(*(operand.shape for operand in kind.operands))
        indices, table = operands[which_indices], self.tape.stored(operands[which_table])
        picked = indices.elements * table.bytes / max(1, table.shape[axis])
        traffic = indices.bytes + min(table.bytes, max(output.bytes, picked)) + output.bytes
        self.tape.kernel([indices, table], [output], traffic=traffic)
        self.tape.record_kernel([table], [output], saved=[indices])

    def _product(
        self, kind: NodeKind, layouts: NodeLayouts, operands: Sequence[LocalTensor], outputs: list[LocalTensor]
    ) -> list[LocalTensor]:
        """Any other operator with multiply-accumulates, such as a convolution, as the product that it amounts to."""
        operands = [self.tape.stored(operand) for operand in operands]
        x, output = operands[0], outputs[0]
        whole = math.prod(kind.outputs[0].shape)
        inner = kind.macs / max(whole, 1) / self.choices.mesh.size(layouts.outputs[0].sum)
        if len(operands) > 1 and operands[1].is_weight:
            columns, count = max(1.0, operands[1].elements / max(inner, 1)), 1.0
        else:
            columns, count = (output.shape[-1] if output.shape else 1), math.prod(output.shape[:-2])
        rows = output.elements / max(columns * count, 1)
        self._multiply(x, operands[1:], outputs, Matmul(rows, columns, inner, self._product_dtype(kind, x), count))
        return [self._activated(kind, output), *outputs[1:]]

    def _multiply(
        self,
        x: LocalTensor,
        others: Sequence[LocalTensor],
        outputs: Sequence[LocalTensor],
        work: Matmul,
        *,
        is_quantized: bool = False,
    ) -> None:
        """A product, and backward one more for each factor with a gradient, which needs the other factor."""
        tape = self.tape
        trained = [other for other in others if other.requires_grad]

        def narrowed(tensors: Sequence[LocalTensor]) -> Sequence[LocalTensor]:
            if work.dtype != "float8":
                return tensors
            narrow = [tape.tensor(tensor.shape, "float8_e4m3fn") for tensor in tensors]
            # A fusing stack has the kernel that makes a tensor write it in 8 bits, which costs no more.
            tape.kernel(tensors, narrow, traffic=0 if self.stack.fuses_activations else None)
            return narrow

        def dequantized() -> Sequence[LocalTensor]:
            if not is_quantized:
                return others
            wide = [tape.tensor(other.shape, other.dtype) for other in others]
            tape.kernel(others, wide, traffic=1.25 * sum(weight.bytes for weight in wide))
            return wide

        (left,) = narrowed([x])
        if left is not x and x.remake:  # what is gathered again is narrowed again
            left.remake = (tape.instructions[-1],)
        tape.kernel([left, *dequantized()], outputs, work)

        def backward(gradients: list[LocalTensor]) -> None:
            arrived = narrowed(gradients)
            if x.requires_grad:
                gradient = tape.new_gradient(x)
                transposed = work._replace(columns=work.inner, inner=work.columns)
                tape.kernel([*arrived, *dequantized()], [gradient], transposed)
                tape.accumulate(x, gradient)
            if trained:
                made = [self._weight_gradient(weight, work) for weight in trained]
                tape.kernel([*arrived, left], made, work._replace(rows=work.inner, inner=work.rows))
                for weight, gradient in zip(trained, made, strict=True):
                    tape.accumulate(weight, gradient)

        tape.record(outputs, backward)

    def _weight_gradient(self, weight: LocalTensor, work: Matmul) -> LocalTensor:
        gradient = self.tape.new_gradient(weight)
        if weight.is_weight and self.stack.accumulates_in_place:
            self.accumulated_in_place.add(weight.base or weight)
            self.workspaces[work.columns, work.inner] = 2 * work.columns * work.inner
            gradient.resident = 0
            if self.workload.has_master_weights:
                gradient.bytes *= 4  # its buffer is float32, and is read and written
        return gradient

    def _activated(self, kind: NodeKind, output: LocalTensor) -> LocalTensor:
        """The result of a layer's fused activation. Forward that is free; backward it is a kernel."""
        if not kind.op.fused:
            return output
        tape = self.tape
        if kind.saves_output:
            result = tape.view(output, output.shape, output.requires_grad)
            tape.record_kernel([output], [result], saved=[result])
            return result
        return tape.elementwise(output, saved=[output])

    def _adapted(
        self, x: LocalTensor, weights: Sequence[LocalTensor], outputs: Sequence[LocalTensor]
    ) -> list[LocalTensor]:
        """LoRA: `output + scale * B(A(x))`. peft's float32 adapters cast their input, unless autocast narrows them."""
        tape, rank, rows = self.tape, self.workload.lora or 1, math.prod(x.shape[:-1])
        is_wide = self.stack.has_wide_adapters and not self.workload.has_master_weights
        dtype = "float32" if is_wide else x.dtype
        down = [self._adapter(weight, "lora_A", (rank, x.shape[-1]), dtype) for weight in weights]
        up = [self._adapter(weight, "lora_B", (weight.shape[0], rank), dtype) for weight in weights]
        narrow = tape.tensor((*x.shape[:-1], rank * len(weights)), dtype, True)
        self._multiply(tape.cast(x, dtype), down, [narrow], Matmul(rows, narrow.shape[-1], x.shape[-1], dtype))
        updates = [tape.tensor(output.shape, dtype, True) for output in outputs]
        self._multiply(narrow, up, updates, Matmul(rows, sum(output.shape[-1] for output in outputs), rank, dtype))
        results = []
        for output, update in zip(outputs, updates, strict=True):
            scaled = update if self.stack.fuses_activations else tape.elementwise(update)
            results.append(tape.cast(tape.add([output, scaled], tape.tensor(output.shape, dtype, True)), output.dtype))
        return results

    def _adapter(self, weight: LocalTensor, suffix: str, shape: Shape, dtype: str) -> LocalTensor:
        adapter = LocalTensor(f"{weight.name}.{suffix}", shape, dtype, True)
        adapter.is_weight, adapter.resident = True, 0
        self.adapters.append((adapter, weight, 1 if suffix == "lora_A" else 0))
        return adapter

    def _attention(self, kind: NodeKind, operands: Sequence[LocalTensor], output: LocalTensor) -> None:
        tape, op = self.tape, kind.op
        assert isinstance(op, Attending)
        operands = [tape.stored(operand) for operand in operands]
        queries, keys = output.shape[-2], kind.operands[1].shape[-2]
        if isinstance(op, Attention):
            self._attend(kind, operands, output, math.prod(output.shape[:-2]), queries, keys)
            return
        # It has its projections within it, and its weight has a column for each head.
        shapes = [operand.shape for operand in kind.operands]
        scores, width = integer_shape(op.scores(*shapes)) or (0, 0)
        share = output.elements / math.prod(kind.outputs[0].shape) * operands[3].shape[1] / shapes[3][1]
        rows, features = math.prod(output.shape[:-1]), output.shape[-1]
        heads = scores * share / max(queries * keys, 1)
        quarter = (kind.macs - scores * width) * share / 4 / max(rows * features, 1)
        projected = [tape.tensor((heads, queries, width / 2), output.dtype, output.requires_grad) for _ in range(4)]
        inputs = tape.view(operands[0], operands[0].shape, any(x.requires_grad for x in operands[:3]))
        tape.record_kernel(operands[:3], [inputs], saved=operands[1:3])
        self._multiply(inputs, operands[3:], projected[:3], Matmul(rows, 3 * quarter, features, output.dtype))
        self._attend(kind, projected[:3], projected[3], heads, queries, keys)
        part = tape.view(operands[3], (quarter, features), operands[3].requires_grad)
        self._multiply(projected[3], [part], [output], Matmul(rows, features, quarter, output.dtype))

    def _attend(
        self,
        kind: NodeKind,
        operands: Sequence[LocalTensor],
        output: LocalTensor,
        heads: float,
        queries: float,
        keys: int,
    ) -> None:
        """Attention proper. `heads` counts those of every sample."""
        tape = self.tape
        query, value = operands[0], operands[2]
        if not self.choices.flash_attention:
            self._attend_in_full(kind, operands, output, (heads, queries, keys))
            return
        # Context parallelism deals the queries out so that every device has its fair share of the visible keys.
        seen = visible_keys(kind.op, kind.outputs[0].shape[-2], keys)
        width = query.shape[-1] + value.shape[-1]
        # Ring attention takes the keys one device's share at a time, and merges the results in float32.
        turns = round(kind.outputs[0].shape[-2] / queries) if queries else 1
        flops = 2 * heads * queries * seen * width
        work = FlashAttention(flops, 1, heads, queries, seen / turns, width / 2, query.dtype)
        log_sums = tape.tensor((heads, queries), "float32")

        def merge(results: Sequence[LocalTensor]) -> None:
            if turns > 1:
                tape.kernel(results, [], traffic=(turns - 1) * _MERGE_BYTES * output.elements)

        def backward(gradients: list[LocalTensor]) -> None:
            wanting = [operand for operand in dict.fromkeys(operands) if operand.requires_grad]
            made = [tape.new_gradient(operand) for operand in wanting]
            tape.kernel([*gradients, *operands, output, log_sums], made, work._replace(backward=True))
            merge(made)
            for operand, gradient in zip(wanting, made, strict=True):
                tape.accumulate(operand, gradient)

        tape.kernel(operands, [output, log_sums], work)
        merge([output])
        tape.record([output], backward)

    def _attend_in_full(
        self, kind: NodeKind, operands: Sequence[LocalTensor], output: LocalTensor, shape: tuple[float, float, float]
    ) -> None:
        """Attention whose scores all go through memory. Selective recomputation drops them and makes them again."""
        tape = self.tape
        query, key, value = operands[:3]
        heads, queries, keys = shape
        start = len(tape.instructions)
        scores = tape.tensor(shape, query.dtype, query.requires_grad or key.requires_grad)
        self._multiply(query, [key], [scores], Matmul(queries, keys, query.shape[-1], query.dtype, heads))
        weights = tape.tensor(shape, query.dtype, scores.requires_grad)
        tape.apply([scores], [weights], saved=[weights])
        if getattr(kind.op, "dropout", 0):
            kept, mask = tape.tensor(shape, query.dtype, weights.requires_grad), tape.tensor(shape, "bool")
            tape.apply([weights], [kept, mask], saved=[mask])
            weights = kept
        dropped = [tensor for instruction in tape.instructions[start:] for tensor in instruction.writes]
        self._multiply(weights, [value], [output], Matmul(queries, value.shape[-1], keys, query.dtype, heads))
        if self.choices.recompute == "selective":
            again = tuple(tape.instructions[start:])
            for tensor in dropped:
                tensor.remake = again

    def _experts(self, op: Experts, layouts: NodeLayouts, operands: Sequence[LocalTensor], output: LocalTensor) -> None:
        """Tokens are copied out by expert, go through two grouped products, and are summed back. Routing is even."""
        tape, mesh = self.tape, self.choices.mesh
        x, indices, scores = (tape.stored(operand) for operand in operands[:3])
        weights = dict(zip(op.weight_names(), operands[3:], strict=True))
        inward = [weight for name, weight in weights.items() if "down" not in name]
        outward = [weight for name, weight in weights.items() if "down" in name]
        experts, hidden, features = inward[0].shape
        rows = indices.elements
        if not mesh.expert_axes:  # a device that has only some experts, and every token, works on its share
            rows *= experts / op.experts
        dtype = "float8" if self.workload.precision == "fp8" else x.dtype
        requires_grad = output.requires_grad

        routed = tape.elementwise(x, indices, saved=[indices], shape=(rows, features))
        routed = self._exchanged(routed, int(indices.shape[-1]))
        wide = tape.tensor((rows, hidden * (2 if op.gated else 1)), x.dtype, requires_grad)
        work = Matmul(rows / experts, wide.shape[1], features, dtype, experts)
        self._multiply(routed, inward, [wide], work, is_quantized=bool(self.workload.base_bits))
        if self.stack.fuses_activations:  # the scores go in with the activation, where the tensor is smallest
            activated = tape.elementwise(wide, scores, saved=[wide, scores], shape=(rows, hidden))
        else:
            activated = tape.elementwise(wide, saved=[wide], shape=(rows, hidden))
            activated = tape.elementwise(activated, saved=[activated]) if op.gated else activated
        results = tape.tensor((rows, features), x.dtype, requires_grad)
        work = Matmul(rows / experts, features, hidden, dtype, experts)
        self._multiply(activated, outward, [results], work, is_quantized=bool(self.workload.base_bits))
        results = self._exchanged(results, int(indices.shape[-1]))
        if not self.stack.fuses_activations:
            results = tape.elementwise(results, scores, saved=[results, scores])
        tape.apply([results], [output], saved=[indices])

    def _exchanged(self, tokens: LocalTensor, experts_per_token: int) -> LocalTensor:
        """Tokens after an all-to-all among the devices that share the experts, and a sort by expert or by device."""
        tape, axes = self.tape, self.choices.mesh.expert_axes
        if not axes:
            return tokens

        def exchange(sent: LocalTensor, received: LocalTensor) -> None:
            kind = "all_to_all"
            tape.emit(
                Collective(
                    tape.node, (sent,), (received,), kind, axes, sent.elements, sent.dtype, None, experts_per_token
                )
            )

        def backward(gradients: list[LocalTensor]) -> None:
            gradient = tape.new_gradient(tokens)
            exchange(gradients[0], gradient)
            tape.accumulate(tokens, gradient)

        arrived = tape.tensor(tokens.shape, tokens.dtype, tokens.requires_grad)
        exchange(tokens, arrived)
        tape.record([arrived], backward)
        return tape.elementwise(arrived)


def visible_keys(op: object, queries: int, keys: int) -> float:
    """The mean number of keys that a query sees, under a causal mask and a window."""
    causal, window = getattr(op, "causal", False), getattr(op, "window", None)

    def up_to(offset: int) -> float:
        """The number of pairs in which the key is at most `offset` places after the query."""
        first, last = max(0, -offset), min(queries, keys - offset)
        rising = max(0, last - first) * (first + last + 2 * offset + 1) / 2
        return rising + (queries - max(0, last)) * keys

    pairs = up_to(0) if causal else queries * keys
    if window:
        pairs -= up_to(-window)
    return pairs / max(queries, 1)


def _is_block_layer(kind: NodeKind) -> bool:
    """Whether it is a linear layer of the model's body. Heads and routers are left in 16 bits."""
    return kind.op.name == "linear" and not kind.traits.in_head and not kind.traits.stays_whole
