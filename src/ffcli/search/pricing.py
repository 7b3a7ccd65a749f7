"""Pricing candidates for the search, with everything that several of them share worked out once.

A *family* is the choices that decide how one replica computes: the tensor, context and expert degrees and the ways
in which they are used. Its blocks cost the same under every pipeline and every way to store the weights, and mostly
under every number of replicas, so each is lowered once for each microbatch size.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from functools import cache, cached_property
from typing import NamedTuple

from ffcli.costs.blocks import BlockCost, price_block
from ffcli.costs.hardware import Hardware
from ffcli.costs.schedule import Schedule
from ffcli.costs.state import StateCost, price_state
from ffcli.costs.step import price_tied_weights
from ffcli.parallel.splits import COPY
from ffcli.search.layouts import CostTables, LayoutProblem, Solution
from ffcli.search.stages import Fork, branch_stages, heaviest_fork, pipeline_stages
from ffcli.step.choices import Choices
from ffcli.step.lowering import lower
from ffcli.step.model import Model
from ffcli.step.parameters import Parameter
from ffcli.step.segments import Partition, Pipeline
from ffcli.step.sharding import Sharding
from ffcli.step.step import Step


class Replica(NamedTuple):
    """What one microbatch costs one replica, for each kind of segment."""

    blocks: list[BlockCost]
    parameters: list[tuple[Parameter, ...]]
    #: The seconds of the whole model, and the bytes that it saves.
    seconds: float
    saved: float


class Pricer:
    """Prices strategies for one model on one machine."""

    def __init__(self, model: Model, hardware: Hardware) -> None:
        self.model, self.hardware = model, hardware
        self.problem = LayoutProblem(model)
        #: The pipeline for a degree, an interleave and `branches`, or None if the model cannot be cut so.
        self.pipeline = cache(self._make_pipeline)
        self._solve = cache(self.problem.solve)
        self._shardings: dict[Hashable, Sharding] = {}
        self._replicas: dict[Hashable, Replica] = {}
        self._states: dict[Hashable, StateCost] = {}
        self._parameter_lists: dict[tuple[Parameter, ...], tuple[Parameter, ...]] = {}

    def solution(self, choices: Choices) -> Solution:
        """The splits along the tensor axis. They depend on the choices alone, never on what else is being searched."""
        batch = self.model.batch.size
        if choices.tensor == 1:
            return self._solve(Choices(), self.hardware)
        data = choices.data if choices.mixed else math.gcd(batch, self.hardware.machine.devices // choices.tensor)
        microbatch = batch // data
        if choices.mixed and choices.microbatch % choices.tensor:
            microbatch = _largest_without(microbatch, choices.tensor)
        posed = Choices(
            data=data,
            tensor=choices.tensor,
            microbatch=microbatch,
            sequence_parallel=choices.sequence_parallel,
            flash_attention=choices.flash_attention,
            mixed=choices.mixed,
        )
        return self._solve(posed, self.hardware)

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
        alone = self._fewest_replicas(choices)
        key = partition, alone
        if key not in self._replicas:
            sharding = self.sharding(alone)
            blocks, parameters = [], []
            for segment in partition.examples:
                block = lower(segment, sharding, alone)
                blocks.append(price_block(block, self.hardware, sharding.mesh))
                nameless = tuple([parameter._replace(name="") for parameter in block.parameters])
                parameters.append(self._parameter_lists.setdefault(nameless, nameless))
            seconds = sum(count * block.seconds for count, block in zip(partition.counts, blocks, strict=True))
            saved = sum(count * block.saved.total for count, block in zip(partition.counts, blocks, strict=True))
            self._replicas[key] = Replica(blocks, parameters, seconds, saved)
        return self._replicas[key]

    def states(self, replica: Replica, choices: Choices) -> list[StateCost]:
        """The cost of each kind of segment's parameters."""
        accumulates = choices.microbatches(self.model.batch.size) > 1
        setting = choices.mesh, choices.shard_optimizer, choices.shard_weights, accumulates
        found = []
        for parameters in replica.parameters:
            key = id(parameters), setting
            if key not in self._states:
                workload = self.model.workload
                self._states[key] = price_state(parameters, workload, choices, self.hardware, accumulates=accumulates)
            found.append(self._states[key])
        return found

    def state_bytes(self, replica: Replica, choices: Choices) -> float:
        """The weights, gradients and optimizer state of all the model's blocks, on one device of each stage."""
        pairs = zip(self.problem.blocks.counts, self.states(replica, choices), strict=True)
        return sum([count * (state.weights + state.optimizer + state.gradients) for count, state in pairs])

    def slices_logits(self, choices: Choices) -> bool:
        """Whether the logits are made in slices of the vocabulary."""
        if self.model.logits is None:
            return False
        place, slot = self.model.makers[self.model.logits]
        role = self.solution(choices).splits[self.problem.variables[place]].outputs[slot]
        return role == len(self.model.info[self.model.logits].shape) - 1

    def splits_only_the_batch(self, choices: Choices) -> bool:
        """Whether the tensor axis splits the batch wherever that can be split, and nothing else."""
        for kind, split in zip(self.problem.kinds, self.solution(choices).splits, strict=True):
            if split != kind.batch and (split.name != COPY or (kind.batch and kind.is_layer)):
                return False
        return choices.microbatch % choices.tensor == 0

    def schedule(self, pipeline: Pipeline, choices: Choices) -> Schedule:
        """A strategy's step, priced."""
        replica = self.replica(choices, pipeline.partition)
        tied = price_tied_weights(pipeline, replica.parameters, choices, self.hardware)
        return Schedule(pipeline, replica.blocks, self.states(replica, choices), tied, choices, self.hardware)

    def _fewest_replicas(self, choices: Choices) -> Choices:
        """The choices that bear on one replica's blocks, on the smallest mesh where those cost the same."""
        data = choices.data
        if self.model.replicas_are_independent and not choices.mixed:
            data = max(1, choices.expert // (choices.tensor * choices.context))
        return choices._replace(
            data=data,
            pipeline=1,
            interleave=1,
            branches=False,
            shard_group=None,
            shard_optimizer=False,
            shard_weights=False,
        )

    def _make_pipeline(self, width: int, interleave: int, branches: bool) -> Pipeline | None:
        model, blocks = self.model, self.problem.blocks
        if width * interleave == 1:
            return Pipeline(blocks, [0] * len(blocks.segments), 1, False)
        if branches:
            stages = self._fork and branch_stages(self._fork, self._node_seconds, width)
        else:
            stages = pipeline_stages(model, self._node_seconds, width * interleave)
        if stages is None:
            return None
        keeps_blocks = not branches and all(stages[part.nodes[0]] == stages[part.nodes[-1]] for part in blocks.segments)
        partition = blocks if keeps_blocks else Partition.by_stages(model, stages, self.problem.variables)
        return Pipeline(partition, [stages[segment.nodes[0]] for segment in partition.segments], width, branches)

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


def _largest_without(number: int, factor: int) -> int:
    """A large divisor of a number that `factor` does not divide."""
    prime = next(candidate for candidate in range(2, factor + 1) if factor % candidate == 0)
    while number % factor == 0:
        number //= prime
    return number
