"""One process's part in a training step of a module that `apply_plan` has parallelized.

The step cuts the batch (`batch.py`), and runs this replica's microbatches through this process's pipeline stages
(`stages.py`), or through the whole module. The module's code runs under a `ShardingMode` where there is a tensor or a
context axis. Each microbatch ends in its term of the loss (`loss.py`). FSDP sums the gradients over the replicas; those
of weights that stages share, and of scalars, are summed here.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, Shard
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ffcli.errors import Error
from ffcli.run.pytorch.apply.batch import Batch, Replica, batch_axes
from ffcli.run.pytorch.apply.loss import ModuleLoss
from ffcli.run.pytorch.apply.stages import ModuleStages, Trace
from ffcli.run.pytorch.groups import local
from ffcli.run.pytorch.schedule import PipelineSchedule, accumulate_gradients
from ffcli.run.pytorch.sharded.mode import CONTEXT, TENSOR, ShardingMode
from ffcli.run.pytorch.sharded.rules import find_rule
from ffcli.run.pytorch.training import LossFunction, Process
from ffcli.step.step import Step

#: How many shapes of input the probes of a pipeline are kept for.
_KEPT_TRACES = 256


class Root(nn.Module):  # type: ignore[misc]
    """FSDP's root: the user's module with its loss, so that the head's weights stay gathered for both."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, run: Callable[..., Any], *args: Any) -> Any:
        """Call `run` within FSDP's hooks."""
        return run(*args)


