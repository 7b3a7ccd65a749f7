"""What each process does to verify a plan: one training step, which the first compares with a single process's."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode

from ffcli.ir.graph import Graph, Node
from ffcli.ir.shards import LEFT_OUT, LocalShards, Region
from ffcli.ir.tensor import Layout
from ffcli.lazy import Array
from ffcli.run.compare import RESIDUE, Comparison, compare, worst
from ffcli.run.inputs.drawing import SeededValues, generator
from ffcli.run.inputs.supply import Supply
from ffcli.run.pytorch.groups import join_group, local
from ffcli.run.pytorch.interpreter.devices import Devices
from ffcli.run.pytorch.interpreter.kernels import Kernels
from ffcli.run.pytorch.interpreter.program import PlacedTensor, Program
from ffcli.run.pytorch.interpreter.runner import GraphRunner
from ffcli.run.pytorch.interpreter.stage import Feed
from ffcli.run.pytorch.interpreter.statistics import RunningStatistics
from ffcli.run.pytorch.interpreter.weights import StepWeights
from ffcli.run.pytorch.sharded.vocabulary import sliced_cross_entropy
from ffcli.run.pytorch.verification.verdict import TOLERANCE, CollectiveCall, TorchVerdict, compare_traffic
from ffcli.step.mesh import PIPELINE

#: Our names for PyTorch's collectives. Any other is recorded under its own.
_KINDS = {
    "allreduce_": "all_reduce",
    "_allgather_base_": "all_gather",
    "_reduce_scatter_base_": "reduce_scatter",
    "alltoall_base_": "all_to_all",
}


def check(graph: Graph, seed: int) -> TorchVerdict | None:
    """Every process of the group calls this, and the first gets the verdict."""
    step = _CheckedStep(Program(graph), seed)
    reports = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
    dist.gather_object(step.run(), reports)
    return reports and step.verdict(reports)  # type: ignore[arg-type, return-value]


def check_under_torchrun(graph: Graph, seed: int) -> TorchVerdict | None:
    """`check`, in a process that torchrun has started."""
    join_group()
    try:
        return check(graph, seed)
    finally:
        dist.destroy_process_group()


class _Shard(NamedTuple):
    """One device's shard of an output in one microbatch, or of a gradient."""

    name: str
    microbatch: int
    box: tuple[slice, ...]
    array: Array


class _Report(NamedTuple):
    outputs: list[_Shard]
    gradients: list[_Shard]
    calls: list[CollectiveCall]


