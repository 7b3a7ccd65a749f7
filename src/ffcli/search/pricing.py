"""Pricing candidates for the search, with everything that several of them share worked out once.

A *family* is the choices that decide how one replica computes: the tensor, context and expert degrees and the ways
in which they are used. Its blocks cost the same under every pipeline and every way to store the weights, and mostly
under every number of replicas, so each is lowered once for each microbatch size.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cache, cached_property
from operator import mul
from typing import NamedTuple

from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import Schedule
from ffcli.costs.segments import SegmentCost, price_segment
from ffcli.costs.state import StateCost, price_state
from ffcli.costs.step import price_tied_weights
from ffcli.ops.attention import Attending
from ffcli.ops.experts import Experts
from ffcli.parallel.splits import COPY
from ffcli.search.layouts import CostTables, LayoutProblem, Solution
from ffcli.search.space import divisors
from ffcli.search.stages import Fork, branch_stages, heaviest_fork, pipeline_stages
from ffcli.step.choices import Choices
from ffcli.step.lowering import lower
from ffcli.step.mesh import PARALLELISMS, PIPELINE
from ffcli.step.model import Model
from ffcli.step.parameters import Parameter
from ffcli.step.segments import Partition, Pipeline, Segment
from ffcli.step.sharding import Sharding, head_splits
from ffcli.step.step import Step

#: The choices that bear on how parameters are stored and reduced.
_STORAGE_CHOICES = (
    *(kind.name for kind in PARALLELISMS if kind != PIPELINE),
    "expert",
    "shard_group",
    "shard_optimizer",
    "shard_weights",
)


class Replica(NamedTuple):
    """What one microbatch costs one replica, for each kind of segment."""

    segments: list[SegmentCost]
    parameters: list[tuple[Parameter, ...]]
    #: The seconds of the whole model, those of its forward pass, and the bytes that it saves.
    seconds: float
    forward: float
    saved: float


class Pricer:
    """Prices strategies for one model on one machine."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self.problem = LayoutProblem(model)
        #: The pipeline for a degree, an interleave and `branches`, or None if the model cannot be cut so.
        self.pipeline = cache(self._make_pipeline)
        self._solve = cache(self._pose_and_solve)
        self._shardings: dict[Hashable, Sharding] = {}
        self._replicas: dict[Hashable, Replica] = {}
        self._segments: dict[Hashable, tuple[SegmentCost, tuple[Parameter, ...]]] = {}
        self._states: dict[Hashable, dict[int, StateCost]] = {}
        self._totals: dict[Hashable, StateCost] = {}
        self._parameter_lists: dict[tuple[Parameter, ...], tuple[Parameter, ...]] = {}

    def solution(self, choices: Choices) -> Solution:
        """The splits along the tensor axis.

        They are found once for each tensor degree and way to use it, with as many replicas as there can be. So they
        depend on the strategy alone, never on what else is being searched.
        """
        tensor = choices.tensor
        return self._solve(
            tensor, choices.sequence_parallel, choices.flash_attention, choices.mixed, choices.shares_batch
        )

    def _pose_and_solve(
        self, tensor: int, sequence_parallel: bool, flash: bool, mixed: bool, shares_batch: bool
    ) -> Solution:
        batch = self.model.batch.size
        data = math.gcd(batch // tensor if shares_batch else batch, self.hardware.machine.devices // tensor)
        microbatch = batch // data
        if mixed and not shares_batch:
            microbatch = next(size for size in divisors(microbatch)[::-1] if size % tensor)
        posed = Choices(data=data, tensor=tensor, microbatch=microbatch, mixed=mixed)
        return self.problem.solve(
            posed._replace(sequence_parallel=sequence_parallel, flash_attention=flash), self.hardware
        )

    def sharding(self, choices: Choices) -> Sharding:
        """The layouts of a strategy, on its own mesh."""
        solution = self.solution(choices)
        key = id(solution), choices.mesh, choices.context_style, choices.loss_parallel, choices.mixed
        if key not in self._shardings:
            self._shardings[key] = self.problem.sharding(solution, choices)
        return self._shardings[key]

    def step(self, choices: Choices) -> Step:
        """The step of a strategy."""
        pipeline = self.pipeline(choices.pipeline, choices.interleave, choices.branches)
        assert pipeline is not None
        return Step(self.sharding(choices), pipeline, choices)

    def replica(self, choices: Choices, partition: Partition | None = None) -> Replica:
        """The cost of each kind of segment under a strategy. By default the segments are the model's blocks."""
        partition = partition or self.problem.blocks
        alone = self._one_replica(choices)
        if (partition, alone) not in self._replicas:
            priced = [self._segment(partition, kind, alone) for kind in range(len(partition.examples))]
            blocks, parameters = [block for block, _ in priced], [held for _, held in priced]
            seconds = forward = saved = 0.0
            for count, block in zip(partition.counts, blocks, strict=True):
                seconds += count * block.seconds
                forward += count * block.forward
                saved += count * block.saved.total
            self._replicas[partition, alone] = Replica(blocks, parameters, seconds, forward, saved)
        return self._replicas[partition, alone]

    def states(self, replica: Replica, choices: Choices) -> list[StateCost]:
        """The cost of each kind of segment's parameters."""
        stored = Choices(**{key: getattr(choices, key) for key in _STORAGE_CHOICES})
        if self._weights_ignore_context:  # replicas of either kind are then alike
            stored = stored._replace(data=choices.data * choices.context, context=1)
        known = self._states.setdefault(stored, {})
        found = []
        for parameters in replica.parameters:
            if id(parameters) not in known:
                known[id(parameters)] = price_state(parameters, self.model.workload, stored, self.hardware)
            found.append(known[id(parameters)])
        return found

    def total_state(self, replica: Replica, choices: Choices) -> StateCost:
        """The cost of the parameters of all the model's blocks, summed over one device of each stage."""
        states = self.states(replica, choices)
        key = tuple(map(id, states))
        if key not in self._totals:
            counts = self.problem.blocks.counts
            self._totals[key] = StateCost(*(sum(map(mul, counts, column)) for column in zip(*states, strict=True)))
        return self._totals[key]

    def slices_logits(self, choices: Choices) -> bool:
        """Whether the logits are made in slices of the vocabulary."""
        if self.model.logits is None:
            return False
        node_id, slot = self.model.makers[self.model.logits]
        role = self.solution(choices).splits[self.problem.variables[node_id]].outputs[slot]
        return role == len(self.model.info[self.model.logits].shape) - 1

    def splits_only_the_batch(self, choices: Choices) -> bool:
        """Whether the tensor axis splits the batch wherever that can be split, and nothing else."""
        for kind, split in zip(self.problem.kinds, self.solution(choices).splits, strict=True):
            if split != kind.batch and (split.name != COPY or (kind.batch and kind.is_layer)):
                return False
        return choices.shares_batch

    def schedule(self, pipeline: Pipeline, choices: Choices) -> Schedule:
        """A strategy's step, priced."""
        replica = self.replica(choices, pipeline.partition)
        tied = price_tied_weights(pipeline, replica.parameters, choices, self.hardware)
        return Schedule(pipeline, replica.segments, self.states(replica, choices), tied, choices, self.hardware)

    def _segment(self, partition: Partition, kind: int, alone: Choices) -> tuple[SegmentCost, tuple[Parameter, ...]]:
        """One kind of segment, lowered and priced, with its parameters. Equal lists of those are one object."""
        segment = partition.examples[kind]
        if alone.expert > 1 and not self._has_experts(segment):
            alone = self._one_replica(alone._replace(expert=1))
        sharding = self.sharding(alone)
        key = partition, partition.structures[kind], alone, *map(sharding.made, segment.inputs)
        if key not in self._segments:
            block = lower(segment, sharding, alone)
            nameless = tuple([parameter._replace(name="") for parameter in block.parameters])
            parameters = self._parameter_lists.setdefault(nameless, nameless)
            self._segments[key] = price_segment(block, self.hardware, sharding.mesh), parameters
        return self._segments[key]

    def _has_experts(self, segment: Segment) -> bool:
        model = self.model
        runs_experts = any(isinstance(model.kinds[node_id].op, Experts) for node_id in segment.nodes)
        return runs_experts or any(model.info[name].holds_experts for name in segment.weights)

    @cached_property
    def _weights_ignore_context(self) -> bool:
        """Whether no weight is sliced along with the batch or the sequence, as a table of positions may be."""
        for kind in self.model.distinct_kinds:
            heads = head_splits(kind) if isinstance(kind.op, Attending) else []
            for split in filter(None, (kind.batch, kind.sequence, *heads)):
                if any(x.from_weights and role != "copy" for x, role in zip(kind.operands, split.inputs, strict=True)):
                    return False
        return True

    def _one_replica(self, choices: Choices) -> Choices:
        """The choices that bear on one replica's blocks, on the smallest mesh where those cost the same."""
        data = choices.data
        if self.model.replicas_are_independent:
            data = choices.fewest_replicas
        return choices._replace(
            data=data,
            pipeline=1,
            interleave=1,
            branches=False,
            shard_group=None,
            shard_optimizer=False,
            shard_weights=False,
        )

    def _make_pipeline(self, degree: int, interleave: int, branches: bool) -> Pipeline | None:
        model, blocks = self.model, self.problem.blocks
        if degree * interleave == 1:
            return Pipeline(blocks, [0] * len(blocks.segments), 1, False)
        if branches:
            stages = self._fork and branch_stages(self._fork, self._node_seconds, degree)
        else:
            stages = pipeline_stages(model, self._node_seconds, degree * interleave)
        if stages is None:
            return None
        keeps_blocks = not branches and all(stages[part.nodes[0]] == stages[part.nodes[-1]] for part in blocks.segments)
        partition = blocks if keeps_blocks else Partition.by_stages(model, stages, self.problem.variables)
        return Pipeline(partition, [stages[segment.nodes[0]] for segment in partition.segments], degree, branches)

    @cached_property
    def _fork(self) -> Fork | None:
        return None if self.model.is_language_model else heaviest_fork(self.model, self._node_seconds)

    @cached_property
    def _node_seconds(self) -> list[float]:
        """Each node's time on one device, which stages are balanced by."""
        choices = Choices(microbatch=self.model.batch.size)
        tables = CostTables(self.model, choices, self.hardware)
        seconds = {kind: tables.node_seconds(kind, tables.options(kind)[0][1]) for kind in self.model.distinct_kinds}
        return [seconds[kind] for kind in self.model.kinds]
