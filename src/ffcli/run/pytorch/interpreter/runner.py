"""One process's part in a training step."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import cached_property, partial

import torch
from torch import Tensor

from ffcli.errors import Error, within
from ffcli.ir.tensor import spell_shape
from ffcli.lazy import Array
from ffcli.run.pytorch.interpreter.branches import BranchSchedule
from ffcli.run.pytorch.interpreter.devices import Devices
from ffcli.run.pytorch.interpreter.kernels import Kernels, as_tensor
from ffcli.run.pytorch.interpreter.microbatches import Microbatches
from ffcli.run.pytorch.interpreter.program import PlacedTensor, Program, StageProgram
from ffcli.run.pytorch.interpreter.stage import Feed, StageRunner
from ffcli.run.pytorch.interpreter.weights import Weights
from ffcli.run.pytorch.schedule import PipelineSchedule, StageSignature, accumulate_gradients
from ffcli.run.pytorch.training import Precision, tied_groups
from ffcli.step.mesh import PIPELINE
from ffcli.text import quote

#: From this device's shards of the results of a microbatch, and its index, to this device's term of the loss.
Objective = Callable[[Sequence[Tensor], int], Tensor]


class GraphRunner:
    """The stages that this process runs. The parameters are the caller's. `dtype` replaces every floating type."""

    def __init__(self, program: Program, dtype: torch.dtype | None) -> None:
        self.program, self.devices = program, Devices(program)
        precision = Precision(program.model.workload.precision, self.devices.device) if program.step else None
        self.kernels = Kernels(self.devices.device, dtype, precision)
        self.weights = Weights(program, self.devices, self.kernels)
        self.stages = program.stages(program.microbatches)
        #: The model's results, as the last stage has them.
        self.results = self.stages[-1].outputs
        numbers = range(self.devices.pipeline_rank, program.stage_count, program.choices.pipeline)
        self.own = {number: self._stage_runner(self.stages[number], program.microbatches) for number in numbers}

        ranks: dict[str, set[int]] = {name: set() for name in program.storage}
        for number, stage in enumerate(self.stages):
            for segment in stage.segments:
                for value in (*segment.results, *(value for task in segment.tasks for value in task.reads)):
                    if value and value.name in ranks:
                        ranks[value.name].add(program.pipeline_rank(number))
        #: The weights that this process holds, and for those that other stages hold too, the group of holders.
        self.held = [name for name, holders in ranks.items() if self.devices.pipeline_rank in holders]
        width = program.devices // program.choices.pipeline
        self.tied = tied_groups(
            {name: list(holders) for name, holders in ranks.items()}, self.devices.pipeline_rank, width
        )

    @cached_property
    def undivided(self) -> StageRunner:
        """The one stage of a plan with no pipeline, for the whole batch at once."""
        whole = Microbatches(self.program.model, 1, self.program.choices.data)
        return self._stage_runner(self.program.stages(whole)[0], whole)

    def whole(self, name: str, array: Array) -> Tensor:
        """A value that the caller gives for a source, checked."""
        model = self.program.model
        with within(str(model.graph.producers[name])):
            self.kernels.dtype(model.graph.tensors[name].dtype)
        tensor, shape = as_tensor(array, model.graph.tensors[name].dtype), model.info[name].shape
        if tuple(tensor.shape) != shape:
            cause = f"{quote(name)} must be {spell_shape(shape)}, but is {spell_shape(tuple(tensor.shape))}"
            raise Error(cause, hint="every process gives the whole tensor, and takes its own piece of it")
        return tensor

    def source(self, name: str, array: Array) -> Tensor:
        """The same on the device, in the type that it is computed with."""
        return self.kernels.tensor(self.whole(name, array), self.program.model.graph.tensors[name].dtype)

    def step(self, feed: Feed, objective: Objective) -> list[Tensor]:
        """Run every microbatch forward and back, and add to the gradients. Returns this process's terms of the loss."""

        def forward(number: int, index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            outputs = self.own[number].forward(feed, index, received)
            return [objective(outputs, index)] if number == len(self.stages) - 1 else outputs

        if len(self.stages) == 1:
            terms = accumulate_gradients(partial(forward, 0), self.program.microbatch_count)
        else:
            terms = self._schedule.step([partial(forward, number) for number in self.own])
        if torch.is_grad_enabled():
            feed.weights.finish(self.tied)
        return terms

    @cached_property
    def _schedule(self) -> PipelineSchedule | BranchSchedule:
        group = self.devices.groups[self.program.mesh.of(PIPELINE)]
        if not self.program.is_chain:
            return BranchSchedule(self.stages, self.own, group)
        signatures = [self._signature(number) for number in self.own]
        return PipelineSchedule(signatures, self.program.microbatch_count, group, self.devices.device)

    def _signature(self, number: int) -> StageSignature:
        def examples(values: Sequence[PlacedTensor]) -> tuple[Tensor, ...]:
            info = self.program.model.info
            return tuple(
                self.own[number].empty_shard(x, "meta").requires_grad_(info[x.name].requires_grad) for x in values
            )

        stage, loss = self.stages[number], torch.empty((), device="meta", requires_grad=True)
        outputs = (loss,) if number == len(self.stages) - 1 else examples(stage.outputs)
        return StageSignature(number, examples(stage.inputs), outputs)

    def _stage_runner(self, stage: StageProgram, microbatches: Microbatches) -> StageRunner:
        return StageRunner(stage, self.program, microbatches, self.devices, self.kernels)