class _CheckedStep:
    """The loss is the outputs' dot product with seeded numbers, so that every element has its own gradient.

    Logits that are sliced by vocabulary add their cross-entropy with seeded targets, whose collectives are priced.
    """

    def __init__(self, program: Program, seed: int) -> None:
        self.program, self.model, self.seed = program, program.model, seed
        self.runner = GraphRunner(program, torch.float64)
        self.values = Supply(self.model.graph, None, SeededValues(self.model.graph, seed=seed))
        self.sources = self._drawn((*program.inputs, *program.constants))
        self.outputs: list[_Shard] = []

    def run(self) -> _Report:
        runner, storage = self.runner, self.program.storage
        wholes = ((name, self._drawn([storage[name].name])[storage[name].name]) for name in runner.held)
        parameters = {name: runner.weights.parameter(name, whole) for name, whole in wholes}
        # A pipeline's first step begins with a handshake, so it is the second whose collectives count.
        for _ in range(2 if self.program.is_chain and self.program.stage_count > 1 else 1):
            self.outputs.clear()
            for parameter in parameters.values():
                parameter.grad = None
            statistics = RunningStatistics({}, runner.devices, training=True)
            with _Recorder(runner.devices, self.program.mesh.expert_axes) as recorder:
                runner.step(Feed(self.sources, StepWeights(runner.weights, parameters), statistics), self._objective)
        trained = {name: parameter for name, parameter in parameters.items() if parameter.requires_grad}
        gradients = [
            _Shard(storage[name].name, 0, runner.weights.shard_slices(name), _gradient(p))
            for name, p in trained.items()
        ]
        return _Report(self.outputs, gradients, recorder.calls)

    def verdict(self, reports: Sequence[_Report]) -> TorchVerdict:
        outputs, gradients = self._reference()
        # A gradient that is zero on paper, as a key's bias has, is the residue of terms as large as the others.
        scale = max((np.abs(array[np.isfinite(array)]).max(initial=1) for array in gradients.values()), default=1)
        return TorchVerdict(
            self.program.graph,
            self.seed,
            dist.get_backend(),
            _compared([report.outputs for report in reports], outputs, RESIDUE),
            _compared([report.gradients for report in reports], gradients, RESIDUE * scale)[::-1],
            tuple(compare_traffic(self.program, [report.calls for report in reports])),
            tuple(name for (name, _), array in gradients.items() if array.size and not np.isfinite(array).any()),
        )

    def _objective(self, shards: Sequence[Tensor], index: int) -> Tensor:
        devices, loss = self.runner.devices, self._zero()
        last_stage = self.runner.own[len(self.runner.stages) - 1]
        for shard, value, output in zip(shards, self.runner.results, self.program.graph.outputs, strict=True):
            region = last_stage.region(value)
            self.outputs.append(_Shard(output, index, region.box, shard.numpy(force=True).copy()))
            # The gradient of copies is partial sums, of which the first device takes the whole.
            weight = float(devices.index(value.layout.copy) == 0)
            loss = loss + weight * _dot(shard, devices.local_shard(self._cotangent(value, index), value.layout))
            if self._has_sliced_classes(value):
                classes, start = self.model.info[output].shape[-1], region.start[-1]
                target = devices.local_shard(self._target(value, output, index), Layout(value.layout.shard[:-1]))
                logits = shard.reshape(-1, shard.shape[-1])[:, : max(0, classes - start)]
                losses = sliced_cross_entropy(logits, target.flatten(), start, devices.groups[value.layout.shard[-1]])
                loss = loss + weight * losses.sum()
        return loss

    def _reference(self) -> tuple[dict[tuple[str, int], Array], dict[tuple[str, int], Array]]:
        weights = self._drawn(node.outputs[0].name for node in self.model.weights.values())
        trained = {name: x.requires_grad_() for name, x in weights.items() if self.model.info[name].requires_grad}
        reference = _Reference(self.program, self.runner.kernels, self.sources | weights)
        outputs, loss = {}, self._zero()
        for value, output in zip(self.runner.results, self.program.graph.outputs, strict=True):
            for index in range(self.program.microbatch_count):
                tensor = reference.tensor(value.name, value.axis, index)
                outputs[output, index] = tensor.numpy(force=True)
                loss = loss + _dot(tensor, self._cotangent(value, index))
                if self._has_sliced_classes(value):
                    logits = tensor.reshape(-1, tensor.shape[-1])[:, : self.model.info[output].shape[-1]]
                    target = self._target(value, output, index).flatten()
                    loss = loss + torch.nn.functional.cross_entropy(logits, target, reduction="sum")
        if loss.requires_grad:
            loss.backward()
        return outputs, {(name, 0): _gradient(weight) for name, weight in trained.items()}

    def _has_sliced_classes(self, value: PlacedTensor) -> bool:
        return value.name == self.model.logits and bool(value.layout.shard[-1])

    def _drawn(self, names: Iterable[str]) -> dict[str, Tensor]:
        return {name: self.runner.source(name, self.values[name]) for name in names}

    def _shape(self, value: PlacedTensor) -> tuple[int, ...]:
        return self.program.microbatches.shape(self.model.info[value.name].shape, value.axis)

    def _cotangent(self, value: PlacedTensor, index: int) -> Tensor:
        numbers = generator(self.seed, f"gradient {index} {value.name}").standard_normal(self._shape(value))
        return self.runner.kernels.tensor(numbers, "float64")

    def _target(self, value: PlacedTensor, output: str, index: int) -> Tensor:
        classes = self.model.info[output].shape[-1]
        numbers = generator(self.seed, f"target {index} {output}").integers(classes, size=self._shape(value)[:-1])
        return self.runner.kernels.tensor(numbers, "int64")

    def _zero(self) -> Tensor:
        return self.runner.kernels.tensor(0, "float64")