class ModuleRunner:
    """Runs batches through a module whose parameters `apply_plan` has spread over the devices."""

    def __init__(self, module: nn.Module, step: Step, process: Process, mesh: DeviceMesh | None) -> None:
        self.root, self.step, self.process = Root(module), step, process
        self.submeshes = {axis: mesh[axis] for axis in mesh.mesh_dim_names} if mesh else {}
        self.replica = self.submeshes["data"].get_local_rank() if "data" in self.submeshes else 0
        inner = tuple(axis for axis in (CONTEXT, TENSOR) if axis in self.submeshes)
        style = {
            "sequence_parallel": step.choices.sequence_parallel,
            "ulysses": step.choices.context_style == "ulysses",
        }
        self.sharding_mode = ShardingMode(mesh[inner], find_rule, **style) if mesh and inner else None
        #: The loss gets a slice of the sequence as if that were all, so its mode knows only the tensor axis.
        self.loss_mode = ShardingMode(self.submeshes[TENSOR], find_rule) if TENSOR in self.submeshes else None
        self.stages: ModuleStages | None = None
        model = step.model
        self.batch_axes = batch_axes(model)
        self.output_batch_axis = model.batch.axes.get(model.results[model.graph.outputs[0]], 0)
        #: Torch function modes that the module runs under, besides `sharding_mode`.
        self.modes: list[TorchFunctionMode] = []
        #: The type that products run in, and whether autocast must see to that, since no FSDP casts the weights.
        self.compute_type, self.autocast = torch.float32, False
        #: Parameters that FSDP cannot take, with the group that their gradients are summed over.
        self.unsharded: list[tuple[str, dist.ProcessGroup]] = []
        #: Parameters that no node of the plan reads.
        self.unused: list[str] = []
        #: For each name in the module's state, all the names of that tensor.
        self.aliases: Mapping[str, Sequence[str]] = {}
        #: Whether the module came on the meta device, and has not yet been seen to have values.
        self.was_meta = False
        configs = (getattr(layer, "config", None) for layer in module.modules())
        self._configs = [config for config in configs if hasattr(config, "use_cache")]
        self._traces: dict[Any, Trace] = {}
        self._pipeline: tuple[Any, PipelineSchedule] | None = None

    @contextmanager
    def on_shards(self, sharding_mode: ShardingMode | None) -> Iterator[None]:
        """The context in which the module's code runs."""
        with ExitStack() as stack:
            if self.autocast:
                stack.enter_context(torch.autocast(self.process.device.type, self.compute_type))
            for mode in (*self.modes, sharding_mode):
                if mode is not None:
                    stack.enter_context(mode)
            yield

    def forward(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        """The module's output for a whole batch, with each replica's samples as a DTensor's shard."""
        if self.stages:
            raise Error("a plan with pipeline stages has no forward pass of its own", hint="call train_step")
        batch = self._batch(args, kwargs, None)

        def whole(x: Tensor) -> Tensor:
            x = self.sharding_mode.to_local(x) if self.sharding_mode else x
            if CONTEXT in self.submeshes and x.requires_grad:  # every device of the axis gets the whole gradient
                x = x.view_as(x)
                x.register_hook(lambda gradient: gradient / self.submeshes[CONTEXT].size())
            if "data" not in self.submeshes:
                return x
            if not x.ndim:
                cause = "the module returns a single number, which would be of one replica's samples alone"
                raise Error(cause, hint="leave the labels out, and give them to train_step as its target")
            return DTensor.from_local(x, self.submeshes["data"], [Shard(self.output_batch_axis)])

        with self.process.own_random_numbers():
            self._reseed(0, 0)
            self.sync_gradients(True)
            output = self.root(lambda: tree_map_only(Tensor, whole, self.call(batch, 0)))
        self._reshard()
        return output

    def train_step(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], loss_fn: LossFunction, target: Any
    ) -> list[Tensor]:
        """Run the microbatches forward and back. Returns this process's terms of the loss."""
        batch = self._batch(args, kwargs, self.step.choices.microbatch)
        loss = ModuleLoss(self, batch, loss_fn, target)
        module = self.root.module
        summed = [(module.get_parameter(name), group) for name, group in self._summed()]
        earlier = {p: p.grad for p, _ in summed}
        for p in earlier:
            p.grad = None
        with self.process.own_random_numbers():
            terms = self._run_stages(batch, loss) if self.stages else self._run_whole(batch, loss)
        self._reshard()
        if torch.is_grad_enabled():
            for p, group in summed:
                p.grad = torch.zeros_like(p) if p.grad is None else p.grad
                dist.all_reduce(local(p.grad), group=group)
        for p, gradient in earlier.items():
            if gradient is not None:
                p.grad = gradient if p.grad is None else gradient.add_(p.grad)
        for name in self.unused:  # FSDP gives them zeros, on which an optimizer would still act
            module.get_parameter(name).grad = None
        return terms

    def _batch(self, args: Sequence[Any], kwargs: Mapping[str, Any], microbatch: int | None) -> Batch:
        replica = Replica(self.replica, self.step.choices.data, self.process.device, self.compute_type)
        return Batch(args, kwargs, self.batch_axes, replica, microbatch)

    def _summed(self) -> Iterator[tuple[str, dist.ProcessGroup]]:
        """The trained parameters whose gradients FSDP does not sum, with the groups to sum them over."""
        for name, group in (*self.unsharded, *self.process.tied.items()):
            if self.root.module.get_parameter(name).requires_grad:
                yield name, group

    def _run_whole(self, batch: Batch, loss: ModuleLoss) -> list[Tensor]:
        sync = _SyncOnLastBackward(self, batch.microbatches)

        def forward(index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            self._reseed(index, 0)
            return sync.watch([self.root(loss.of_microbatch, index)])

        return accumulate_gradients(forward, batch.microbatches)

    def _run_stages(self, batch: Batch, loss: ModuleLoss) -> list[Tensor]:
        stages = self.stages
        assert stages
        trace = self._trace(batch)
        key = batch.signature, self.root.module.training, self._first_trained_stage()
        if self._pipeline is None or self._pipeline[0] != key:
            signatures = stages.signatures(trace, key[-1])
            self._pipeline = key, PipelineSchedule(signatures, batch.microbatches, stages.group, self.process.device)
        sync = _SyncOnLastBackward(self, batch.microbatches * len(stages.numbers))

        def forward(stage: int, index: int, received: Sequence[Tensor]) -> Sequence[Tensor]:
            is_last = stage + 1 == stages.count
            run = partial(loss.of_microbatch, index) if is_last else partial(self.call, batch, index)
            self._reseed(index, 0)
            result = self.root(stages.run, stage, trace, received, run, partial(self._reseed, index))
            return sync.watch([result] if is_last else result)

        return self._pipeline[1].step([partial(forward, stage) for stage in stages.numbers])

    def _trace(self, batch: Batch) -> Trace:
        assert self.stages
        key = batch.signature, self.root.module.training
        if key not in self._traces:
            if len(self._traces) == _KEPT_TRACES:
                del self._traces[next(iter(self._traces))]
            with torch.no_grad(), buffers_kept(self.root):
                self._traces[key] = self.root(self.stages.probe, partial(self.call, batch, 0))
        return self._traces[key]

    def _first_trained_stage(self) -> int:
        """The caller may freeze layers at any time, and each process sees only its own."""
        assert self.stages
        holders = self.stages.holders
        trained = (min(holders[name]) for name, p in self.root.module.named_parameters() if p.requires_grad)
        first = torch.tensor(min(trained, default=self.stages.count), device=self.process.device)
        dist.all_reduce(first, dist.ReduceOp.MIN, self.stages.group)
        return int(first)

    def call(self, batch: Batch, index: int, *observers: TorchFunctionMode) -> Any:
        """The module's own output for one microbatch."""
        args, kwargs = batch.microbatch(index)
        with self.on_shards(self.sharding_mode), _no_cache(self._configs), ExitStack() as stack:
            for observer in observers:
                stack.enter_context(observer)
            return nn.Module.__call__(self.root.module, *args, **kwargs)

    def _reseed(self, microbatch: int, layer: int) -> None:
        """The devices of a replica draw alike, since they hold copies of the same activations."""
        torch.manual_seed(self.process.seeds()(self.replica, microbatch, layer))

    def sync_gradients(self, now: bool) -> None:
        """With `now` false, FSDP keeps the gathered weights and adds up whole gradients, for a later reduction."""
        if isinstance(self.root, FSDPModule):
            self.root.set_requires_gradient_sync(now)
            self.root.set_reshard_after_backward(now)

    def _reshard(self) -> None:
        for module in self.root.modules():
            if isinstance(module, FSDPModule):
                module.reshard()


@contextmanager
def buffers_kept(module: nn.Module) -> Iterator[None]:
    """For a forward pass that is repeated, and must not update running statistics twice."""
    before = [(buffer, buffer.clone()) for buffer in module.buffers()]
    try:
        yield
    finally:
        for buffer, value in before:
            buffer.data.copy_(value)


@contextmanager
def _no_cache(configs: Sequence[Any]) -> Iterator[None]:
    """transformers' key-value cache would keep every key, and get it twice under recomputation.

    The setting is put back, since it is saved with the model.
    """
    enabled = [config for config in configs if config.use_cache]
    for config in enabled:
        config.use_cache = False
    try:
        yield
    finally:
        for config in enabled:
            config.use_cache = True


class _SyncOnLastBackward:
    """Where weights are not sharded, gradients are reduced once, in the last of this process's backward passes."""

    def __init__(self, runner: ModuleRunner, passes: int) -> None:
        self.runner, self.left = runner, passes
        runner.sync_gradients(runner.step.choices.shard_weights)

    def watch(self, outputs: Sequence[Tensor]) -> Sequence[Tensor]:
        """Count the backward pass that will start from these outputs."""
        if trained := [x for x in outputs if x.requires_grad]:
            torch.autograd.graph.register_multi_grad_hook(trained, self._count, mode="any")
        else:
            self.left -= 1
        return outputs

    def _count(self, gradient: Tensor) -> None:
        self.left -= 1
        if not self.left:
            self.runner.sync_gradients(True)
