"""The choices that a program, a number of devices and some pins leave open."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TypeVar

from ffcli.errors import Error
from ffcli.plan.choices import Choices, Pins, Recompute
from ffcli.plan.options import is_layer, is_norm, node_options, slices_weight
from ffcli.plan.program import Program

T = TypeVar("T")

MAX_INTERLEAVE = 8
#: A program with no more nodes than this is searched with no shortcut.
SMALL = 48


class Space:
    def __init__(self, program: Program, devices: int, pins: Pins) -> None:
        pins.check(devices, program.batch.size)
        self.program, self.devices, self.pins = program, devices, pins
        self.small = len(program.nodes) <= SMALL
        self._tasks = list(dict.fromkeys(program.tasks))

    def families(self, *, last_resort: bool = False) -> Iterator[Choices]:
        """Each mesh with each way to use it, by rising tensor degree. The other choices are at their defaults.

        The last resort adds those that are seldom good, for when there is no other.
        """
        pins, thorough = self.pins, self.small or last_resort
        # A pinned degree means what people mean by it, so operators are then not let mix the axes.
        named = not {"data", "tensor", "sequence_parallel"}.isdisjoint(pins.given)
        for mesh in self._meshes():
            if mesh.pipeline >= len(self.program.cuts) and not (thorough or pins.pipeline):
                continue
            if self._makes_a_pin_idle(mesh) and not last_resort:
                continue
            if not pins.mixed:
                yield from self._in_megatron_style(mesh)
            wanted = mesh.tensor > 1 and not named and (mesh.pipeline == 1 or not pins.pipeline or thorough)
            if pins.mixed or (pins.mixed is None and wanted):
                yield mesh._replace(mixed=True, sequence_parallel=bool(pins.sequence_parallel))

    def microbatches(self, family: Choices) -> list[int]:
        share = self.program.batch.size // family.data
        sizes = [share] if self.program.indivisible else divisors(share)[::-1]
        return [size for size in sizes if self.pins.microbatch in (None, size)]

    def interleaves(self, choices: Choices) -> Sequence[int]:
        """As in Megatron-LM, interleaving takes microbatches in groups as large as the pipeline."""
        pipeline = choices.pipeline
        if pipeline == 1 or choices.branches or choices.microbatches(self.program.batch.size) % pipeline:
            return [1] * (self.pins.interleave in (None, 1))
        places = len(self.program.nodes) if self.small else len(self.program.bounds) - 1
        return _pinned(self.pins.interleave, range(1, max(1, min(MAX_INTERLEAVE, places // pipeline)) + 1))

    def shardings(self, family: Choices) -> list[Choices]:
        found = [
            family._replace(shard_optimizer=optimizer, shard_weights=weights)
            for optimizer, weights in ((False, False), (True, False), (True, True))
            if self.pins.shard_optimizer in (None, optimizer) and self.pins.shard_weights in (None, weights)
        ]
        return found if family.data > 1 else found[:1]

    def typical_sharding(self, family: Choices) -> Choices:
        """A sharded optimizer, which costs no time, unless the pins or the mesh rule it out."""
        return self.shardings(family)[:2][-1]

    def recomputations(self, *, keeps_scores: bool) -> list[Recompute]:
        """From the fastest to the one that needs least memory. All that `selective` drops is attention's scores."""
        if self.pins.recompute:
            return [self.pins.recompute]
        return ["none", "selective", "full"] if keeps_scores else ["none", "full"]

    def slices_layers(self, tensor: int) -> list[bool]:
        """For each kind of layer, whether its weight can be sliced so many ways."""
        choices = Choices(tensor=tensor)
        layers = filter(is_layer, self._tasks)
        return [any(slices_weight(task, o.split) for o in node_options(task, choices)) for task in layers]

    def slices_heads(self, tensor: int) -> bool:
        """Whether every attention can be sliced so many ways by heads, which slices its keys or its weight."""
        choices = Choices(tensor=tensor)
        return all(
            any(isinstance(o.split.inputs[1], int) or slices_weight(task, o.split) for o in node_options(task, choices))
            for task in self._tasks
            if task.op.family == "attention"
        )

    def obstacle(self) -> Error:
        """Why there is nothing to choose from."""
        pins, program = self.pins, self.program
        if pins.tensor and pins.tensor > 1 and (sliceable := self.slices_layers(pins.tensor)) and not any(sliceable):
            node, task = next(pair for pair in zip(program.nodes, program.tasks, strict=True) if is_layer(pair[1]))
            shape = list(next(operand for operand in task.operands if operand.weight).shape)
            fixed = not any(slices_weight(task, split) for split in task.splits.allowed.values())
            why = f"{node} has no rule for slicing its own" if fixed else f"that of {node} is {shape}"
            return Error(f"tensor={pins.tensor} divides no layer's weight: {why}")
        interleave = pins.interleave or 1
        if (stages := (pins.pipeline or min(interleave, 2)) * interleave) > len(program.nodes):
            need = f"{stages} stages are needed for {pins.spell('pipeline', 'interleave')}"
            return Error(f"{need}, but the model has operators for only {len(program.nodes)}")
        if pins.microbatch and program.indivisible:
            return Error(f"{program.indivisible} needs the whole batch at once", hint="leave microbatch unpinned")
        rules = [
            f"data x tensor x pipeline must be {self.devices}",
            f"data x microbatch must divide the batch of {program.batch.size}",
            *["pipeline must be above 1, and divide the number of microbatches"] * (interleave > 1),
            *["pipeline must be above 1, and the model must have that many independent branches"] * bool(pins.branches),
            *["tensor must be above 1, and divide a layer's weight"] * bool(pins.sequence_parallel),
        ]
        return Error(f"no plan has {pins.spell() or 'this many devices'}", details=rules)

    def _meshes(self) -> Iterator[Choices]:
        pins = self.pins
        for tensor in _pinned(pins.tensor, divisors(self.devices)):
            for pipeline in _pinned(pins.pipeline, divisors(self.devices // tensor)):
                data, rest = divmod(self.devices, tensor * pipeline)
                if rest or self.program.batch.size % data or pins.data not in (None, data):
                    continue
                if pins.sequence_parallel and tensor == 1:
                    continue
                mesh = Choices(data, tensor, pipeline, flash_attention=pins.flash_attention is not False)
                if not pins.branches:
                    yield mesh
                if pipeline > 1 and (pins.branches or (pins.branches is None and not pins.pipeline)):
                    yield mesh._replace(branches=True)

    def _makes_a_pin_idle(self, mesh: Choices) -> bool:
        """Whether something is pinned to true that would have no axis to work on."""
        pins = self.pins
        return bool(
            ((pins.shard_weights or pins.shard_optimizer) and mesh.data == 1) or (pins.mixed and mesh.tensor == 1)
        )

    def _in_megatron_style(self, mesh: Choices) -> Iterator[Choices]:
        if mesh.tensor == 1:
            yield mesh
        elif any(self.slices_layers(mesh.tensor) or [True]):
            splittable = any(len(node_options(task, mesh)) > 1 for task in filter(is_norm, self._tasks))
            options = [False, True] if splittable or self.small else [False]
            for sequence_parallel in _pinned(self.pins.sequence_parallel, options):
                yield mesh._replace(sequence_parallel=sequence_parallel)


def divisors(number: int) -> list[int]:
    """In rising order. Of a number past a million squared, only those that are small or pair with a small one."""
    small = [d for d in range(1, min(math.isqrt(number), 1 << 20) + 1) if number % d == 0]
    return sorted({*small, *(number // d for d in small)})


def _pinned(pin: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if pin is None else [pin]