class _Reference:
    """The model in one process, with every tensor whole and no parallel rule involved.

    Nodes run on the whole batch, up to any that pools samples; from there on, once for each microbatch.
    """

    def __init__(self, program: Program, kernels: Kernels, sources: Mapping[str, Tensor]) -> None:
        self.model, self.microbatches, self.kernels = program.model, program.microbatches, kernels
        self._whole = dict(sources)
        #: A tensor for each microbatch, and the dimension that has only its samples.
        self._each: dict[str, tuple[tuple[Tensor, ...], int | None]] = {}
        for node in self.model.graph.nodes:
            names = [tensor.name for tensor in node.outputs]
            if self.microbatches.reduces_over_batch(node) or any(name in self._each for name in node.operands):
                read, made = self.microbatches.read(node), self.microbatches.made(node)
                runs = [self._run(node, read, made, index) for index in range(self.microbatches.count)]
                self._each.update(zip(names, zip(zip(*runs, strict=True), made, strict=True), strict=True))
            elif names[0] not in sources:
                results = self._run(node, [None] * len(node.operands), [None] * len(names), 0)
                self._whole.update(zip(names, results, strict=True))

    def tensor(self, name: str, axis: int | None, index: int) -> Tensor:
        """A tensor as one microbatch sees it, with only its samples along `axis`."""
        if name in self._whole:
            return self.microbatches.share(self._whole[name], axis, index)
        tensors, made = self._each[name]
        return self.microbatches.share(tensors[index], None if made == axis else axis, index)

    def _run(self, node: Node, read: list[int | None], made: list[int | None], index: int) -> list[Tensor]:
        operands = [self.tensor(x, axis, index) if x else None for x, axis in zip(node.operands, read, strict=True)]
        outputs = [self._region(tensor.name, axis) for tensor, axis in zip(node.outputs, made, strict=True)]
        return self.kernels.run(node, LocalShards(list(map(self._region, node.operands, read)), outputs), operands)

    def _region(self, name: str, axis: int | None) -> Region:
        if not name:
            return LEFT_OUT
        shape = self.microbatches.shape(self.model.info[name].shape, axis)
        return Region.whole(shape, self.model.graph.tensors[name].dtype)


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Notes the collectives that reach PyTorch's dispatcher, whoever calls them. A transfer counts where it is sent."""

    def __init__(self, devices: Devices, expert_axes: tuple[str, ...]) -> None:
        super().__init__()
        self.calls: list[CollectiveCall] = []
        self._axes = {group.group_name: axes for axes, group in devices.groups.items()}
        self._expert_axes = expert_axes

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Mapping[str, Any] | None = None) -> Any:
        if DTensor in types:
            return NotImplemented  # DTensor goes first, and what it does with its shards comes back here
        if op.namespace == "c10d" and (name := op.name().split("::")[1]) != "recv_":
            self._note(_KINDS.get(name, name), args)
        return op(*args, **kwargs or {})

    def _note(self, kind: str, args: Sequence[Any]) -> None:
        tensors = [x for item in args for x in (item if isinstance(item, list) else [item]) if isinstance(x, Tensor)]
        sent = tensors[1] if kind == "all_to_all" else max(tensors, key=torch.numel)
        boxed = next(x for x in args if isinstance(x, torch.ScriptObject) and x._type().name() == "ProcessGroup")
        # The only groups that are not the mesh's join the stages that share a weight.
        axes = self._axes.get(dist.ProcessGroup.unbox(boxed).group_name, (PIPELINE.name,))
        is_count_of_tokens = kind == "all_to_all" and axes == self._expert_axes and not sent.is_floating_point()
        if not is_count_of_tokens:
            self.calls.append(CollectiveCall(kind, axes, sent.numel(), sent.nbytes))


def _dot(output: Tensor, cotangent: Tensor) -> Tensor | int:
    if not output.requires_grad:
        return 0
    product = output * cotangent
    return (torch.view_as_real(product) if product.is_complex() else product).sum()


def _gradient(parameter: Tensor) -> Array:
    gradient = torch.zeros_like(local(parameter)) if parameter.grad is None else local(parameter.grad)
    return gradient.numpy(force=True)


def _compared(
    by_rank: Sequence[Sequence[_Shard]], expected: Mapping[tuple[str, int], Array], slack: float
) -> tuple[Comparison, ...]:
    """For each tensor, the comparison of its worst shard. Every copy of a shard is compared."""
    comparisons: dict[str, list[Comparison]] = {name: [] for name, _ in expected}
    for rank, shards in enumerate(by_rank):
        for name, index, box, array in shards:
            found = compare(name, array, expected[name, index][box], TOLERANCE, slack)
            where = found.difference and f"in the piece of process {rank}, {found.difference}"
            comparisons[name].append(found._replace(difference=where))
    return tuple(worst(found) for found in comparisons.values() if found)
