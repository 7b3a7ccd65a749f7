"""The things that a training step pays for, and what each costs one device for one microbatch."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from functools import cache, lru_cache, partial
from typing import Literal, NamedTuple, TypeAlias

from ffcli.ops.attention import Attending
from ffcli.ops.indexing import Lookup
from ffcli.parallel.collectives import Placement, Step, adjoint, slices, steps
from ffcli.plan.machine import Machine
from ffcli.plan.network import Network
from ffcli.plan.program import FLOAT_BYTES, Data, Task

Phase: TypeAlias = Literal["forward", "backward", "regather", "recompute", "update"]


class Cost(NamedTuple):
    # Seconds for each microbatch.
    forward: float = 0
    backward: float = 0
    #: The part of `forward` that selective recomputation repeats.
    attention: float = 0
    #: Collectives on activations, which computation waits for; and how much more when the block is recomputed.
    collectives: float = 0
    collectives_again: float = 0
    #: The same for weights, which can be fetched ahead.
    fetches: float = 0
    fetches_again: float = 0
    # Seconds for each step.
    sync: float = 0
    # Counts of trained parameters: all, and those whose state can be divided along the data axis.
    parameters: float = 0
    replicated: float = 0
    # Bytes.
    weights: float = 0
    saved: float = 0
    scores: float = 0
    checkpoints: float = 0
    fetched: float = 0
    #: What is held only while this entry runs.
    buffer: float = 0


class Collective(NamedTuple):
    kind: str
    axis: str
    #: The larger of what a device holds before and after.
    elements: float
    element_bytes: float
    phase: Phase
    #: Whether the pieces are interleaved in memory, so that they must be rearranged on the way.
    strided: bool = False

    @property
    def bytes(self) -> float:
        return self.elements * self.element_bytes


class Setting:
    """A machine under a mesh, running a given number of microbatches."""

    def __init__(self, machine: Machine, sizes: Mapping[str, int], microbatches: int, flash: bool) -> None:
        self.machine, self.sizes, self.microbatches, self.flash = machine, sizes, microbatches, flash
        self.network = Network(machine, sizes)
        #: Into how many pieces a placement slices a tensor.
        self.slices = cache(partial(slices, sizes=sizes))
        constants = machine.constants
        self.flops = machine.flops * constants.matmul_efficiency
        self.flash_flops = machine.flops * constants.attention_efficiency
        self.bandwidth = machine.memory_bandwidth * constants.memory_efficiency
        self.launch = constants.kernel_latency

    def share(self, data: Data) -> int:
        return self.microbatches if data.scaled else 1

    def held(self, data: Data, placement: Placement) -> float:
        """The bytes of one piece of one microbatch."""
        return data.bytes / self.slices(placement) / self.share(data)

    def kernel(self, macs: float, traffic: float) -> float:
        """The roofline: a kernel waits for arithmetic or for memory, whichever is slower."""
        return self.launch + max(2 * macs / self.flops, traffic / self.bandwidth)

    def seconds(self, collective: Collective) -> float:
        kind, axis, size = collective.kind, collective.axis, collective.bytes
        packing = self.kernel(0, 2 * size) if collective.strided else 0
        return self.network.seconds(kind, axis, size) + self.network.latency(kind, axis) + packing


# Bytes moved for each score by unfused attention, forward and backward: the two products and softmax
# each read and write 16-bit scores, and dropout does too, with a byte of mask.
_SCORE_TRAFFIC = {False: (8, 14), True: (13, 19)}
# Bytes kept for each score: softmax's output, and with dropout its mask and output too.
_SCORE_MEMORY = {False: 2, True: 5}
# Flash attention's backward pass has five products to the forward's two, since it makes the scores again.
_FLASH_BACKWARD = 2.5


class Compute(NamedTuple):
    """A node's kernels, forward and backward."""

    task: Task
    read: tuple[Placement, ...]
    made: tuple[Placement, ...]

    def cost(self, on: Setting) -> Cost:
        task, op = self.task, self.task.op
        if op.view:
            return Cost()
        ins = list(map(on.held, task.operands, self.read))
        outs = sum(map(on.held, task.outputs, self.made))
        if isinstance(op, Lookup):  # it touches only the rows that it picks
            indices, table, axis = op.indexing(*(operand.shape for operand in task.operands))
            picks = ins[indices] / task.operands[indices].element_bytes
            ins[table] = min(ins[table], max(outs, picks * ins[table] / max(1, task.operands[table].shape[axis])))
        gradients = [size for size, operand in zip(ins, task.operands, strict=True) if operand.learns and task.learns]
        # Besides operands and outputs it may keep a mask, or what a fused activation was given.
        fused = bool(op.fused)
        extra = outs / FLOAT_BYTES if op.saves == "mask" else outs * (fused and not task.keeps_output)
        traffic = sum(ins) + outs + extra
        macs, attention = self._products(on) if task.macs else (0, Cost())

        if isinstance(op, Attending) and not macs:
            forward = backward = 0.0
        elif task.macs:
            forward = on.kernel(macs, traffic)
            activating = on.kernel(0, 3 * outs) if fused and gradients else 0
            backward = task.backward_products * forward + activating
        else:
            forward = on.kernel(0, traffic)
            kept = outs if op.saves == "output" else extra + sum(ins[index] for index in task.saved)
            backward = on.kernel(0, outs + kept + sum(gradients)) if gradients else 0
        return Cost(
            forward=forward + attention.forward,
            backward=backward + attention.backward * task.learns,
            attention=attention.attention * task.learns,
            saved=extra * task.learns,
            scores=attention.scores * task.learns,
            buffer=(outs + sum(size for size, x in zip(ins, task.operands, strict=True) if not x.weight)),
        )

    def _products(self, on: Setting) -> tuple[float, Cost]:
        """This piece's multiply-accumulates outside attention, and the cost of its attention."""
        op, share = self.task.op, on.share(self.task.outputs[0])
        shapes = [_piece(data, at, on.sizes) for data, at in zip(self.task.operands, self.read, strict=True)]
        macs = _integer(op.macs(_piece(self.task.outputs[0], self.made[0], on.sizes), *shapes))
        if not isinstance(op, Attending):
            return macs / share, Cost()
        count, width = map(_integer, op.scores(*shapes))
        scores, rest = count / share, (macs - count * width) / share
        if on.flash:
            # It skips the blocks that a causal mask hides, and keeps no score.
            seconds = 2 * scores * width / on.flash_flops / (2 if getattr(op, "causal", False) else 1)
            return rest, Cost(on.launch + seconds, on.launch + _FLASH_BACKWARD * seconds)
        drops = bool(getattr(op, "dropout", 0))
        seconds, launches = 2 * scores * width / on.flops, (3 + drops) * on.launch
        there, back = (scores * size / on.bandwidth for size in _SCORE_TRAFFIC[drops])
        forward = launches + seconds + there
        return rest, Cost(forward, launches + 2 * seconds + back, forward, scores=scores * _SCORE_MEMORY[drops])


