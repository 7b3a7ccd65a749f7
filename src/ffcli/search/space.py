"""The strategies that a model, a number of devices and some pins leave open, one level of choices at a time."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from functools import cache
from typing import TypeVar

from ffcli.errors import Error
from ffcli.ir.tensor import spell_shape
from ffcli.ops.attention import Attending, Attention
from ffcli.ops.experts import Experts
from ffcli.search.layouts import is_norm, slices_weight
from ffcli.step.choices import DEGREES, Choices, ContextStyle, Pins, Recompute
from ffcli.step.model import Model, NodeKind
from ffcli.step.stacks import STACKS

T = TypeVar("T")

#: Every interleave up to this is tried, and past it those that leave a stage with up to this many blocks.
_EVERY_INTERLEAVE, _FEWEST_BLOCKS = 8, 4


class NoPlan(Error):
    """No strategy divides the devices and the batch as the pins ask."""


class Space:
    """With `last_resort`, it has also the strategies that are seldom good, for when there is no other."""

    def __init__(self, model: Model, devices: int, pins: Pins, *, last_resort: bool = False) -> None:
        pins.check(devices, model.batch.size)
        self.model, self.devices, self.pins, self.last_resort = model, devices, pins, last_resort
        self._layers = [kind for kind in model.distinct_kinds if kind.is_layer and not isinstance(kind.op, Experts)]
        #: The interleaves that a pipeline of some degree may have under some microbatch, in rising order.
        self.possible_interleaves = cache(self._possible_interleaves)
        self._experts = math.gcd(*(kind.op.experts for kind in model.distinct_kinds if isinstance(kind.op, Experts)))

    def families(self) -> Iterator[Choices]:
        """The ways to run one replica, by rising degrees. The other choices are at their defaults."""
        pins = self.pins
        # A pinned degree means what people mean by it, so operators are then not let mix the axes.
        is_named = not {"data", "tensor", "sequence_parallel", "tensor_overlap"}.isdisjoint(pins.given)
        may_mix = pins.mixed or (pins.mixed is None and not is_named)
        for tensor in _pinned(pins.tensor, divisors(self.devices)):
            for context, style in self._contexts(tensor):
                for expert in _pinned(pins.expert, divisors(math.gcd(self._experts or 1, self.devices))):
                    if (self._experts or 1) % expert:
                        continue
                    family = Choices(context=context, tensor=tensor, expert=expert, context_style=style)
                    family = family._replace(flash_attention=pins.flash_attention is not False)
                    if not pins.mixed:
                        yield from self._in_megatron_style(family)
                    if may_mix and (tensor > 1 or (pins.mixed and self.last_resort)) and (context == 1 or pins.context):
                        sequence_parallel, loss_parallel = bool(pins.sequence_parallel), pins.loss_parallel is not False
                        yield family._replace(
                            mixed=True, sequence_parallel=sequence_parallel, loss_parallel=loss_parallel
                        )

    def meshes(self, family: Choices) -> Iterator[Choices]:
        """A family with each way to divide the remaining devices into replicas and stages."""
        pins, model = self.pins, self.model
        remaining = self.devices // family.sample_devices
        most_stages = len(model.nodes) if pins.pipeline or self.last_resort or len(model.cuts) < 16 else len(model.cuts)
        for pipeline in _pinned(pins.pipeline, divisors(remaining)):
            data, rest = divmod(remaining, pipeline)
            if rest or model.batch.size % data or pins.data not in (None, data) or pipeline > most_stages:
                continue
            mesh = family._replace(data=data, pipeline=pipeline)
            if not mesh.has_mesh or mesh.replicas % (pins.shard_group or 1):
                continue
            if (pins.shard_weights or pins.shard_optimizer) and mesh.replicas == 1 and not self.last_resort:
                continue  # a choice that is pinned to true gets an axis to work on
            if not pins.branches and (pipeline > 1 or (pins.interleave or 1) == 1):
                yield mesh
            if pipeline > 1 and (pins.branches or (pins.branches is None and not pins.pipeline)):
                yield mesh._replace(branches=True)

    def microbatches(self, mesh: Choices) -> Sequence[int]:
        """The sizes of microbatch, largest first."""
        share = self.model.batch.size // mesh.data
        sizes = [share] if self.model.mixing_node else divisors(share)[::-1]
        return [size for size in sizes if self.pins.microbatch in (None, size)]

    def recomputations(self) -> Sequence[Recompute]:
        """From the fastest to the one that needs least memory. All that `selective` drops is attention's scores."""
        has_attention = any(isinstance(kind.op, Attending) for kind in self.model.distinct_kinds)
        if self.pins.flash_attention is False and has_attention:
            return _pinned(self.pins.recompute, ("none", "selective", "full"))
        return _pinned(self.pins.recompute, ("none", "full"))

    def interleaves(self, choices: Choices) -> Sequence[int]:
        """As in Megatron-LM, interleaving takes microbatches in groups as large as the pipeline."""
        degree = choices.pipeline
        if degree == 1 or choices.branches or choices.microbatches(self.model.batch.size) % degree:
            return [1] if self.pins.interleave in (None, 1) else []
        return self.possible_interleaves(degree)

    def _possible_interleaves(self, degree: int) -> Sequence[int]:
        if degree == 1:
            return [1]
        blocks = len(self.model.bounds) - 1
        if not self.model.is_transformer and len(self.model.nodes) <= 48:
            blocks = len(self.model.nodes)
        found = set(range(1, min(_EVERY_INTERLEAVE, blocks // degree) + 1)) | {1}
        for size in range(1, _FEWEST_BLOCKS + 1):
            found.update({blocks // (degree * size), len(self.model.layers) // (degree * size)} - {0})
        return _pinned(self.pins.interleave, sorted(found))

    def storages(self, mesh: Choices) -> list[Choices]:
        """The ways to store weights and state, ending with the one that needs least memory."""
        pins, replicas = self.pins, mesh.replicas
        ways: list[tuple[bool, bool, int | None]] = [(False, False, None), (True, False, pins.shard_group or replicas)]
        ways += [(True, True, group) for group in _pinned(pins.shard_group, divisors(replicas)[1:] or [1])]
        if pins.shard_group and pins.shard_group > 1:  # it asks for hybrid sharding, of weights unless that is pinned
            ways = ways[1:] if pins.shard_weights is False else ways[2:]
        found = []
        for optimizer, weights, group in ways:
            choices = mesh._replace(shard_optimizer=optimizer, shard_weights=weights, shard_group=group)
            if pins.shard_optimizer in (None, optimizer) and pins.shard_weights in (None, weights) and choices.has_mesh:
                found.append(choices)
        has_copies = replicas > 1 or (self._experts and mesh.tensor > mesh.expert)
        return found if has_copies else found[:1]

    def slices_layers(self, tensor: int) -> list[bool]:
        """For each kind of layer, whether its weight can be sliced so many ways."""
        return [_can_slice(kind, tensor) for kind in self._layers if not kind.traits.stays_whole]

    def obstacle(self) -> NoPlan:
        """Why there is nothing to choose from."""
        pins, model = self.pins, self.model
        cause = self._tensor_obstacle() or self._context_obstacle() or self._expert_obstacle()
        if cause:
            return NoPlan(cause)
        interleave = pins.interleave or 1
        if (stages := (pins.pipeline or min(interleave, 2)) * interleave) > len(model.nodes):
            need = f"{stages} stages are needed for {pins.spell('pipeline', 'interleave')}"
            return NoPlan(f"{need}, but the model has operators for only {len(model.nodes)}")
        if pins.microbatch and model.mixing_node:
            cause = f"{model.mixing_node} computes across the batch, so microbatch={pins.microbatch} would change it"
            return NoPlan(cause, hint="leave microbatch unpinned")
        rules = [
            f"{DEGREES} must be {self.devices}",
            f"data x microbatch must divide the batch of {model.batch.size}",
        ]
        if model.sequence.size == 1:
            rules.append("context must be 1, since the model has no attention over a sequence")
        if interleave > 1:
            rules.append("pipeline must be above 1, and divide the number of microbatches")
        if pins.branches:
            rules.append("pipeline must be above 1, and the model must have that many independent branches")
        if pins.sequence_parallel or pins.tensor_overlap:
            rules.append(
                "tensor must be above 1, and divide a layer's weight; tensor x context must divide the sequence"
            )
        if pins.loss_parallel:
            rules.append("tensor must be above 1, and the model must end in logits that it can slice")
        if pins.expert or pins.shard_group:
            rules.append("expert, and tensor x shard_group, must each line up with tensor, context and data")
        return NoPlan(f"no plan has {pins.spell() or 'this many devices'}", details=rules)

    def _contexts(self, tensor: int) -> Iterator[tuple[int, ContextStyle | None]]:
        pins, length = self.pins, self.model.sequence.size
        for context in _pinned(pins.context, divisors(math.gcd(length, self.devices // tensor))):
            if length % context or self.devices % (tensor * context):
                continue
            if context == 1:
                if not pins.context_style or pins.context or self.last_resort:
                    yield context, None
                continue
            if pins.context_style != "ulysses":
                yield context, "ring"
            if pins.context_style != "ring" and self._heads() % (tensor * context) == 0:
                yield context, "ulysses"

    def _heads(self) -> int:
        attention = [kind for kind in self.model.distinct_kinds if isinstance(kind.op, Attention)]
        return math.gcd(*(kind.operands[0].shape[-3] for kind in attention)) or 1

    def _in_megatron_style(self, family: Choices) -> Iterator[Choices]:
        pins, model = self.pins, self.model
        if family.tensor == 1:
            if not (pins.sequence_parallel or pins.tensor_overlap or pins.loss_parallel):
                yield family
            return
        if not any(self.slices_layers(family.tensor) or [True]):
            return
        if model.sequence.size > 1:
            can_slice = model.sequence.size % (family.tensor * family.context) == 0
        else:
            can_slice = (
                bool(pins.sequence_parallel) or any(map(is_norm, model.distinct_kinds)) or len(model.nodes) <= 48
            )
        for sequence_parallel in _pinned(pins.sequence_parallel, (False, True)):
            if (sequence_parallel and not can_slice) or (pins.tensor_overlap and not sequence_parallel):
                continue
            overlaps = sequence_parallel and STACKS[model.workload.stack].has_tensor_overlap
            yield family._replace(
                sequence_parallel=sequence_parallel,
                tensor_overlap=overlaps if pins.tensor_overlap is None else pins.tensor_overlap,
                loss_parallel=pins.loss_parallel is not False,
            )

    def _tensor_obstacle(self) -> str | None:
        tensor = self.pins.tensor or 1
        if tensor == 1 or any(self.slices_layers(tensor) or [True]):
            return None
        node, kind = next(pair for pair in zip(self.model.nodes, self.model.kinds, strict=True) if pair[1].is_layer)
        shape = spell_shape(next(operand for operand in kind.operands if operand.from_weights).shape)
        has_rule = any(slices_weight(kind, split) for split in kind.splits.allowed.values())
        why = f"that of {node} is {shape}" if has_rule else f"{node} has no rule for slicing its own"
        return f"tensor={tensor} divides no layer's weight: {why}"

    def _context_obstacle(self) -> str | None:
        pins, length = self.pins, self.model.sequence.size
        context = pins.context or 1
        if context > 1 and length == 1:
            return f"context={context} splits a sequence, but no input's axis leads to the model's attention"
        if length % context:
            return f"context={context} does not divide the sequence of {length}"
        if pins.context_style == "ulysses" and self._heads() % (context * (pins.tensor or 1)):
            return (
                f"under context_style=ulysses, {pins.spell('context', 'tensor')} must divide the {self._heads()} heads"
            )
        return None

    def _expert_obstacle(self) -> str | None:
        expert = self.pins.expert or 1
        if expert > 1 and not self._experts:
            return f"expert={expert} needs a mixture of experts, but the model has none"
        if self._experts % expert:
            return f"expert={expert} does not divide the {self._experts} experts"
        return None


@cache
def divisors(number: int) -> tuple[int, ...]:
    """In rising order. Of a number past a million squared, only those that are small or pair with a small one."""
    small = [divisor for divisor in range(1, min(math.isqrt(number), 1 << 20) + 1) if number % divisor == 0]
    return tuple(sorted({*small, *(number // divisor for divisor in small)}))


def _can_slice(kind: NodeKind, tensor: int) -> bool:
    for split in kind.splits.allowed.values():
        divides = isinstance(split.size, int) and split.size % tensor == 0
        if divides and slices_weight(kind, split) and kind.splits.contiguous({split.name: tensor}):
            return True
    return False


def _pinned(pin: T | None, options: Sequence[T]) -> Sequence[T]:
    return options if pin is None else [pin]
