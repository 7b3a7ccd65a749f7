"""The time and the memory of one lowered segment, for one microbatch.

Time is the sum of its kernels, and of the collectives that those do not hide. Memory is liveness analysis: a tensor
takes room from the instruction that writes it to the last that reads it.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.step.instructions import Collective, FlashAttention, Instruction, Kernel, LocalTensor, Matmul
from ffcli.step.lowering import LoweredSegment
from ffcli.step.mesh import DeviceMesh


class Live(NamedTuple):
    """The bytes that are live at one moment, by their use, and the node that is then running."""

    activations: float = 0.0
    loss: float = 0.0
    buffers: float = 0.0
    gradients: float = 0.0
    #: None for the loss.
    node: str | None = None

    @property
    def total(self) -> float:
        return self.activations + self.loss + self.buffers + self.gradients


class SegmentCost(NamedTuple):
    """What one microbatch costs one device in one segment."""

    # Seconds of computation.
    forward: float
    recompute: float
    backward: float
    loss: float
    # Seconds of collectives that computation waits for.
    forward_collectives: float
    backward_collectives: float
    #: What it keeps from its forward pass to its backward pass, and the most that is live in each.
    saved: Live
    forward_peak: Live
    backward_peak: Live
    #: The bytes of each output, and whether its gradient comes back.
    outputs: tuple[tuple[float, bool], ...]
    workspaces: dict[tuple[float, float], float]

    @property
    def seconds(self) -> float:
        computing = self.forward + self.recompute + self.backward + self.loss
        return computing + self.forward_collectives + self.backward_collectives


class PassTime(NamedTuple):
    """The seconds of some instructions."""

    computing: float
    #: The part of `computing` that is the loss's.
    loss: float
    waiting: float


def price_segment(lowered: LoweredSegment, hardware: Hardware, mesh: DeviceMesh) -> SegmentCost:
    """The cost of a segment that was lowered on this mesh."""
    forward = time_pass(lowered.forward, hardware, mesh, lowered.routings)
    recompute = time_pass(lowered.recompute, hardware, mesh, lowered.routings)
    backward = time_pass(lowered.backward, hardware, mesh, lowered.routings)
    repeated = [kernel for kernel in lowered.selectively_recomputed if isinstance(kernel, Kernel)]
    selective = sum(map(hardware.kernel_seconds, repeated))

    liveness = _Liveness(lowered.outgoing)
    backward_peak = liveness.step_back([*lowered.recompute, *lowered.backward])
    liveness.release(lowered.incoming)
    saved = liveness.snapshot(None)
    liveness.hold(lowered.outputs)
    forward_peak = liveness.step_back(lowered.forward)
    return SegmentCost(
        forward=forward.computing - forward.loss,
        recompute=recompute.computing + selective,
        backward=backward.computing - backward.loss - selective,
        loss=forward.loss + backward.loss,
        forward_collectives=forward.waiting,
        backward_collectives=recompute.waiting + backward.waiting,
        saved=saved,
        forward_peak=forward_peak,
        backward_peak=backward_peak,
        outputs=tuple([(output.bytes, output.requires_grad) for output in lowered.outputs]),
        workspaces=lowered.workspaces,
    )


def time_pass(instructions: Sequence[Instruction], hardware: Hardware, mesh: DeviceMesh, routings: int = 0) -> PassTime:
    """The time of a pass with so many mixtures of experts. A device cannot run ahead of the host that feeds it."""
    if not instructions:
        return PassTime(0.0, 0.0, 0.0)
    computing = loss = products = attention = 0.0
    traffic = {None: 0.0, "matmul": 0.0, "attention": 0.0}
    for instruction in instructions:
        if isinstance(instruction, Collective):
            traffic[instruction.beside] += hardware.collective_seconds(instruction, mesh)
            continue
        seconds = hardware.kernel_seconds(instruction)
        computing += seconds
        if instruction.node is None:
            loss += seconds
        elif isinstance(instruction.work, Matmul):
            products += seconds
        elif isinstance(instruction.work, FlashAttention):
            attention += seconds
    waiting = traffic[None] + hardware.exposed_within(traffic["matmul"], products)
    waiting += hardware.exposed_within(traffic["attention"], attention)
    computing = max(computing, len(instructions) * hardware.launch_seconds - waiting)
    return PassTime(computing + routings * hardware.routing_seconds, loss, waiting)


class _Liveness:
    """The live tensors, followed from the last instruction to the first."""

    def __init__(self, live_at_the_end: Iterable[LocalTensor]) -> None:
        self._live: set[LocalTensor] = set()
        self._bytes = {"activations": 0.0, "loss": 0.0, "buffers": 0.0, "gradients": 0.0}
        self._total = 0.0
        self.hold(live_at_the_end)

    def hold(self, tensors: Iterable[LocalTensor]) -> None:
        for tensor in tensors:
            owner = tensor.base or tensor
            if owner not in self._live:
                self._live.add(owner)
                self._bytes[owner.use] += owner.resident
                self._total += owner.resident

    def release(self, tensors: Iterable[LocalTensor]) -> None:
        for tensor in tensors:
            if tensor in self._live:
                self._live.remove(tensor)
                self._bytes[tensor.use] -= tensor.resident
                self._total -= tensor.resident

    def snapshot(self, node: str | None) -> Live:
        held = self._bytes
        return Live(held["activations"], held["loss"], held["buffers"], held["gradients"], node)

    def step_back(self, instructions: Sequence[Instruction]) -> Live:
        """Go back through some instructions, and return the most that is live at any of them."""
        peak, most = self.snapshot(instructions[-1].node if instructions else None), self._total
        for instruction in reversed(instructions):
            self.hold(instruction.writes)
            self.hold(instruction.reads)
            if self._total > most:
                peak, most = self.snapshot(instruction.node), self._total
            self.release(instruction.writes)
        return peak