class Move(NamedTuple):
    """A redistribution, with that of its gradient."""

    data: Data
    have: Placement
    want: Placement
    #: What was gathered for a node that saves it is dropped, and gathered again in the backward pass.
    regathered: bool

    def collectives(self, on: Setting) -> Iterator[Collective]:
        data = self.data
        elements = math.prod(data.shape) / on.share(data)
        for kind, step, phase, strided in _route(self.have, self.want, len(data.shape), self.regathered, data.learns):
            yield Collective(kind, step.axis, elements / step.share(on.sizes), data.element_bytes, phase, strided)

    def cost(self, on: Setting) -> Cost:
        seconds = dict.fromkeys(("forward", "regather", "backward"), 0.0)
        for collective in self.collectives(on):
            seconds[collective.phase] += on.seconds(collective)
        # A recomputed block gathers as it runs again, and then has no need to gather a third time.
        total, again = sum(seconds.values()), seconds["forward"] - seconds["regather"]
        if self.data.weight:
            return Cost(fetches=total, fetches_again=again, fetched=on.held(self.data, self.want) * bool(total))
        return Cost(collectives=total, collectives_again=again)


@lru_cache(maxsize=1 << 12)
def _route(
    have: Placement, want: Placement, rank: int, regathered: bool, learns: bool
) -> tuple[tuple[str, Step, Phase, bool], ...]:
    """The steps of a move that send data, each with its kind, its phase and whether it is strided."""
    forward = steps(have, want)
    phases: dict[Phase, tuple[Step, ...]] = {
        "forward": forward,
        "regather": forward if regathered else (),
        "backward": adjoint(forward) if learns else (),
    }
    return tuple(
        (step.kind, step, phase, step.kind == "all_to_all" or (rank > 1 and rank - 1 in (step.before, step.after)))
        for phase, taken in phases.items()
        for step in taken
        if step.kind
    )


class Store(NamedTuple):
    """A weight as it is stored. The gradients of its copies are added up once a step."""

    data: Data
    placement: Placement

    def collectives(self, on: Setting) -> Iterator[Collective]:
        elements = math.prod(self.data.shape) / on.slices(self.placement)
        for axis, role in self.placement:
            if role == "copy" and self.data.learns:
                yield Collective("all_reduce", axis, elements, FLOAT_BYTES, "update")

    def is_divisible(self, on: Setting) -> bool:
        """Whether it has copies along the data axis, among which its optimizer state can be divided."""
        piece = _piece(self.data, self.placement, on.sizes)
        return ("data", "copy") in self.placement and any(size % on.sizes["data"] == 0 for size in piece)

    def cost(self, on: Setting) -> Cost:
        size = self.data.bytes / on.slices(self.placement)
        trained = size / FLOAT_BYTES * self.data.learns
        # Gradients travel in buckets, so the latency is shared: each weight pays for its part of one.
        sync = sum(
            on.network.seconds(kind, axis, size) + on.network.latency(kind, axis) * min(1, size / _BUCKET_BYTES)
            for kind, axis, *_ in self.collectives(on)
        )
        return Cost(sync=sync, parameters=trained, replicated=trained * self.is_divisible(on), weights=size)


#: The default of PyTorch's DistributedDataParallel.
_BUCKET_BYTES = 25 << 20


class Keep(NamedTuple):
    """An activation that is kept for the backward pass, or as the start of a block that may be recomputed."""

    data: Data
    placement: Placement
    checkpoint: bool

    def cost(self, on: Setting) -> Cost:
        size = on.held(self.data, self.placement)
        return Cost(checkpoints=size) if self.checkpoint else Cost(saved=size)


Entry: TypeAlias = Compute | Move | Store | Keep


@lru_cache(maxsize=1 << 12)
def gathers(have: Placement, want: Placement) -> bool:
    return any(step.kind == "all_gather" for step in steps(have, want))


def _piece(data: Data, placement: Placement, sizes: Mapping[str, int]) -> tuple[int, ...]:
    shape = list(data.shape)
    for axis, role in placement:
        if isinstance(role, int):
            shape[role] //= sizes[axis]
    return tuple(shape)


def _integer(size: object) -> int:
    assert isinstance(size, int)  # a program has no symbols
    return size
