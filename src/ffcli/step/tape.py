"""Reverse-mode differentiation of instructions, as autograd does it for real tensors.

Lowering records each forward kernel here, with the tensors that it saves. Running the tape backward then lists the
backward kernels, each reading its gradients and its saved tensors. Nothing says when memory is freed: a tensor lives
from the instruction that writes it to the last one that reads it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from ffcli.step.instructions import FlashAttention, Instruction, Kernel, LocalTensor, Matmul, Use

#: From the gradients of a forward operation's outputs, it lists the backward instructions and passes gradients on.
Backward = Callable[[list[LocalTensor]], None]


class Tape:
    """The instructions of one block, forward and then backward."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        #: The node that is being lowered, and what its tensors count as.
        self.node: str | None = None
        self.use: Use = "activations"
        #: Into how many chunks the present work is cut. Only one chunk's tensors are live at a time.
        self.chunks = 1
        self._entries: list[tuple[str | None, Use, int, Sequence[LocalTensor], Backward]] = []
        self._gradients: dict[LocalTensor, LocalTensor] = {}
        self._is_backward = False
        #: The forward instructions that the backward pass runs again, for the tensors that were dropped.
        self.repeated: list[Instruction] = []

    def tensor(self, shape: tuple[float, ...], dtype: str, requires_grad: bool = False) -> LocalTensor:
        """A new tensor of the present node."""
        made = LocalTensor(self.node or "loss", shape, dtype, requires_grad, self.use)
        made.resident /= self.chunks
        return made

    def view(self, of: LocalTensor, shape: tuple[float, ...], requires_grad: bool = False) -> LocalTensor:
        """A tensor that shows another's memory."""
        made = LocalTensor(of.name, shape, of.dtype, requires_grad)
        made.base, made.is_weight = of.base or of, of.is_weight
        return made

    def emit(self, instruction: Instruction) -> None:
        """Append an instruction, after those that make again what it reads and the forward pass dropped."""
        if self._is_backward:
            for tensor in instruction.reads:
                owner = tensor.base or tensor
                if owner.remake:
                    self._remake(owner.remake)
        self.instructions.append(instruction)

    def kernel(
        self,
        reads: Iterable[LocalTensor],
        writes: Sequence[LocalTensor],
        work: Matmul | FlashAttention | None = None,
        traffic: float | None = None,
    ) -> None:
        """Append a kernel. By default it reads and writes each of its tensors once."""
        stored = stored_tensors(reads)
        if traffic is None:
            traffic = 0.0
            for tensor in (*stored, *writes):
                traffic += min(tensor.bytes, tensor.base.bytes) if tensor.base else tensor.bytes
        self.emit(Kernel(self.node, stored, tuple(writes), traffic, work))

    def record(self, outputs: Sequence[LocalTensor], backward: Backward) -> None:
        """Note how the gradients of some outputs are carried back."""
        for output in outputs:
            if output.requires_grad:
                self._entries.append((self.node, self.use, self.chunks, outputs, backward))
                return

    def apply(
        self, inputs: Sequence[LocalTensor], outputs: Sequence[LocalTensor], saved: Sequence[LocalTensor] = ()
    ) -> None:
        """One kernel forward and one backward, both bound by memory."""
        self.kernel(inputs, outputs)
        self.record_kernel(inputs, outputs, saved)

    def record_kernel(
        self, inputs: Sequence[LocalTensor], outputs: Sequence[LocalTensor], saved: Sequence[LocalTensor] = ()
    ) -> None:
        """The backward half of `apply`."""

        def backward(gradients: list[LocalTensor]) -> None:
            wanting = [tensor for tensor in stored_tensors(inputs) if tensor.requires_grad]
            made = [self.new_gradient(tensor) for tensor in wanting]
            self.kernel([*gradients, *saved], made)
            for tensor, gradient in zip(wanting, made, strict=True):
                self.accumulate(tensor, gradient)

        self.record(outputs, backward)

    def elementwise(
        self,
        *inputs: LocalTensor,
        saved: Sequence[LocalTensor] = (),
        shape: tuple[float, ...] | None = None,
        dtype: str | None = None,
    ) -> LocalTensor:
        """`apply` with one new output, which by default is like the first input."""
        requires_grad = any(tensor.requires_grad for tensor in inputs)
        output = self.tensor(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype, requires_grad)
        self.apply(inputs, [output], saved)
        return output

    def cast(self, tensor: LocalTensor, dtype: str) -> LocalTensor:
        """The tensor in a type, at no cost if it has that type."""
        return tensor if tensor.dtype == dtype else self.elementwise(tensor, dtype=dtype)

    def add(self, inputs: Sequence[LocalTensor], output: LocalTensor) -> LocalTensor:
        """An addition. Its gradient is each operand's too, with no kernel, unless that operand was broadcast."""

        def backward(gradients: list[LocalTensor]) -> None:
            for tensor in inputs:
                if not tensor.requires_grad:
                    continue
                gradient = gradients[0]
                if tensor.is_weight or tensor.bytes != output.bytes:
                    gradient = self.new_gradient(tensor)
                    self.kernel(gradients, [gradient])
                self.accumulate(tensor, gradient)

        self.kernel(inputs, [output])
        self.record([output], backward)
        return output

    def pass_through(self, tensor: LocalTensor, output: LocalTensor) -> None:
        """Note that an output's gradient is the tensor's own, seen differently."""
        self.record([output], lambda gradients: self.accumulate(tensor, gradients[0]))

    def stored(self, tensor: LocalTensor) -> LocalTensor:
        """The tensor in memory, which takes a kernel if it was left to be fused into its readers."""
        return self.elementwise(tensor, saved=[tensor]) if tensor.sources else tensor

    def new_gradient(self, of: LocalTensor) -> LocalTensor:
        """Room for a tensor's gradient."""
        use: Use = "gradients" if of.is_weight else "loss" if of.use == "loss" else "buffers"
        gradient = LocalTensor(of.name, of.shape, of.dtype, False, use)
        if of.use == "loss":
            gradient.resident /= self.chunks
        return gradient

    def accumulate(self, tensor: LocalTensor, gradient: LocalTensor) -> None:
        """Add a term to a tensor's gradient, in place."""
        if tensor.sources:
            for source in tensor.sources:
                self.accumulate(source, gradient)
        elif tensor.requires_grad:
            total = self._gradients.setdefault(tensor, gradient)
            if total is not gradient:
                self.kernel([total, gradient], [], traffic=3 * tensor.bytes)

    def gradient(self, tensor: LocalTensor) -> LocalTensor | None:
        """A tensor's gradient, once the tape has run."""
        return self._gradients.get(tensor)

    def run_backward(self, seeds: Iterable[tuple[LocalTensor, LocalTensor]]) -> list[Instruction]:
        """The backward instructions, from pairs of a tensor and its gradient. The forward ones are put aside."""
        self.instructions, self._is_backward = [], True
        for tensor, gradient in seeds:
            self.accumulate(tensor, gradient)
        for node, use, chunks, outputs, backward in reversed(self._entries):
            gradients = [self._gradients[output] for output in outputs if output in self._gradients]
            if gradients:
                self.node, self.use, self.chunks = node, use, chunks
                backward(gradients)
        self._entries.clear()
        return self.instructions

    def _remake(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            for tensor in instruction.writes:
                tensor.remake = ()
        for instruction in instructions:
            self.emit(instruction)
        self.repeated += instructions


def stored_tensors(tensors: Iterable[LocalTensor]) -> tuple[LocalTensor, ...]:
    """What must be read to have these tensors: each itself, or for one that is fused away, its sources."""
    stored: dict[LocalTensor, None] = {}
    for tensor in tensors:
        if tensor.sources:
            stored.update(dict.fromkeys(tensor.sources))
        else:
            stored[tensor] = None
    return tuple(stored)
